"""Transcendental functions in SIMD form."""
