"""MaxText, Megatron, torchtitan and plain JAX: their configs in, and their launch arguments out."""
