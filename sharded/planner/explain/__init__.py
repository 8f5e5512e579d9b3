"""Reports a schedule to the user, with its time on a model of a cluster."""
