"""Lets an idle device take over blocks from a slow one."""
