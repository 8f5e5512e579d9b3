"""What the other functions are built from: operands, views, subscripts, ufuncs, reshaping and joining."""
