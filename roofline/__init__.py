"""Models, layouts, clusters and the prices of a training step. It needs NumPy only: nothing here imports JAX."""
