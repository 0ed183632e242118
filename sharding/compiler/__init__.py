"""Compiles JAX programs for a cluster, on a machine with no accelerator."""
