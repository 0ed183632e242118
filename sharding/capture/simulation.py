"""Makes the JAX of this process behave as though it had a cluster, while it allocates and executes nothing large."""

import os

import jax
from jax.extend import backend, source_info_util

from ..compiler import private
from ..compiler.libraries import hooks
from .arrays import install_arrays
from .calls import install_calls
from .cluster import install_cluster
from .imports import after_import
from .recorder import Recorder
from .records import Request
from .transfers import install_transfers


def install(request: Request, recorder: Recorder) -> None:
    """Replaces JAX's devices, calls and transfers for the rest of the process."""
    _start_on_cpu()
    source_info_util.register_exclusion(os.path.dirname(__file__))  # no finding should name a line of ours
    install_arrays(recorder)
    install_transfers(install_calls(install_cluster(request.machines, recorder)))
    hooks.install(jax.default_backend(), after_import)


def _start_on_cpu() -> None:
    """XLA reads its flags once, and aborts on one that it does not know. The script's are for another build."""
    flags = os.environ.pop("XLA_FLAGS", None)
    jax.config.update("jax_platforms", "cpu")
    private.replace("plugins_loaded", True)  # only the CPU runs here, and loading a plugin takes time
    backend.get_compile_options(num_replicas=1, num_partitions=1, backend=backend.get_backend("cpu"))
    if flags is not None:
        os.environ["XLA_FLAGS"] = flags
