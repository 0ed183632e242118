"""`meshlens plan`. Importing a view registers it for its result."""

from . import view
from .command import plan

__all__ = ["plan", "view"]
