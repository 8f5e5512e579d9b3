"""Digests of pending work that are the same in every process, by which a save knows its own draft."""
