"""`python -m experiments.explain` is `meshlens explain`."""

from meshlens.cli import main

if __name__ == "__main__":
    main("explain")
