"""`python -m experiments.shard` is `meshlens shard`."""

from meshlens.cli import main

if __name__ == "__main__":
    main("shard")
