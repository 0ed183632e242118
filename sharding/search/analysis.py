"""From a step's jaxpr to its graph: through calls, scans, loops and branches, to the factors of each primitive."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import jax
from jax.extend import core

from ..compiler.library_kernels import signature_of
from . import rules
from .graph import Factor, Graph, Input, Operation, Spec, Tensor, spec_of
from .rewriting import ATTENTION, CALLS, Keys, bodies, opened

_LIBRARY = re.compile(r"[/\\](?:site|dist)-packages[/\\]|[/\\]lib[/\\]python[\d.]+[/\\]|^<frozen")
_FRAMEWORK = re.compile(r"[/\\](?:flax|optax|chex|equinox|haiku|jaxtyping|keras)[/\\]")
_JAX = re.compile(r"[/\\](?:jax[/\\](?:_src|experimental)|jaxlib|sharding[/\\](?:compiler|capture))[/\\]")
_TRACER = re.compile(r"[/\\]sharding[/\\](?:search[/\\](?:steps|script)\.py$|capture[/\\]script_main\.py$)")
_DTYPES = {"bfloat16": "bf16", "float16": "f16", "float64": "f64", "int8": "s8", "uint8": "u8"}


def graph_of(jaxpr: Any, paths: Sequence[str], donated: Sequence[bool]) -> Graph:
    """Returns the graph of a jaxpr that has no shardings. `paths` and `donated` describe its arguments."""
    walk = _JaxprWalk()
    arguments = [walk.tensor(var.aval) for var in opened(jaxpr).invars]
    outputs = walk.body(jaxpr, arguments, _Scope())
    return Graph(
        tensors=tuple(walk.tensors),
        operations=tuple(walk.operations),
        inputs=tuple(map(Input, paths, arguments, map(bool, donated))),
        outputs=tuple(outputs),
        loops=tuple(walk.loops),
        unknown=tuple(dict.fromkeys(walk.unknown)),
        mesh=walk.mesh,
    )


@dataclass(frozen=True)
class _Scope:
    """What an equation takes from the calls and loops around it."""

    count: float = 1.0
    scope: str = ""
    callers: tuple[Any, ...] = ()  # the tracebacks of those calls, innermost first
    attention: bool = False

    def inside(self, equation: Any, runs: float = 1.0) -> "_Scope":
        source = equation.source_info
        scope = f"{self.scope}/{source.name_stack}"
        return _Scope(self.count * runs, scope, (source.traceback, *self.callers), bool(ATTENTION.search(scope)))

    @property
    def backward(self) -> bool:
        return "transpose(" in self.scope.rpartition("rematted_computation")[2]

    def frames(self) -> list[tuple[Any, int]]:
        """The code and the instruction of each call, from the innermost out to the step."""
        frames = []
        for traceback in filter(None, self.callers):
            for code, instruction in zip(*traceback.raw_frames(), strict=True):
                if (distance := _distance(code.co_filename)) is None:
                    break
                if distance < 3:
                    frames.append((code, instruction))
        return frames


@cache
def _distance(file: str) -> int | None:
    """How far a file is from the user: 0 is their own, 1 installed, 2 a framework, 3 JAX, and None our tracing."""
    if _TRACER.search(file):
        return None
    if _JAX.search(file):
        return 3
    return (2 if _FRAMEWORK.search(file) else 1) if _LIBRARY.search(file) else 0


@cache
def _line(code: Any, instruction: int) -> str:
    line = next((line for start, end, line in code.co_lines() if start <= instruction < end), code.co_firstlineno)
    return f"{code.co_filename}:{line}"


class _JaxprWalk:
    """Collects the tensors and operations of a jaxpr. A body that is called twice is walked twice."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self.operations: list[Operation] = []
        self.loops: list[tuple[int, int]] = []
        self.unknown: list[tuple[str, str]] = []
        self.mesh: dict[str, int] = {}
        self._keys = Keys()
        self._calls: dict[Any, int] = {}

    def tensor(self, aval: Any, spec: Spec | None = None) -> int:
        is_array = isinstance(aval, jax.core.ShapedArray)  # not a token or a reference
        self.tensors.append(Tensor(aval.shape, aval.dtype.itemsize, spec) if is_array else Tensor((), 0))
        return len(self.tensors) - 1

    def body(self, jaxpr: Any, arguments: Sequence[int], context: _Scope) -> list[int]:
        """Adds a jaxpr's equations, and returns the tensors of its results."""
        jaxpr = opened(jaxpr)
        known = dict(zip(jaxpr.invars, arguments, strict=True))

        def read(atom: Any) -> int:
            if isinstance(atom, core.Literal):
                return self.tensor(atom.aval)
            return known[atom] if atom in known else known.setdefault(atom, self.tensor(atom.aval))

        for equation in jaxpr.eqns:
            operands = list(map(read, equation.invars))
            known.update(zip(equation.outvars, self._equation(equation, operands, context), strict=False))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, operands: list[int], outer: _Scope) -> Sequence[int]:
        name = equation.primitive.name
        if name in rules.IDENTITIES:
            return operands
        if name in CALLS:
            return self.body(next(bodies(equation)), operands, outer.inside(equation))
        if name in ("scan", "while"):
            return self._loop(equation, operands, outer)
        results = [self.tensor(var.aval) for var in equation.outvars]
        if name == "cond":
            branches = list(bodies(equation))
            for branch in branches:
                context = outer.inside(equation, 1 / len(branches))
                for source, result in zip(self.body(branch, operands[1:], context), results, strict=True):
                    self._link("branch", source, result, context)
        elif name == "shard_map":
            self._manual_region(equation, operands, results, outer.inside(equation))
        else:
            self._primitive(equation, operands, results, outer.inside(equation))
        return results

    def _primitive(self, equation: Any, operands: list[int], results: list[int], context: _Scope) -> None:
        name, params = equation.primitive.name, equation.params
        shapes = [self.tensors[tensor].shape for tensor in operands + results]
        if name == "library_kernel":
            return self._library_kernel(equation, operands, results, context)
        factors, attention = rules.factors_of(name, params, shapes), ATTENTION.search(context.scope)
        kind = "kernel" if factors is None else rules.kind_of(name)
        frames, details = context.frames(), dict[str, Any]()
        # The innermost line of the user's own code, or else of an installed model.
        where = _line(*min(frames, key=lambda frame: _distance(frame[0].co_filename) or 0)) if frames else ""
        if factors is None:
            self.unknown.append((name, where))
        if kind == "product":
            flops = rules.flops_of(name, params, shapes) * (float(attention[1]) if attention else 1)
            details = {"flops": flops, "dtype": _dtype(equation)}
        if name == "ragged_dot_general":
            details["groups"] = shapes[2][-1]
        key, call = (
            "" if attention else self._keys(equation),
            self._calls.setdefault(frozenset(frames), len(self._calls)),
        )
        self._add(name, kind, operands, results, factors or [], context, key=key, where=where, call=call, **details)

    def _library_kernel(self, equation: Any, operands: list[int], results: list[int], context: _Scope) -> None:
        """A stand-in for attention or a matmul. Real traces have the library's own primitive, so it has no key."""
        kernel, types = equation.params["kernel"], [atom.aval for atom in (*equation.invars, *equation.outvars)]
        signature = signature_of(kernel, equation.params["vmapped"], types[: len(operands)])
        names = [*signature.operands, *(result.dimensions for result in signature.results)]
        factors, flops = rules.library_kernel(kernel, names, [array.shape for array in types])
        context = replace(context, attention=hasattr(kernel, "band"))
        kind = "product" if flops else "kernel"
        self._add("library_kernel", kind, operands, results, factors, context, flops=flops, dtype=_dtype(equation))

    def _loop(self, equation: Any, operands: list[int], outer: _Scope) -> list[int]:
        """A scan, or a while loop, whose body is taken to run once."""
        params = equation.params
        context = outer.inside(equation, params.get("length", 1))
        body = opened(params.get("body_jaxpr") or params["jaxpr"])
        given = operands[params.get("cond_nconsts", 0) :]
        results = [self.tensor(var.aval) for var in equation.outvars]

        def stacked(tensor: int, var: Any) -> bool:
            return len(self.tensors[tensor].shape) > len(getattr(var.aval, "shape", ()))

        # The operands are constants, the carry and stacks to slice. The results are the carry and new stacks.
        carried = sum(not stacked(result, var) for result, var in zip(results, body.outvars, strict=True))
        whole = sum(not stacked(operand, var) for operand, var in zip(given, body.invars, strict=True))
        carry, slices = results[:carried], [self.tensor(var.aval) for var in body.invars[whole:]]
        for start, tensor in zip(given[whole - carried : whole], carry, strict=True):
            self._link("start", start, tensor, outer)
        first = len(self.operations)
        for stack, tensor in zip(given[whole:], slices, strict=True):
            self._link("scan_in", stack, tensor, context)
        made = self.body(body, [*given[: whole - carried], *carry, *slices], context)
        if "cond_jaxpr" in params:
            self.body(params["cond_jaxpr"], [*operands[: params["cond_nconsts"]], *carry], context)
        for tensor, result in zip(made, results, strict=True):
            self._link("carry" if result in carry else "scan_out", tensor, result, context)
        self.loops.append((first, len(self.operations) - 1))
        return results

    def _manual_region(self, equation: Any, operands: list[int], results: list[int], context: _Scope) -> None:
        """A `shard_map` takes and gives arrays that are split as it says. Its own work is the same in every plan."""
        params = equation.params
        self.mesh = dict(params["mesh"].shape)

        def placed(atoms: Sequence[Any], specs: Sequence[Any]) -> list[int]:
            pairs = zip(atoms, specs, strict=True)
            return [self.tensor(atom.aval, spec_of(spec, atom.aval.ndim)) for atom, spec in pairs]

        taken, given = placed(equation.invars, params["in_specs"]), placed(equation.outvars, params["out_specs"])
        for source, tensor in zip(operands, taken, strict=True):
            self._link("start", source, tensor, context)
        self._add("shard_map", "kernel", taken, given, [], context)
        for tensor, result in zip(given, results, strict=True):
            self._link("start", tensor, result, context)

    def _link(self, name: str, source: int, target: int, context: _Scope) -> None:
        """Passes an array on. If one of the two is a stack of the other, its leading dimension stays whole."""
        ranks = [len(self.tensors[tensor].shape) for tensor in (source, target)]
        factors = [Factor(((0, ranks[0] - back), (1, ranks[1] - back))) for back in range(min(ranks), 0, -1)]
        self._add(name, "link", [source], [target], factors, context)

    def _add(
        self,
        name: str,
        kind: Any,
        operands: list[int],
        results: list[int],
        factors: list[Factor],
        context: _Scope,
        **details: Any,
    ) -> None:
        shapes = [self.tensors[tensor].shape for tensor in operands + results]
        self.operations.append(
            Operation(
                name=name,
                kind=kind,
                operands=tuple(operands),
                results=tuple(results),
                factors=tuple(_sized(factor, shapes) for factor in factors),
                count=context.count,
                backward=context.backward,
                attention=context.attention,
                **details,
            )
        )


def _dtype(product: Any) -> str:
    dtype = str(product.invars[0].aval.dtype)
    return "f8" if dtype.startswith("float8") else _DTYPES.get(dtype, "f32")


def _sized(factor: Factor, shapes: rules.Shapes) -> Factor:
    """Returns the factor with its size, and without the places that are broadcast along it."""
    places = tuple((slot, dim) for slot, dim in factor.places if shapes[slot][dim] > 1)
    return factor._replace(places=places, size=factor.size or math.gcd(*(shapes[slot][dim] for slot, dim in places)))
