"""Edits to a jaxpr: taking its own shardings out, and putting constraints in."""

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

Wrapper = Callable[[Any], Any]  # from an array's type to an equation with one operand and one result of that type

ATTENTION = re.compile(r"fused_attention\[keep=([\d.]+)\]")
CALLS = frozenset(
    {"jit", "pjit", "call", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint", "composite"}
    | {"custom_jvp_call", "custom_vjp_call", "custom_vmap_call"}
)
CONTROL_FLOW = CALLS | {"scan", "while", "cond"}
_PLACEMENTS = frozenset({"sharding_constraint", "reshard", "mesh_cast"})
# What leaves its operands as they are on a mesh of one device.
_LONE_COLLECTIVES = frozenset({"psum", "psum_invariant", "pmax", "pmin", "pvary", "pbroadcast", "ppermute"})
_JAXPRS = (core.Jaxpr, core.ClosedJaxpr)


def opened(jaxpr: Any) -> Any:
    """Returns a jaxpr without its constants' values. Later versions of JAX have only this kind."""
    return jaxpr if isinstance(jaxpr, core.Jaxpr) else jaxpr.jaxpr


def bodies(equation: Any) -> Iterator[Any]:
    """Yields the jaxprs among an equation's parameters, in the order in which an edit visits them."""
    for _, value in sorted(equation.params.items()):
        yield from (body for body in (value if type(value) is tuple else [value]) if isinstance(body, _JAXPRS))


def _with_bodies(equation: Any, change: Callable[[Any], Any]) -> Any:
    def changed(value: Any) -> Any:
        if type(value) is tuple:
            return tuple(map(changed, value))
        return change(value) if isinstance(value, _JAXPRS) else value

    return equation.replace(params={name: changed(value) for name, value in sorted(equation.params.items())})


def _rebuilt(jaxpr: Any, **parts: Any) -> Any:
    changed = opened(jaxpr).replace(**parts, debug_info=opened(jaxpr).debug_info)
    return core.ClosedJaxpr(changed, jaxpr.consts) if isinstance(jaxpr, core.ClosedJaxpr) else changed


class Keys:
    """Names equations by primitive, shapes and order.

    The names hold for every trace of a step, with cuDNN's attention or with our stand-in for it.
    """

    def __init__(self) -> None:
        self._seen: Counter[str] = Counter()

    def __call__(self, equation: Any) -> str:
        """Returns the key of the next equation outside attention kernels."""
        shapes = [getattr(atom.aval, "shape", ()) for atom in (*equation.invars, *equation.outvars)]
        self._seen[name := f"{equation.primitive.name}{shapes}"] += 1
        return f"{name}{self._seen[name]}"


def constrained(jaxpr: Any, wrappers: Callable[[str, int], Sequence[Wrapper]], keys: Keys | None = None) -> Any:
    """Returns the jaxpr with equations put before some operands and after some results.

    `wrappers(key, slot)` gives those of one slot of one equation, in the order in which the array passes them.
    """
    keys = keys or Keys()
    equations: list[Any] = []

    def passed(atom: Any, chain: Sequence[Wrapper], source: Any, last: Any = None) -> Any:
        for number, wrapper in enumerate(chain, 1):
            result = last if last and number == len(chain) else core.Var(atom.aval)
            equations.append(wrapper(atom.aval).replace(invars=[atom], outvars=[result], source_info=source))
            atom = result
        return atom

    for equation in opened(jaxpr).eqns:
        source = equation.source_info
        if ATTENTION.search(str(source.name_stack)):
            equations.append(equation)
        elif equation.primitive.name in CONTROL_FLOW:
            equations.append(_with_bodies(equation, lambda body: constrained(body, wrappers, keys)))
        else:
            key = keys(equation)
            operands = [passed(atom, wrappers(key, slot), source) for slot, atom in enumerate(equation.invars)]
            chains = {var: wrappers(key, slot) for slot, var in enumerate(equation.outvars, len(operands))}
            results = [core.Var(var.aval) if chains[var] else var for var in equation.outvars]
            equations.append(equation.replace(invars=operands, outvars=results))
            for result, var in zip(results, equation.outvars, strict=True):
                passed(result, chains[var], source, var)
    return _rebuilt(jaxpr, eqns=equations)


@contextlib.contextmanager
def only_mesh(mesh: AbstractMesh) -> Iterator[None]:
    """Sets the mesh in context. JAX refuses to replace one by another of a different size, so it is cleared first."""
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())), jax.sharding.use_abstract_mesh(mesh):
        yield


def unsharded(jaxpr: Any, mesh: AbstractMesh) -> Any:
    """Returns the jaxpr as if it had been traced on `mesh`, with no sharding of its own.

    The mesh is empty, or its axes are Auto. A `shard_map` over several devices stays as it is.
    """
    with only_mesh(mesh):
        zero = jax.make_jaxpr(jax.jit(lambda: np.int32(0)))().eqns[-1]
    return _Unsharding(mesh, zero).body(jaxpr)


class _Unsharding:
    """`zero` is an equation on the new mesh. It calls a jitted function that returns 0, and sets no shardings."""

    def __init__(self, mesh: AbstractMesh, zero: Any) -> None:
        self._mesh, self._zero = mesh, zero
        self._type, self._context = cache(self._type_on_mesh), cache(self._context_on_mesh)

    def body(self, jaxpr: Any) -> Any:
        known: dict[Any, Any] = {}
        equations: list[Any] = []

        def new(var: Any) -> Any:
            known[var] = type(var)(self._type(var.aval))
            return known[var]

        def read(atom: Any) -> Any:
            return core.Literal(atom.val, self._type(atom.aval)) if isinstance(atom, core.Literal) else known[atom]

        def add(body: Any) -> None:
            for equation in body.eqns:
                name, operands = equation.primitive.name, list(map(read, equation.invars))
                if name == "shard_map" and equation.params["mesh"].size == 1:
                    inner = opened(equation.params["jaxpr"])
                    known.update(zip(inner.invars, operands, strict=True))
                    add(inner)
                    known.update(zip(equation.outvars, map(read, inner.outvars), strict=True))
                elif name in _PLACEMENTS or name in _LONE_COLLECTIVES or _only_shards(equation):
                    known.update(zip(equation.outvars, operands, strict=True))
                else:
                    equations.append(self._equation(equation).replace(operands, list(map(new, equation.outvars))))

        body = opened(jaxpr)
        constants, arguments = list(map(new, body.constvars)), list(map(new, body.invars))
        add(body)
        return _rebuilt(
            jaxpr, constvars=constants, invars=arguments, eqns=equations, outvars=[*map(read, body.outvars)]
        )

    def _equation(self, equation: Any) -> Any:
        name, zero = equation.primitive.name, self._zero
        if name == "shard_map":
            return equation
        if name == "axis_index":
            return zero.replace(source_info=equation.source_info)
        if name in CONTROL_FLOW:
            equation = _with_bodies(equation, self.body)
        params = {key: None if isinstance(value, NamedSharding) else value for key, value in equation.params.items()}
        if name == zero.primitive.name:
            left_to_xla = zero.params["out_shardings"]
            params["in_shardings"] = left_to_xla * len(equation.invars)
            params["out_shardings"] = left_to_xla * len(equation.outvars)
            params["ctx_mesh"] = zero.params["ctx_mesh"]
        return equation.replace(params=params, ctx=self._context(equation.ctx))

    def _context_on_mesh(self, context: Any) -> Any:
        with context.manager, only_mesh(self._mesh):
            return type(context)()

    def _type_on_mesh(self, aval: Any) -> Any:
        if not isinstance(aval, jax.core.ShapedArray):
            return aval
        whole = NamedSharding(self._mesh, PartitionSpec(*[None] * aval.ndim))
        details = {"weak_type": aval.weak_type, "memory_space": aval.memory_space}
        return jax.core.ShapedArray(aval.shape, aval.dtype, sharding=whole, **details)


def _only_shards(equation: Any) -> bool:
    """Whether this is a `device_put` that moves nothing to or from host memory."""
    targets = equation.params["devices"] if equation.primitive.name == "device_put" else ()
    return bool(targets) and all(getattr(target, "memory_kind", "host") in (None, "device") for target in targets)
