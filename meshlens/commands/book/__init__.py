"""`meshlens book`. Importing a view registers it for its result."""

from . import view
from .command import book

__all__ = ["book", "view"]
