"""Random numbers. A value depends on the seed, the number of the call and its own index, and on nothing else."""

from sharded.random.generator import Generator, default_rng
from sharded.random.legacy import FUNCTIONS as _FUNCTIONS
from sharded.random.legacy import RandomState

globals().update(_FUNCTIONS)
__all__ = ["Generator", "RandomState", "default_rng"]
__all__ += sorted(_FUNCTIONS)
