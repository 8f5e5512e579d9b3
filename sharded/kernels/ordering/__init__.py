"""Kernels that sort, search and select."""
