"""The scaling book's layer, In[B, D] · W_in[D, F] · W_out[F, D], forward and backward, sharded as in the book."""

from typing import Any

from meshlens.roofline.ledger import Ledger
from meshlens.roofline.workload.layout import Layout

from .compiler.compiling import compile_program, program_ledger


def mlp_ledger(layout: Layout, tokens: int, d_model: int, d_ff: int) -> Ledger:
    """Compiles the layer for so many tokens over all GPUs. This imports JAX, so it runs in a worker."""
    from .compiler.lowering import lower

    return program_ledger(compile_program(lower(*_step(layout, tokens, d_model, d_ff)), None))


def _step(layout: Layout, tokens: int, d_model: int, d_ff: int) -> tuple[Any, tuple]:
    import jax
    from jax.sharding import AbstractMesh, AxisType, NamedSharding
    from jax.sharding import PartitionSpec as P

    mesh = AbstractMesh((layout.dp, layout.fsdp, layout.tp), ("dp", "fsdp", "tp"), axis_types=(AxisType.Auto,) * 3)
    data = ("dp", "fsdp")
    activation, w_in, w_out = (NamedSharding(mesh, spec) for spec in (P(data, "tp"), P("fsdp", "tp"), P("tp", "fsdp")))
    constrain = jax.lax.with_sharding_constraint

    def product(x: Any, weight: Any, gathered: P) -> Any:
        """The gathered weight is not kept, so the backward pass gathers it again."""
        return jax.checkpoint(lambda x, weight: x @ constrain(weight, gathered))(x, weight)

    def layer(x: Any, first: Any, second: Any) -> Any:
        hidden = product(constrain(x, P(data)), first, P(None, "tp"))
        return product(constrain(hidden, P(data, "tp")), second, P("tp"))

    def step(x: Any, first: Any, second: Any, cotangent: Any) -> Any:
        out, backward = jax.vjp(layer, x, first, second)
        return out, backward(cotangent)

    shapes = [(tokens, d_model), (d_model, d_ff), (d_ff, d_model), (tokens, d_model)]
    places = [activation, w_in, w_out, activation]
    args = tuple(jax.ShapeDtypeStruct(shape, "bfloat16", sharding=at) for shape, at in zip(shapes, places, strict=True))
    return jax.jit(step, out_shardings=(activation, (activation, w_in, w_out))), args
