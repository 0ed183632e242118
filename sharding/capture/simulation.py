"""Makes the JAX of this process behave as though it had a cluster, while it allocates and executes nothing large."""

import os

import jax
from jax.extend import backend, source_info_util

from ..compiler import kernels, private
from ..compiler.devices import Device, start_quietly
from ..compiler.kernels import stand_ins
from . import arrays as phantom
from . import calls as ahead_of_time
from . import cluster, transfers
from .calls import Calls
from .imports import after_import
from .recorder import Recorder
from .records import Request


def install(request: Request, recorder: Recorder) -> None:
    """Replaces JAX's devices, calls and transfers for the rest of the process."""
    _start_on_cpu()
    source_info_util.register_exclusion(os.path.dirname(__file__))  # no finding should name a line of ours
    devices = [Device(number, **request.device) for number in range(request.devices)]
    calls = Calls(recorder, devices[0])
    cluster.install(devices)
    phantom.install(recorder)
    transfers.install(devices[0])
    transfers.watch_local_data(recorder)
    ahead_of_time.install(calls)
    for name, stand_in in {"call_jit": calls.call, **stand_ins()}.items():
        private.replace(name, stand_in)
    after_import(kernels.MOSAIC_ATTENTION, lambda module: setattr(module, "cuda_versions", kernels.CUDA_VERSIONS))


def _start_on_cpu() -> None:
    """XLA reads its flags once, and aborts on one that it does not know. The script's are for another build."""
    flags = os.environ.pop("XLA_FLAGS", None)
    jax.config.update("jax_platforms", "cpu")
    start_quietly()
    backend.get_compile_options(num_replicas=1, num_partitions=1, backend=backend.get_backend("cpu"))
    if flags is not None:
        os.environ["XLA_FLAGS"] = flags
