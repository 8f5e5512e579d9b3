"""Saved trees: Zarr groups that are written and replaced as a whole."""
