"""Counts the work of loops and stages, for the choices that go by cost and for `explain`."""
