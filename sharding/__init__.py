"""The JAX side: the built-in training step, compiling without GPUs, and reading HLO."""
