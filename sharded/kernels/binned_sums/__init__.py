"""Sums whose bits do not depend on the order or the grouping of their terms."""
