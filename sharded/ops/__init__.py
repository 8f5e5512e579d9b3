"""The public functions, in a folder for each topic, all composed from the primitives."""
