"""What the driver keeps and does so that arrays outlast a device."""
