"""Running a user's NumPy function on blocks or along core dimensions."""
