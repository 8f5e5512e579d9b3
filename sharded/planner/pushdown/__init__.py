"""Carries slices and indices down the graph, so that costly work is done only for the parts that are used."""
