"""Runs schedules. `driver/` and `recovery/` work in the user's process, `device/` and `memory/` on the devices."""
