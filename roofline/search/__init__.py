"""Finds the best layouts exactly, by bounding all of them and pricing those that could win."""

from .exact import Found, search
from .scores import Choice
from .space import Abilities, Space

__all__ = ["Abilities", "Choice", "Found", "Space", "search"]
