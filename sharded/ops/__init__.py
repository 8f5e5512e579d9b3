"""The public functions, a module for each topic of the NumPy manual, all composed from the primitives."""
