"""Connections between processes, and what travels on them."""
