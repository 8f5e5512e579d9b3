"""NumPy block in, block out. Nothing here knows of graphs or devices."""
