"""Turns a graph into a schedule of stages, the same for every device.

The passes, in order: `snapshot`, `rewrites`, `fusion`, `blocking`, `lowering` and `traffic`, which `planner` runs.
They know each primitive only by its record in `rules`. `explain` reports the result.
"""
