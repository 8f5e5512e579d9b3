"""Pictures of shardings and plans, for terminals and notebooks, and profiles of runs."""
