"""A layout for a JAX program of one's own: code for its mesh, specs and remat policy, and XLA's environment."""

import math
from typing import Any

from meshlens.roofline.pricing.step import RESERVED_BYTES
from meshlens.roofline.workload.layout import OUTPUTS, Layout
from meshlens.sharding.compiler.flags import training_flags

from .trainer import Run, between_domains

FRACTION = "XLA_CLIENT_MEM_FRACTION"
USUAL_MEMORY_PERCENT = 75  # what JAX takes of a GPU by default
ADVISED_MEMORY_PERCENT = 90  # NVIDIA's JAX-Toolbox, in GPU_performance.md
SPARE_MEMORY = 0.1  # over the predicted need, which is about the error of that prediction
WIDTH = 100  # of the code

Axes = tuple[str, ...]


def xla_environment(run: Run, memory_bytes: float) -> dict[str, str]:
    """Returns the variables under which JAX on GPUs runs as priced, with room for `memory_bytes` on each.

    The memory fraction is left to JAX wherever its default is enough, since from JAX 0.12.1 that pool can grow and one
    of a stated size cannot. Otherwise it is the advised one or what the run needs, and never takes NCCL's room.
    """
    if run.on_tpus:
        return {}
    total = run.cluster.gpu.memory_bytes
    needed = math.ceil(100 * memory_bytes * (1 + SPARE_MEMORY) / total)
    percent = min(max(needed, ADVISED_MEMORY_PERCENT), math.floor(100 * (1 - RESERVED_BYTES / total)))
    fraction = {FRACTION: f"{percent / 100:.2f}"} if min(needed, percent) > USUAL_MEMORY_PERCENT else {}
    return {"XLA_FLAGS": training_flags()} | fraction


def jax_code(run: Run) -> str:
    """Returns Python that defines `mesh`, `specs`, `remat_policy` and `microbatches`."""
    layout = run.layout
    specs = [line for spec in _specs(run) for line in _spec_lines(*spec)]
    microbatches = f"microbatches = {layout.microbatches(run.job.batch)}"
    sequences = layout.microbatch * layout.dp * layout.fsdp
    return "\n".join(
        [
            *_mesh(run),
            "specs = {",
            *specs,
            "}",
            *_remat(layout),
            f"{microbatches}  # a step, each of {sequences:,} sequences over the whole mesh",
            *(f"# {line}" for line in _rest(layout)),
        ]
    )


def _sizes(run: Run) -> dict[str, int]:
    """The axes of the JAX mesh. Where the experts' GPUs are part of an axis, that part is an axis of its own."""
    layout = run.layout
    sizes: dict[str, int] = {}
    for axis, size in layout.mesh.items():
        inner = int(layout.ep_factors.get(axis, 1))
        sizes |= {axis: size // inner, f"{axis}_ep": inner}
    sizes["fsdp" if layout.fsdp > 1 else "dp"] *= run.cluster.gpu.devices
    return {name: size for name, size in sizes.items() if size > 1} or {"dp": 1}


def _mesh(run: Run) -> list[str]:
    """The imports, and the lines that build the mesh."""
    sizes = _sizes(run)
    shape, across = tuple(sizes.values()), between_domains(run.cluster, run.layout.mesh)
    between = tuple(math.gcd(across.get(name, 1), size) for name, size in sizes.items())
    inside = tuple(size // slices for size, slices in zip(shape, between, strict=True))
    library, split = "from jax.experimental import mesh_utils", "allow_split_physical_axes=True"
    if not run.on_tpus:  # in their order, so that the last axes lie within a node
        library, devices = "import numpy as np", f"np.reshape(jax.devices(), {shape})"
    elif inside == shape:
        devices = f"mesh_utils.create_device_mesh({shape}, {split})"
    else:
        devices = f"mesh_utils.create_hybrid_device_mesh(\n    {inside}, {between}, {split})"
    imports = ["import jax", library, "from jax.sharding import Mesh, PartitionSpec as P"]
    return [*imports, "", f"devices = {devices}", f"mesh = Mesh(devices, {_tuple(sizes)})"]


def _spec_lines(name: str, axes: list[Axes], about: str) -> list[str]:
    entry = f'    "{name}": P({", ".join(map(_entry, axes))}),'
    beside = f"{entry}  # {about}"
    return [beside] if len(beside) <= WIDTH else [f"    # {about}", entry]


def _specs(run: Run) -> list[tuple[str, list[Axes], str]]:
    """Each kind of array, with the mesh axes of each of its dimensions, and what those dimensions are."""
    layout, names = run.layout, tuple(_sizes(run))
    pp, dp, fsdp, cp, tp = (
        tuple(name for name in names if name.removesuffix("_ep") == axis) for axis in ("pp", "dp", "fsdp", "cp", "tp")
    )
    specs = [
        ("tokens", [dp + fsdp, cp], "[batch, length]"),
        ("residual", [dp + fsdp, cp + tp if layout.sp else cp, ()], "[batch, length, d_model]"),
        ("hidden", [dp + fsdp, cp, tp], "[batch, length, heads or d_ff]"),
        ("table", [tp, fsdp], "[vocab, d_model]"),
        ("w_in", [pp, fsdp, tp], "[layers, d_model, heads or d_ff]"),
        ("w_out", [pp, tp, fsdp], "[layers, heads or d_ff, d_model]"),
    ]
    if run.job.model.experts:
        ep = tuple(name for name in names if name.endswith("_ep"))
        shards, split = tuple(name for name in fsdp if name not in ep), tp if layout.etp > 1 else ()
        specs.append(("experts_in", [pp, ep, shards, split], "[layers, experts, d_model, d_ff]"))
        specs.append(("experts_out", [pp, ep, split, shards], "[layers, experts, d_ff, d_model]"))
    if layout.zero == 1:
        specs.append(("state_in", [pp, fsdp + dp + cp, tp], "optimizer state of w_in, and so on"))
    return specs


def _remat(layout: Layout) -> list[str]:
    kept = [output for output in OUTPUTS if layout.keeps(output)]
    if layout.offloads("activations"):
        policy = (
            "save_and_offload_only_these_names(\n"
            f"    names_which_can_be_offloaded={_tuple(['input', *kept])},\n"
            '    names_which_can_be_saved=(), offload_src="device", offload_dst="pinned_host")'
        )
    elif layout.remat == "selective":
        policy = 'save_anything_except_these_names("attn")'
    else:
        plain = {"none": "everything_saveable", "full": "nothing_saveable"}
        policy = plain.get(layout.remat, f"save_only_these_names({', '.join(map(_quoted, kept))})")
    how = ["# Wrap each layer in jax.checkpoint(layer, policy=remat_policy)."]
    if "names" in policy:
        how.append("# Give its arrays these names with jax.ad_checkpoint.checkpoint_name.")
    return [*how, f"remat_policy = jax.checkpoint_policies.{policy}"]


def _rest(layout: Layout) -> list[str]:
    """What the layout needs that a spec cannot say."""
    needs = [
        (layout.pp > 1, f"Pipeline the layers over pp, by {layout.schedule} with virtual={layout.virtual}."),
        (layout.cp > 1, f"Attention exchanges its keys and values over cp by {layout.cp_kind}."),
        (layout.zero == 2, "Gather the weights over fsdp once, before the microbatches, and keep them."),
        (layout.offloads("optimizer"), 'Give the optimizer state memory_kind="pinned_host".'),
        (layout.offloads("master"), 'Keep the master weights there too, and update under compute_on("device_host").'),
        (layout.loss_chunks > 1, f"Compute the loss in {layout.loss_chunks} pieces, each under jax.checkpoint."),
    ]
    return [line for needed, line in needs if needed]


def _quoted(name: str) -> str:
    return f'"{name}"'


def _tuple(names: Any) -> str:
    return f"({', '.join(map(_quoted, names))}{',' if len(names) == 1 else ''})"


def _entry(axes: Axes) -> str:
    return "None" if not axes else _quoted(axes[0]) if len(axes) == 1 else _tuple(axes)
