"""Functions and helpers that read and write by index."""
