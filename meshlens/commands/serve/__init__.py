"""`meshlens serve`. Importing a view registers it for its result."""

from . import measured_view, view
from .command import serve

__all__ = ["measured_view", "serve", "view"]
