"""One Flax decoder for every model family and layout.

Shapes are written with these letters:

    W  workers: the groups of `tp` GPUs, one for each place on the other four mesh axes
    T  the shards of one worker along a logical axis: `tp` of them, or one if the axis is not split
    N  a worker's tokens in one microbatch, B sequences of S;  n  one shard's part of them
    D  the model's width;  H  query heads;  K  key-value heads;  E  experts;  C  an expert's slots

Activations and weights in use lead with [W, T]. A weight is broadcast along W, so its gradient is each worker's own
until the training step sums it: the step, not the partitioner, decides how often gradients travel.
"""

from .decoder import Decoder, count_params
from .placement import Placement

__all__ = ["Decoder", "Placement", "count_params"]
