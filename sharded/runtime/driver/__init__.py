"""What the user's process does to run a schedule."""
