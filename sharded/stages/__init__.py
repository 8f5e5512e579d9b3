"""What the planner emits and the devices run: stages, their limits, and which boxes each step needs."""
