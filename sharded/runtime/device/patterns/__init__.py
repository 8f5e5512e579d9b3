"""How a device deals with many peers at once: by trees, and in a window."""
