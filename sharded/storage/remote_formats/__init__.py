"""The formats that can be read at a URL or in a store."""
