"""Plans whose starts, lengths and scalars are arguments, so that the steps of a loop share one."""
