"""Decides which values are stored, and which loop computes each of the others."""
