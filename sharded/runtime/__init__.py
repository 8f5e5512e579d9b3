"""Runs plans: the scheduler, the worker, its block store, and the two backends."""
