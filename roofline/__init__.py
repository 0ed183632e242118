"""Models, layouts, clusters and the prices of a training step. NumPy only: nothing here imports JAX."""
