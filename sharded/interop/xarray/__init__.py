"""Sharded arrays inside xarray. Only `handle` may be imported before xarray is."""
