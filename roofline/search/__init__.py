"""Finds the best layouts exactly, by bounding all of them and pricing those that could win."""

from .exact import EVERYTHING, Found, complete, search
from .fewest import fewest_gpus, gpus_to_hold
from .grids import REMATS
from .scores import Choice
from .space import Abilities, Space

__all__ = [
    "EVERYTHING",
    "REMATS",
    "Abilities",
    "Choice",
    "Found",
    "Space",
    "complete",
    "fewest_gpus",
    "gpus_to_hold",
    "search",
]
