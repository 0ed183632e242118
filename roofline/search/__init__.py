"""Finds the best layouts exactly, by bounding all of them and pricing those that could win."""

from .exact import Search, search
from .scores import Choice
from .space import Abilities, Space

__all__ = ["Abilities", "Choice", "Search", "Space", "search"]
