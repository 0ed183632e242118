"""`python -m experiments.diff` is `meshlens diff`."""

from meshlens.cli import main

if __name__ == "__main__":
    main("diff")
