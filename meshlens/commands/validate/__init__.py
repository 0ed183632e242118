"""`meshlens validate`. Importing a view registers it for its result."""

from . import view
from .command import validate

__all__ = ["validate", "view"]
