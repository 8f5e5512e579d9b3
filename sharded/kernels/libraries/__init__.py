"""Kernels that call LAPACK or an FFT library, and the cores and buffers that a device lends to such calls."""
