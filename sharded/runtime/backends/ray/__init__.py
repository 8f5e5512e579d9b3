"""Devices as Ray actors. Nothing else imports Ray."""
