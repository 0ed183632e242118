"""Reads the profiles that `jax.profiler.trace` writes: the programs in them, and the time of each instruction."""
