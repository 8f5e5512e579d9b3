"""Sums, extremes, moments and scans, over axes or by group."""
