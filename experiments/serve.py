"""`python -m experiments.serve` is `meshlens serve`."""

from meshlens.cli import main

if __name__ == "__main__":
    main("serve")
