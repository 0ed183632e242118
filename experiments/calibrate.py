"""`python -m experiments.calibrate` is `meshlens calibrate`."""

from meshlens.cli import main

if __name__ == "__main__":
    main("calibrate")
