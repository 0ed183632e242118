"""`python -m experiments.validate` is `meshlens validate`."""

from meshlens.cli import main

if __name__ == "__main__":
    main("validate")
