"""A device's blocks and buffers, within its memory limit."""
