"""`meshlens run`. Importing a view registers it for its result."""

from . import view
from .command import run

__all__ = ["run", "view"]
