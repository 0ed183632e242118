"""`meshlens calibrate`. Importing a view registers it for its result."""

from . import stack_view, view
from .command import calibrate

__all__ = ["calibrate", "stack_view", "view"]
