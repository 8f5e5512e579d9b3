"""Finds what each stage reads from other devices."""
