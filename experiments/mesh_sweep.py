"""`python -m experiments.mesh_sweep` is `meshlens sweep`."""

from meshlens.cli import main

if __name__ == "__main__":
    main("sweep")
