"""Model shapes: presets, Hugging Face configs and dimensions given directly."""

from .layers import Matrix
from .load import PRESETS, load_model
from .shape import Model

__all__ = ["PRESETS", "Matrix", "Model", "load_model"]
