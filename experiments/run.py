"""`python -m experiments.run` is `meshlens run`."""

from meshlens.cli import main

if __name__ == "__main__":
    main("run")
