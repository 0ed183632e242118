"""`python -m experiments.book` is `meshlens book`."""

from meshlens.cli import main

if __name__ == "__main__":
    main("book")
