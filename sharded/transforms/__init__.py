"""Functions that transform functions: derivatives, `vmap`, `shard_map` and `jit`."""
