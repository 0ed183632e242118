"""`meshlens explain`. Importing a view registers it for its result."""

from . import view
from .command import explain

__all__ = ["explain", "view"]
