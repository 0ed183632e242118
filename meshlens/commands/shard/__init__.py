"""`meshlens shard`. Importing a view registers it for its result."""

from . import view
from .command import shard

__all__ = ["shard", "view"]
