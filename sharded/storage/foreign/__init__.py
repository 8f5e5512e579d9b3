"""Sources: the arrays of other libraries, sliceable objects and callbacks, as stored arrays that the devices read."""
