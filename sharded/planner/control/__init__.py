"""Plans loops and branches: as one function on one device, or as a schedule that the devices repeat."""
