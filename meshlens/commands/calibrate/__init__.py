"""`meshlens calibrate`. Importing a view registers it for its result."""

from . import view
from .command import calibrate

__all__ = ["calibrate", "view"]
