"""The built-in training step, and the ledger that its compiled program gives."""

from typing import TYPE_CHECKING, Any

from meshlens.roofline.errors import InputError

from .ledger import step_ledger

if TYPE_CHECKING:
    from jax.sharding import AbstractMesh, Mesh

    from meshlens.roofline.workload.job import Job
    from meshlens.roofline.workload.layout import Layout

__all__ = ["abstract_step", "step_ledger"]


def abstract_step(job: "Job", layout: "Layout", mesh: "Mesh | AbstractMesh | None" = None) -> tuple[Any, tuple]:
    """Returns the jitted step, and the shapes and shardings of its arguments. No weight is allocated.

    Only the devices of `mesh` are used, in their order: the step names its own axes.
    """
    if job.not_compiled:
        raise InputError(f"{job.not_compiled}. Use --compile=0 for the formulas.")
    from .trainer import Trainer  # JAX loads only when something is compiled

    trainer = Trainer(job, layout, mesh)
    return trainer.step, trainer.abstract_arguments()
