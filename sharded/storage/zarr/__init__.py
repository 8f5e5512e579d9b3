"""Zarr arrays, in a folder, in a zip file or at a URL."""
