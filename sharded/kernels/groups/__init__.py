"""Statistics of the groups that a label for each element makes."""
