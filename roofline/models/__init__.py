"""Model shapes: presets, Hugging Face configs and dimensions given directly."""

from roofline.models.load import PRESETS, load_model
from roofline.models.shape import Matrix, Model

__all__ = ["PRESETS", "Matrix", "Model", "load_model"]
