"""`meshlens serve`. Importing a view registers it for its result."""

from . import measured, view
from .command import serve

__all__ = ["measured", "serve", "view"]
