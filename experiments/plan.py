"""`python -m experiments.plan` is `meshlens plan`."""

from meshlens.cli import main

if __name__ == "__main__":
    main("plan")
