"""Describes a `FoundSharding`: the verdict, what to write in the code, and the shardings that were compiled."""

import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from meshlens.commands.programs import ranking_view, row
from meshlens.render import report as report_view
from meshlens.render.blocks import Answer, Block, Column, Heading, Table, Text, View, remarks
from meshlens.render.results import describe
from meshlens.render.words import counted, hardware_text, listed, regime
from meshlens.roofline.report import Report
from meshlens.roofline.result import Json
from meshlens.roofline.units import show_bytes, show_seconds
from meshlens.sharding.search.graph import Constraint, Sharding, Spec

from .result import FoundSharding

AXES = {
    "dp": "splits the batch",
    "fsdp": "splits the batch and the weights",
    "cp": "splits the sequence or the image",
    "tp": "splits the weights' features",
    "ep": "splits the experts",
    "replica": "repeats the work, since no split pays",
}
OPERATIONS = {"dot_general": "matmul", "conv_general_dilated": "convolution", "ragged_dot_general": "ragged matmul"}
_LAYER = re.compile(r"(?<![A-Za-z\d])\d+")  # as in layers[3] and Block_3
_KEY = re.compile(r"\[[^\]]*\]|\.?[^.\[]+")


class ShardedArgument(NamedTuple):
    """One line of the arguments' table."""

    path: str
    shape: tuple[int, ...]
    spec: Spec


def document(found: FoundSharding) -> Json:
    """Returns the JSON. Its reports are best first, and each has the sharding that it prices."""
    price = found.report.price
    reports = [
        report_view.document(attempt.report) | {"sharding": attempt.sharding and _sharding(found, attempt.sharding)}
        for attempt in found.attempts
    ]
    return report_view.cluster_document(price.cluster, price.stack.name, price.ideal) | {
        "function": found.title,
        "mesh": found.mesh,
        "searched": found.estimated,
        "gpus_that_fit": found.enough and found.enough.report.gpus,
        "unknown_operations": [{"name": name, "where": where} for name, where in found.graph.unknown],
        "notes": list(found.notes),
        "failures": found.failures,
        "reports": reports,
    }


def _sharding(found: FoundSharding, sharding: Sharding) -> Json:
    return {
        "arguments": [argument._asdict() for argument in _arguments(found, sharding)],
        "constraints": [constraint._asdict() for constraint in sharding.constraints],
    }


def rows(found: FoundSharding) -> list[Json]:
    """Returns a row for each sharding that was compiled."""
    return [{"sharding": attempt.name} | row(attempt.report) for attempt in found.attempts]


def view(found: FoundSharding, full: bool) -> View:
    """Describes the best sharding as code, and ranks the others below it."""
    best, report = found.attempts[0], found.report
    unknown = [f"{name} at {_short(where)}" if where else name for name, where in found.graph.unknown]
    notes = [*found.notes, *report.notes]
    if unknown:
        notes.append(f"No sharding rule is known for {listed(unknown[:8])}. That is left to XLA, which may gather it.")
    if ragged := next((operation for operation in found.graph.operations if operation.groups > 1), None):
        notes.append(
            f"XLA cannot split the ragged dot at {_short(ragged.where)} by rows or by experts. For data or expert "
            "parallelism there, route each device's own tokens inside a shard_map."
        )
    compiled = f"Estimated {found.estimated:,} shardings, and compiled these"
    ranking = ranking_view(
        {attempt.name: attempt.report for attempt in found.attempts},
        found.failures,
        full,
        of="sharding",
        title=f"{found.title} on {hardware_text(report.gpus, report.cluster)}",
        before=[Heading(), Answer(), *(_code(found, best.sharding) if best.sharding else ()), Text(lines=[compiled])],
        after=[remarks(notes)],
    )
    return replace(ranking, command="shard", answer=list(_answer(found)))


def _answer(found: FoundSharding) -> Iterator[str]:
    best, report, chip = found.attempts[0], found.report, found.report.cluster.words.chip
    memory = f"{show_bytes(report.memory_bytes)} of {show_bytes(report.capacity_bytes)}"
    if not report.fits:
        yield f"Nothing fits. {best.name} comes closest, and needs {memory} on each {chip}."
        yield from _what_fills_memory(found)
        return
    seconds = f"{'at least ' if report.lower_bound else ''}{show_seconds(report.step_time_s)}"
    lead = f"Shard it as {best.name}" if best.sharding else "Keep your sharding, since none that was found is faster"
    tight = ", which is tight" if report.fit == "tight" else ""
    yield f"{lead}: a step takes {seconds}, is {regime(report)}, and needs {memory}{tight}."
    if best.sharding and found.baseline:
        yield _comparison(found.baseline, report)


def _comparison(own: Report, best: Report) -> str:
    if not own.fits:
        return f"Yours does not fit: it needs {show_bytes(own.memory_bytes)}."
    if own.lower_bound and not best.lower_bound:
        return f"Yours takes at least {show_seconds(own.step_time_s)}, since some of its work cannot be counted."
    if own.step_time_s <= best.step_time_s * 1.005:
        return f"Yours is as fast, but its {show_bytes(own.memory_bytes)} of memory is tight."
    cause = max(own.time_s, key=lambda cause: own.time_s[cause] - best.time_s.get(cause, 0))
    times = f"{show_seconds(own.time_s[cause])} where this takes {show_seconds(best.time_s.get(cause, 0))}"
    if cause == "communication":
        why = f"its exposed communication takes {times}, mostly along {next(iter(own.exposed_by_axis_s))}"
    else:
        why = f"its {'kernels take' if cause == 'compute' else f'{cause} takes'} {times}"
    lost_s = own.step_time_s - best.step_time_s
    finding = next((finding for finding in own.findings if finding.cost_s > 0.1 * lost_s), None)
    place = f" See {finding.kind} at {_short(finding.where)}." if finding and finding.where else ""
    return f"Yours is {own.step_time_s / best.step_time_s:.3g} times slower, because {why}.{place}"


def _what_fills_memory(found: FoundSharding) -> Iterator[str]:
    report, sharding = found.report, found.attempts[0].sharding
    held = sorted(report.memory.items(), key=lambda item: -item[1])
    yield f"It holds {listed([f'{show_bytes(size)} of {part}' for part, size in held if size])}."
    if sharding:
        trees: Counter[str] = Counter()
        for argument, spec in zip(found.graph.inputs, sharding.inputs, strict=True):
            parts = math.prod(sharding.mesh[axis] for axes in spec for axis in axes)
            trees[_KEY.findall(argument.path)[0]] += found.graph.tensors[argument.tensor].bytes // parts
        yield f"The arguments are {listed([f'{name} {show_bytes(size)}' for name, size in trees.most_common(3)])}."
    if held[0][0] == "temporaries":
        yield "Temporaries are mostly activations: checkpoint the layers, or accumulate over smaller microbatches."
    if report.memory.get("outputs", 0) > 0.1 * report.memory_bytes:
        yield "Donate the state, so that the new one takes its place."
    if enough := found.enough:
        gpus, seconds = counted(enough.report.gpus, report.cluster.words.chip), show_seconds(enough.report.step_time_s)
        yield f"{gpus} would do: as {enough.name}, a step takes {seconds} and {show_bytes(enough.report.memory_bytes)}."
    else:
        yield f"No larger number of {report.cluster.words.chip}s was found to fit."


def _code(found: FoundSharding, sharding: Sharding) -> list[Block]:
    mesh = sharding.mesh
    make = f"mesh = jax.make_mesh({(*mesh.values(),)}, {(*mesh,)}, (jax.sharding.AxisType.Auto,) * {len(mesh)})"
    roles = [f"# {axis} {AXES[role]}" for axis, role in sharding.roles.items()]
    arguments, followers = _without_followers(_folded(_arguments(found, sharding)))
    specs = Table(
        title="Arguments",
        columns=[Column("argument", wraps=True), "shape", Column("spec", wraps=True)],
        rows=[[path, str(list(shape)), _spec_text(spec)] for path, shape, spec in arguments],
    )
    alike = [f"{follower} is sharded as {leader} is." for follower, leader in followers]
    constraints = Table(
        title="Wrap these arrays in jax.lax.with_sharding_constraint",
        columns=[Column(name, wraps=True) for name in ("line", "array", "spec")],
        rows=list(map(_constraint_cells, sharding.constraints)),
    )
    blocks = [Text(lines=[make, *roles], tone="code"), specs, Text(lines=alike, attached=True)]
    return [*blocks, constraints if sharding.constraints else Text(lines=["The step needs no sharding constraints."])]


def _constraint_cells(constraint: Constraint) -> list[str]:
    operation = OPERATIONS.get(constraint.primitive, constraint.primitive)
    array = f"the {operation}'s {'result' if constraint.on_result else 'operand'} {list(constraint.shape)}"
    return [_short(constraint.where), array, ", then ".join(map(_spec_text, constraint.specs))]


def _spec_text(spec: Spec) -> str:
    entries = [repr(axes[0] if len(axes) == 1 else axes or None) for axes in spec]
    while entries and entries[-1] == "None":
        entries.pop()
    return f"P({', '.join(entries)})"


def _short(where: str) -> str:
    return where.removeprefix(os.getcwd() + os.sep)


def _arguments(found: FoundSharding, sharding: Sharding) -> list[ShardedArgument]:
    pairs = zip(found.graph.inputs, sharding.inputs, strict=True)
    return [
        ShardedArgument(argument.path, found.graph.tensors[argument.tensor].shape, spec) for argument, spec in pairs
    ]


def _folded(arguments: Sequence[ShardedArgument]) -> list[ShardedArgument]:
    """Writes `*` for a number in a path where all the arrays of one shape are split alike, as a model's layers are."""
    for position in range(max((len(_LAYER.findall(argument.path)) for argument in arguments), default=0))[::-1]:
        groups: dict[tuple[str, tuple[int, ...]], list[ShardedArgument]] = defaultdict(list)
        for argument in arguments:
            path = argument.path
            for number in list(_LAYER.finditer(path))[position : position + 1]:
                path = f"{path[: number.start()]}*{path[number.end() :]}"
            groups[path, argument.shape].append(argument)
        arguments = []
        for (path, _), group in groups.items():
            alike = len(group) > 1 and len({argument.spec for argument in group}) == 1
            arguments += [group[0]._replace(path=path)] if alike else group
    return list(arguments)


def _without_followers(arguments: list[ShardedArgument]) -> tuple[list[ShardedArgument], list[tuple[str, str]]]:
    """Leaves out each large tree that repeats an earlier one, as optimizer state does, and returns those pairs too."""
    trees: dict[str, list[ShardedArgument]] = defaultdict(list)
    for argument in arguments:
        keys = _KEY.findall(argument.path)
        for depth in range(1, len(keys)):
            trees["".join(keys[:depth])].append(argument._replace(path="".join(keys[depth:])))
    leaders: dict[frozenset[ShardedArgument], str] = {}
    followers, left_out = [], set[str]()
    for root, leaves in trees.items():
        if len(leaves) >= max(2, len(arguments) / 8) and root + leaves[0].path not in left_out:
            leader = leaders.setdefault(frozenset(leaves), root)
            if leader != root:
                followers.append((root, leader))
                left_out.update(root + leaf.path for leaf in leaves)
    return [argument for argument in arguments if argument.path not in left_out], followers


describe(FoundSharding, view=view, document=document, rows=rows)
