"""What a device does to run its part of a schedule."""
