"""Compiled kernels that are not fused programs."""
