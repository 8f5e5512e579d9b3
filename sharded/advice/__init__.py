"""Advice on how to shard a function's arguments."""
