"""Objects at a URL or in a store."""
