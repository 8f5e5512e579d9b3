"""The ways to start devices: as threads, or as Ray actors."""
