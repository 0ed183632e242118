"""Where compiled programs turn from communication-bound to compute-bound, for the book's GPU and TPU chapters."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from meshlens.roofline.hardware.cluster import Cluster
from meshlens.roofline.hardware.torus import Torus
from meshlens.roofline.hardware.torus_axes import Pod, show_shape
from meshlens.roofline.pricing.step import Price
from meshlens.roofline.report import build_report
from meshlens.roofline.workload.layout import Layout

from . import formulas as book
from . import torus as torus_book
from .formulas import D_FF, estimates
from .result import Crossover, CrossoverKind
from .terms import LayerCounts

Compiled = dict[Layout, list[LayerCounts]]  # each mesh at one batch and, if it splits the batch, at twice that


def pure(counts: Sequence[int]) -> list[Layout]:
    """Returns the meshes of DP alone over each of the `counts` of GPUs, then those of FSDP, then those of TP."""
    return [Layout(**{axis: gpus}) for axis in ("dp", "fsdp", "tp") for gpus in counts]  # type: ignore[arg-type]


def strategy(mesh: Layout) -> str:
    """Returns the name of a mesh's kind of parallelism, such as "FSDP×TP"."""
    return "×".join(axis.upper() for axis, size in mesh.mesh.items() if size > 1)


def quantity(mesh: Layout) -> CrossoverKind:
    """Returns the crossover that a mesh has: TP alone has a largest degree, and any other a critical batch."""
    return "largest TP" if mesh.tp == mesh.gpus else "critical batch"


def found(layers: list[LayerCounts], cluster: Cluster) -> float:
    """Returns the crossover of one mesh, from its compiled programs."""
    if quantity(layers[0].layout) == "largest TP":
        return largest_tp(layers[0], cluster)
    return critical_batch(layers[0], layers[1], cluster)


def critical_batch(small: LayerCounts, large: LayerCounts, cluster: Cluster) -> float:
    """Returns the tokens a GPU at which the backward pass turns, from one mesh compiled at two batches.

    The weights' traffic is fixed and the kernels grow with the tokens, so it is where the two lines meet.
    """
    first, second = (_price(layer, cluster, tp=False).phases["backward"] for layer in (small, large))
    waits_s, then_s = first.network_s - first.kernels_s, second.network_s - second.kernels_s
    share = waits_s / (waits_s - then_s)
    return float(small.tokens + share * (large.tokens - small.tokens)) / small.layout.gpus


def largest_tp(layer: LayerCounts, cluster: Cluster) -> float:
    """Returns the degree of TP at which the forward pass turns: its kernels shrink with that, and its traffic not."""
    price = _price(layer, cluster, tp=True)
    # A matmul too narrow to be compute-bound at this degree would be so at the crossover, so its arithmetic counts.
    kernels_s = sum(
        kernel.count * (times.total_s if kernel.kind == "other" else times.compute_s)
        for kernel, times in zip(price.ledger.kernels, price.rooflines, strict=True)
        if kernel.phase == "forward"
    )
    return float(layer.layout.tp * kernels_s / price.phases["forward"].network_s)


def best_fsdp(layer: LayerCounts, cluster: Cluster, tokens: int) -> float:
    """Returns the size of FSDP at which, with TP over the other chips, the two kinds of traffic take equally long.

    On a fixed number of chips, the weights' traffic grows with that size, and TP's with `tokens` over that size.
    """
    weights_s, activations_s = (_price(layer, cluster, tp=tp).phases["forward"].network_s for tp in (False, True))
    return layer.layout.fsdp * math.sqrt(activations_s / weights_s * tokens / layer.tokens)


def _price(layer: LayerCounts, cluster: Cluster, *, tp: bool) -> Price:
    """With the traffic of TP alone, or all the rest."""
    collectives = tuple(collective for collective in layer.ledger.collectives if (collective.axes == ("tp",)) == tp)
    return build_report(replace(layer.ledger, collectives=collectives), cluster, ideal=True).price


def by_the_book(layout: Layout, cluster: Cluster) -> tuple[float, float, str]:
    """Returns, on switches, the book's rule of thumb, its formula for exactly these GPUs, and where the two part."""
    nodes = layout.gpus // cluster.domain
    across, pair = nodes > 1, nodes == 2 and cluster.domain > 1
    scale_out_alone = book.critical_batch_limit(cluster, across=True) * (1 - 1 / nodes)
    nvlink_bound = across and book.critical_batch(cluster, layout.gpus) > 1.001 * scale_out_alone
    within = cluster.words.within
    note = (
        f"The book's figure counts the scale-out link alone, but here {within} is the slower level."
        if nvlink_bound
        else ""
    )
    if layout.tp == layout.gpus:
        quoted = book.largest_tp_limit(cluster, book.D_FF, across=across) + cluster.domain * pair
        return quoted, book.largest_tp(cluster, book.D_FF, layout.gpus), note
    quoted = book.critical_batch_limit(cluster, across=across) / (1 + pair)
    if layout.tp > 1:
        note = "A node's GPUs share its way out, so TP within a node does not lower the critical batch."
        taken = f"TP takes up the {within} domain, so the weights cross the scale-out link alone."
        return quoted, scale_out_alone, taken if nvlink_bound else note
    return quoted, book.critical_batch(cluster, layout.gpus), note


# The book's GPU chapter: which meshes to compile on nodes or racks, and their crossovers.


MANY_NODES = 8
LARGEST_NODE = 512  # the book's F is 56 times this


class GpuChapter:
    """DP, FSDP and TP on one, two and many nodes, and FSDP across nodes with TP within each."""

    estimates = staticmethod(estimates)

    def __init__(self, cluster: Cluster) -> None:
        # The book's matrices do not divide by 72, so a node is cut to a power of two.
        node = 2 ** (min(cluster.domain, LARGEST_NODE).bit_length() - 1)
        levels = tuple(replace(at, gpus=at.gpus and at.gpus // cluster.domain * node) for at in cluster.levels)
        self.cluster, self.domain_word = replace(cluster, levels=levels, gpus_used=None), cluster.words.domain
        cut = f"The compiled programs use {node} of each {self.domain_word}'s {cluster.domain} GPUs."
        self.notes = [cut] * (node != cluster.domain)
        group, counts = max(node, 2), [node * nodes for nodes in (1, 2, MANY_NODES) if node * nodes > 1]
        self.compared = [*pure([group]), Layout(fsdp=MANY_NODES, tp=group)]
        self.placed = pure(counts) + [Layout(fsdp=MANY_NODES, tp=node)] * (node > 1)
        self.also_of_model = [Layout(fsdp=MANY_NODES * node)]

    def crossovers(self, mlp: Compiled, model: Compiled) -> Iterator[Crossover]:
        """Yields the crossover of each placed mesh."""
        for mesh in self.placed:
            nodes = mesh.gpus // self.cluster.domain
            quoted, exact, note = by_the_book(mesh, self.cluster)
            yield Crossover(
                strategy=strategy(mesh),
                quantity=quantity(mesh),
                placement=f"{nodes} {self.domain_word}{'s' if nodes > 1 else ''}",
                gpus=mesh.gpus,
                quoted=quoted,
                book=exact,
                compiled=found(mlp[mesh], self.cluster),
                model=found(model[mesh], self.cluster) if mesh in model else None,
                note=note,
            )


# The book's TPU chapters: which meshes to compile on a torus, and their crossovers.


SIDES = {2: 16, 3: 8}  # of the slice, by its number of axes: the least that wraps round and takes TP of 8
MANY_SLICES = 8
SPLIT_TOKENS = 256  # a chip: too few for FSDP alone, so that the split matters


class _Case(NamedTuple):
    """One crossover: the book's rule, the factor that makes that exact, and how to read it from compiled programs."""

    mesh: Layout
    quantity: CrossoverKind
    placement: str
    rule: float
    factor: float
    measure: Callable[[list[LayerCounts]], float]
    note: str = ""


class TpuChapter:
    """DP, FSDP and TP on one physical axis and on more, FSDP×TP, and DP between slices."""

    estimates = staticmethod(torus_book.estimates)

    def __init__(self, cluster: Cluster) -> None:
        self.axes = torus_book.dimensions(cluster)
        self.side = SIDES[self.axes]
        shape, self.chips = (self.side,) * self.axes, self.side**self.axes
        self.cluster = replace(cluster, topology=Torus(pod=Pod(chips=self.chips, cube=shape), shape=shape))
        self.notes = [
            f"The programs lie on slices of {show_shape(shape)}, whose axes all wrap round. W is one axis in both "
            "directions, and M the number of axes that a mesh axis takes."
        ]
        self._pure = pure([self.side**axes for axes in range(1, self.axes + 1)])
        self._mixed = Layout(fsdp=self.chips // self.side, tp=self.side)
        self._between = Layout(dp=MANY_SLICES, fsdp=self.chips)
        self.compared = [*pure([self.side]), self._mixed]
        self.placed = [*self._pure, self._mixed, self._between]
        self.also_of_model = [Layout(fsdp=self.chips), self._between]

    def crossovers(self, mlp: Compiled, model: Compiled) -> Iterator[Crossover]:
        """Yields the crossovers. The book's rules drop each factor (N − 1) / N, and its formulas keep them."""

        def measured(case: _Case, compiled: Compiled) -> float:
            return case.measure([self._on_a_slice(layer) for layer in compiled[case.mesh]])

        for case in (*map(self._of_one_kind, self._pure), *self._of_both_kinds(), self._between_slices()):
            yield Crossover(
                strategy=strategy(case.mesh),
                quantity=case.quantity,
                placement=case.placement,
                gpus=case.mesh.gpus,
                quoted=case.rule,
                book=case.rule * case.factor,
                compiled=measured(case, mlp),
                model=measured(case, model) if case.mesh in model else None,
                note=case.note,
            )

    def _of_one_kind(self, mesh: Layout) -> _Case:
        axes, sent = round(math.log(mesh.gpus, self.side)), _sent(mesh.gpus)
        rule = (
            torus_book.largest_tp(self.cluster, D_FF, axes)
            if mesh.tp > 1
            else torus_book.critical_batch(self.cluster, axes)
        )
        placement, factor = f"{axes} axes" if axes > 1 else "1 axis", 1 / sent if mesh.tp > 1 else sent
        return _Case(mesh, quantity(mesh), placement, rule, factor, self._found)

    def _of_both_kinds(self) -> Iterator[_Case]:
        mesh, cluster, fsdp_axes = self._mixed, self.cluster, self.axes - 1
        of_fsdp, of_tp, tokens = _sent(mesh.fsdp), _sent(mesh.tp), SPLIT_TOKENS * self.chips

        def least_batch(layers: list[LayerCounts]) -> float:
            return self._found(layers) * mesh.tp / largest_tp(layers[0], cluster)

        def split(layers: list[LayerCounts]) -> float:
            return best_fsdp(layers[0], cluster, tokens)

        rule = torus_book.critical_batch(cluster, fsdp_axes) / mesh.tp
        note = f"For the weights, which TP of {mesh.tp} cuts up. TP has links of its own, and its own limit."
        yield _Case(mesh, "critical batch", f"{fsdp_axes} + 1 axes", rule, of_fsdp, self._found, note)
        rule = torus_book.least_batch(cluster, D_FF, fsdp_axes, 1)
        note = "With the largest TP that one axis allows: (C / W)² / (Mx My F)."
        yield _Case(mesh, "critical batch", "best split", rule, of_fsdp * of_tp, least_batch, note)
        rule, note = torus_book.best_fsdp(tokens, self.chips, D_FF, fsdp_axes, 1), "√(B N Mx / (F My)), of N chips."
        yield _Case(mesh, "best split", f"{tokens:,} tokens", rule, math.sqrt(of_tp / of_fsdp), split, note)

    def _between_slices(self) -> _Case:
        within, between = self.cluster.levels
        dcn_alone = replace(self.cluster, levels=(replace(within, bytes_per_s=math.inf), between))

        def a_slice(layers: list[LayerCounts]) -> float:
            return self.chips * found(layers, dcn_alone)

        rule, placement = torus_book.critical_slice_batch(self.cluster), f"{MANY_SLICES} slices"
        return _Case(self._between, "between slices", placement, rule, _sent(MANY_SLICES), a_slice)

    def _found(self, layers: list[LayerCounts]) -> float:
        return found(layers, self.cluster)

    def _on_a_slice(self, layer: LayerCounts) -> LayerCounts:
        """A program on part of a slice has copies beside it, so that its axes still wrap round."""
        copies = max(self.chips // layer.layout.gpus, 1)
        return replace(layer, ledger=replace(layer.ledger, mesh={"copies": copies} | layer.ledger.mesh))


def _sent(chips: int) -> float:
    """Returns the share of a gathered buffer that travels to each of so many chips."""
    return 1 - 1 / chips
