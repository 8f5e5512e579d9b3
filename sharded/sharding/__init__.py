"""Devices, meshes, shardings and layouts: pure geometry."""
