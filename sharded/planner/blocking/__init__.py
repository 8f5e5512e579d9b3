"""Chooses the blocks of each loop, within the memory limit."""
