"""Passes from graph to graph: forward derivatives, transposition and batching."""
