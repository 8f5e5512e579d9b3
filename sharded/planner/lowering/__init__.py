"""Turns loops into stages, and adds the collectives between them."""
