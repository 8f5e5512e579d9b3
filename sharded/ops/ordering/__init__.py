"""Sorting, and what rests on order: searching, sets, quantiles and histograms."""
