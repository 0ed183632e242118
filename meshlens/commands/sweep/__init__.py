"""`meshlens sweep`. Importing a view registers it for its result."""

from . import series_view, view
from .command import sweep

__all__ = ["series_view", "sweep", "view"]
