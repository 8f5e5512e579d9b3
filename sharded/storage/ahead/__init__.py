"""Reads files on several threads, ahead of the loop that needs them."""
