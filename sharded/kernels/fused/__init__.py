"""Fused programs: elementwise instructions and reductions that share one pass over a block."""
