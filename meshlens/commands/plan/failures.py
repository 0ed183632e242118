"""How much of a run's time is left once checkpoints are written and failures are recovered from.

Failures come at random, with a mean time M between them, and can strike at any moment, a restart included. After one,
the k-th checkpoint is safe at R + W + k (τ + C): the restart R, k intervals τ with their stalls C, and the write W
that goes on in the background. Summing the chance of living that long over all k gives the checkpoints that one life
adds, exp(−(R + W) / M) / (exp((τ + C) / M) − 1). Each saves τ of work, and a life lasts M.
"""

import math
from dataclasses import dataclass

from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.pricing.step import HOST_LINK_EFFICIENCY
from meshlens.roofline.units import GB, HOUR_S

# Llama 3 405B (arXiv:2407.21783): 419 unplanned stops in 54 days on 16,384 GPUs, whose storage took 2 TB/s.
LLAMA3_GPUS, LLAMA3_STORAGE_BYTES_PER_S = 16_384, 2000 * GB
GPU_MTBF_HOURS = round(LLAMA3_GPUS * 54 * 24 / 419, -2)
LOCAL_DISK_BYTES_PER_S = 2 * GB
RESTART_MINUTES = 10
CHECKPOINT_BYTES_PER_PARAM = 14  # fp32 weights, Adam's two moments and the bf16 copy
HALVINGS = 60  # of a range in a search by halves, which leaves it narrower than a float can tell


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """The failures and checkpoints of one model on one number of GPUs. All times are in seconds."""

    mtbf_s: float  # the mean time between failures
    stall_s: float  # that a checkpoint stops training for
    background_s: float = 0.0  # from then until the checkpoint is safe
    restart_s: float

    def useful_share(self, interval_s: float) -> float:
        """Returns the share of the time whose work is kept, with `interval_s` of training between checkpoints."""
        cycle = (interval_s + self.stall_s) / self.mtbf_s
        survives = math.exp(-(self.restart_s + self.background_s) / self.mtbf_s - cycle)
        return interval_s / self.mtbf_s * survives / -math.expm1(-cycle)

    @property
    def shortest_interval_s(self) -> float:
        """The least time between checkpoints, since one cannot start while the last is being written."""
        return self.background_s

    def best_interval_s(self) -> float:
        """Returns the interval that keeps most work: the root of τ / M = 1 − exp(−(τ + C) / M).

        For short stalls it is Young's sqrt(2 C M).
        """
        low, high = 0.0, 1.0
        for _ in range(HALVINGS):
            middle = (low + high) / 2
            too_short = middle < -math.expm1(-middle - self.stall_s / self.mtbf_s)
            low, high = (middle, high) if too_short else (low, middle)
        return max(high * self.mtbf_s, self.shortest_interval_s)

    def lost(self, interval_s: float) -> dict[str, float]:
        """Returns the shares of the time that are lost, by cause. With the useful share they add up to 1."""
        useful = self.useful_share(interval_s)
        restarts = -math.expm1(-self.restart_s / self.mtbf_s)
        checkpoints = useful * self.stall_s / interval_s
        redone = max(1 - useful - checkpoints - restarts, 0)
        return {"checkpoints": checkpoints, "redone": redone, "restarts": restarts}


@dataclass(frozen=True, kw_only=True)
class Reliability:
    """What the user knows about their cluster's failures and storage."""

    gpu_mtbf_hours: float | None = GPU_MTBF_HOURS  # None for a run with no failures and no checkpoints
    restart_s: float = 60 * RESTART_MINUTES  # to notice, replace the node and start, before the checkpoint is read
    bytes_per_param: float | None = CHECKPOINT_BYTES_PER_PARAM  # of a checkpoint; None takes them from the job
    asynchronous: bool = False
    interval_s: float | None = None  # by default the best
    storage_bytes_per_s: float | None = None

    def storage(self, gpus: int) -> float:
        """Returns the storage's bytes a second for the whole job.

        Unless given, that is Llama 3's for each GPU, no less than a local disk and no more than Llama 3's in all.
        """
        usual = LLAMA3_STORAGE_BYTES_PER_S * min(gpus / LLAMA3_GPUS, 1)
        return self.storage_bytes_per_s or max(usual, LOCAL_DISK_BYTES_PER_S)

    def checkpoint_bytes(self, params: float) -> float:
        """Returns the size of one checkpoint of a model with so many parameters."""
        return params * (self.bytes_per_param or CHECKPOINT_BYTES_PER_PARAM)

    def recovery(self, params: float, gpus: int, cluster: Cluster, frozen_bytes: float = 0) -> Recovery | None:
        """Returns the failures and checkpoints of a model on so many GPUs, or None if they are left out.

        `frozen_bytes` are weights that no checkpoint writes, and that a restart still has to read.
        """
        if not self.gpu_mtbf_hours:
            return None
        size = self.checkpoint_bytes(params)
        copy_s = size / (gpus * cluster.host_bytes_per_s * HOST_LINK_EFFICIENCY)
        write_s = max(size / self.storage(gpus), copy_s)
        return Recovery(
            mtbf_s=self.gpu_mtbf_hours * HOUR_S / gpus,
            stall_s=copy_s if self.asynchronous else write_s,
            background_s=write_s - copy_s if self.asynchronous else 0.0,
            restart_s=self.restart_s + write_s + frozen_bytes / self.storage(gpus),
        )
