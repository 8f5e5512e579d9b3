"""Random numbers. A value depends on the seed, the number of the call and its own index, and on nothing else."""

from sharded.random.generator import Generator, default_rng

__all__ = ["Generator", "default_rng"]
