"""One GPU's shard of a job: the token, layer and weight counts that every formula starts from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from typing import Any

import numpy as np

from ..hardware.stack import Stack
from ..ledger import Phase, Pipeline, Strided
from ..units import Amount
from ..workload.job import Job
from ..workload.layout import OUTPUTS, Layout
from ..workload.models.layers import ExpertMlp, FeedForward, LatentHeads, LinearHeads, Matrix, Mixer, Reach
from ..workload.models.shape import Model
from ..workload.parameters import Stored
from ..workload.schedules import ceil_div, ticks


@dataclass(frozen=True)
class Sublayer:
    """A kind of sublayer, with its matrices as a GPU holds them when they are gathered.

    An MoE layer is two of these: `mixture`, for the router and the shared MLP, and `experts`.
    """

    name: str
    matrices: list[Matrix]
    layers: int  # of the model that have it
    held: Amount  # of those, on the mean stage
    runs: Amount  # forward passes through one of them in a step
    split: Amount  # the GPUs that share each matrix
    copies: Amount = 1  # experts on this GPU
    kind: Mixer | FeedForward | None = None
    reaches: dict[Reach, int] = field(default_factory=dict)  # of a mixer, with the layers that have each
    leading: int = 0  # of its layers, those that come before the model's first period
    stored: Stored = field(default_factory=Stored)  # for one of them, before any sharding over data-parallel GPUs

    @property
    def routed(self) -> bool:
        """Whether these are an MoE layer's routed experts."""
        return self.name == "experts"

    @property
    def mixer(self) -> Mixer | None:
        """Its kind, if that is a kind of attention."""
        return self.kind if isinstance(self.kind, Mixer) else None

    def local(self, matrix: Matrix) -> tuple[Amount, Amount]:
        """Returns a matrix's inputs and outputs on one GPU."""
        return (
            matrix.inputs / self.split if matrix.split == "inputs" else matrix.inputs,
            matrix.outputs / self.split if matrix.split == "outputs" else matrix.outputs,
        )

    @cached_property
    def params(self) -> Amount:
        """The parameters of its matrices on one GPU, without any adapters."""
        divided = sum(matrix.params for matrix in self.matrices if matrix.divided)
        whole = sum(matrix.params for matrix in self.matrices) - divided
        return self.copies * (whole + divided / self.split)


def stored_on_a_gpu(job: Job, matrices: list[Matrix], split: Amount) -> Stored:
    """Returns what one of `split` tensor-parallel GPUs keeps for some matrices and their adapters."""
    kept = {False: Stored(), True: Stored()}  # by whether the GPUs divide it
    for matrix in matrices:
        if not job.trains(matrix):
            kept[matrix.divided] += job.stored_matrix(matrix, trained=False)
        for trained in job.trained_matrices(matrix):
            kept[trained.divided] += job.stored_matrix(trained, trained=True)
    return kept[False] + kept[True].split(split)


def with_usual_settings(job: Job, stack: Stack) -> Job:
    """Returns the job with the stack's usual value for each setting that it leaves open."""
    ep_kernel = stack.ep_kernel if job.dispatch == "gather" else "all_to_all"
    if stack.is_maxtext and job.model.experts and job.dispatch == "gather" and job.capacity_factor == 1:
        job = _dropless(job)
    return _filled_in(job, ep_kernel=ep_kernel, fused_loss=stack.fused_loss, grad_dtype=stack.grad_dtype)


@lru_cache(maxsize=64)
def _dropless(job: Job) -> Job:
    return replace(job, dropless=True)


@lru_cache(maxsize=64)  # a search asks for the same job many times, and a job caches its own counts
def _filled_in(job: Job, **usual: Any) -> Job:
    return replace(job, **{name: value for name, value in usual.items() if getattr(job, name) is None})


@dataclass(frozen=True)
class PerGpu:
    """What falls to one GPU of the mean pipeline stage, under one layout or each of a grid.

    The formulas take every count from here, so a subclass with other counts describes another kind of pass.
    """

    job: Job
    layout: Layout
    stack: Stack

    def __post_init__(self) -> None:
        object.__setattr__(self, "job", with_usual_settings(self.job, self.stack))

    @property
    def model(self) -> Model:
        """The job's model."""
        return self.job.model

    @cached_property
    def microbatches(self) -> Amount:
        """The microbatches that each data-parallel rank runs in a step."""
        return np.maximum(self.layout.microbatches(self.job.batch), 1)

    @cached_property
    def pipeline(self) -> Pipeline:
        """How the microbatches pass through the layers."""
        model, layout = self.model, self.layout
        head_flops = 6 * model.vocab * model.d_model
        layer_flops = (model.flops_per_token(self.job.seq_len) - head_flops) / model.layers
        head_layers = head_flops / layer_flops * self.stack.balances_stages
        return Pipeline(model.layers, self.microbatches, layout.pp, layout.virtual, layout.schedule, head_layers)

    @cached_property
    def tokens(self) -> Amount:
        """The tokens of one microbatch, inside a tensor-parallel block."""
        return self.layout.microbatch * self.job.seq_len / self.layout.cp

    @cached_property
    def residual_tokens(self) -> Amount:
        """The tokens of one microbatch, between the blocks."""
        return self.tokens / np.where(self.layout.sp, self.layout.tp, 1)

    @cached_property
    def routed_tokens(self) -> Amount:
        """The tokens that this GPU sends to experts. Each tp rank routes its own part of the microbatch."""
        return self.tokens / self.layout.tp

    @cached_property
    def head_tokens(self) -> Amount:
        """The tokens whose logits are made at one time."""
        return self.tokens / self.layout.loss_chunks

    @cached_property
    def routing_groups(self) -> Amount:
        """The groups of tokens that have slots of their own. One-hot dispatch masks each sequence apart."""
        return self.layout.microbatch if self.job.dispatch == "einsum" else 1

    @cached_property
    def slots(self) -> Amount:
        """The tokens that one GPU may send to one expert."""
        even = self.routed_tokens / self.routing_groups * self.model.top_k / max(self.model.experts, 1)
        return np.ceil(even * self.job.capacity_factor - 1e-9) * self.routing_groups

    @cached_property
    def expert_tokens(self) -> Amount:
        """The rows of one expert's matmuls."""
        return self.slots * self.layout.ep * self.layout.etp

    @cached_property
    def experts_used(self) -> Amount:
        """The experts of one layer that this GPU runs."""
        return self.model.experts / self.layout.ep

    @cached_property
    def end_runs(self) -> Amount:
        """The mean stage's runs of the embedding, and of the head. An SPMD pipeline's stages take turns at them."""
        runs = self.microbatches / self.layout.pp
        return np.where(spmd, np.ceil(runs), runs) if np.count_nonzero(spmd := self.layout.spmd_pipeline) else runs

    @cached_property
    def vocab(self) -> Amount:
        """The rows of a table on this GPU."""
        return ceil_div(self.model.vocab, self.layout.tp)

    @property
    def logits(self) -> Amount:
        """The logits that the loss works on at one time."""
        return self.head_tokens * self.vocab * (self.layout.tp if self.stack.gathers_logits else 1)

    @cached_property
    def table_params(self) -> Amount:
        """The parameters of a table on this GPU, when it is gathered."""
        return self.vocab * float(self.model.d_model)

    @cached_property
    def table(self) -> Stored:
        """What is kept for this GPU's rows of a table."""
        return self.job.stored_table(self.model.vocab).split(self.model.vocab / self.vocab)

    @cached_property
    def periods(self) -> tuple[Amount, Amount]:
        """The model's periods that a stage holds, and its runs of one.

        An SPMD pipeline pads its chunks to one length, and computes through its bubble.
        """
        layout, periods = self.layout, self.model.order.periods
        held, spmd = periods / layout.pp, layout.spmd_pipeline
        if not np.any(spmd):
            return held, held * self.microbatches
        chunk = ceil_div(periods, layout.pp * layout.virtual)
        runs = np.where(spmd, chunk * ticks(self.pipeline), held * self.microbatches)
        return np.where(spmd, chunk * layout.virtual, held), runs

    @cached_property
    def layers_held(self) -> Amount:
        """The layers on the mean stage."""
        order = self.model.order
        return self.periods[0] * order.period_layers + order.leading_layers / self.layout.pp

    @cached_property
    def blocks(self) -> list[Sublayer]:
        """Each kind of sublayer in the model: its mixers, then its MLPs."""
        blocks = []
        for mixer, reaches in self.model.mixers.items():
            name = "linear attention" if isinstance(mixer, LinearHeads) else "attention"
            blocks.append(self._sublayer(name, mixer, mixer.matrices, reaches=dict(reaches)))
        for mlp in self.model.mlps:
            blocks.append(self._sublayer("mixture" if isinstance(mlp, ExpertMlp) else "mlp", mlp, mlp.matrices))
            if isinstance(mlp, ExpertMlp):
                blocks.append(self._sublayer("experts", mlp, mlp.expert.matrices))
        return blocks

    def _sublayer(self, name: str, kind: Mixer | FeedForward, matrices: list[Matrix], **rest: Any) -> Sublayer:
        order, layout = self.model.order, self.layout
        leading, in_period = (sum(run.layers for run in runs if kind in run) for runs in (order.leading, order.period))
        held, runs = self.periods if in_period == 1 else (count * in_period for count in self.periods)
        if leading:
            held, runs = held + leading / layout.pp, runs + leading * self.end_runs
        split, copies = (layout.etp, self.experts_used) if name == "experts" else (layout.tp, 1)
        stored = stored_on_a_gpu(self.job, matrices, split) * copies
        layers = leading + in_period * order.periods
        return Sublayer(name, matrices, layers, held, runs, split, copies, kind, leading=leading, stored=stored, **rest)

    @property
    def attention(self) -> Sublayer:
        """The first layer's mixer."""
        return self.blocks[0]

    def rows(self, block: Sublayer, matrix: Matrix) -> Amount:
        """Returns the tokens that one copy of a matrix multiplies at a time."""
        if block.routed:
            return self.expert_tokens
        if matrix.name == "router":
            return self.routed_tokens
        return self.residual_tokens if matrix.split == "none" else self.tokens

    def input_elements(self, block: Sublayer, matrix: Matrix) -> Amount:
        """Returns the activations that all of this GPU's copies of a matrix read in one run."""
        return block.copies * self.rows(block, matrix) * block.local(matrix)[0]

    def output_elements(self, block: Sublayer, matrix: Matrix) -> Amount:
        """Returns the activations that all of this GPU's copies of a matrix write in one run."""
        return block.copies * self.rows(block, matrix) * block.local(matrix)[1]

    def quantizes(self, matrix: Matrix) -> bool:
        """Returns whether a layer's matrix is multiplied with quantized operands. Routers and adapters are not."""
        return self.job.quantized and not matrix.exact

    def product_dtype(self, matrix: Matrix) -> str:
        """Returns the dtype in which a layer's matrix is multiplied."""
        return self.job.operands.dtype if self.quantizes(matrix) else self.job.dtype

    def weight_bytes(self, matrix: Matrix) -> float:
        """Returns the bytes that a matmul reads for each weight of a layer's matrix."""
        return self.job.operands.weight_itemsize if self.quantizes(matrix) else self.job.itemsize

    @property
    def sharing_devices(self) -> Amount:
        """The devices of a chip that each take sequences of their own. Under tp they split the weights instead."""
        return np.where(self.layout.tp > 1, 1, self.stack.devices_per_chip) if self.stack.devices_per_chip > 1 else 1

    def buffer_room(self, block: Sublayer) -> Amount:
        """Returns the rows that a sublayer's buffers have room for, over the rows that they usually hold.

        Without dropping, all the expert-parallel GPUs' tokens may choose as many of one GPU's experts as they can.
        """
        if not (block.routed and self.job.dropless) or self.stack.eager:
            return 1
        devices = np.where(self.layout.ep > 1, self.layout.ep * self.sharing_devices, 1)
        return np.minimum(devices, self.model.experts / self.model.top_k)

    @cached_property
    def gathered_tokens(self) -> Amount:
        """The tokens that the `all_gather` kernel brings to each expert-parallel GPU, and 0 under any other."""
        return self.routed_tokens * self.layout.ep * (self.layout.ep > 1) if self.job.ep_kernel == "all_gather" else 0

    @cached_property
    def keeps(self) -> dict[str, Amount]:
        """Whether the remat policy keeps each named output, the `elementwise` values and naive attention's `scores`."""
        keeps = {output: self.layout.keeps(output) for output in (*OUTPUTS, "elementwise")}
        return keeps | {"scores": keeps["attn"] & keeps["elementwise"]}

    def needs(self, block: Sublayer, output: str) -> bool:
        """Returns whether the backward pass reads an output. Only a norm or a gate makes it read a layer's last."""
        weighed = isinstance(block.kind, ExpertMlp) and (block.routed or block.kind.shared_gate or block.kind.norms)
        return output != "down" or weighed or self.model.norm_at != "pre"

    def recomputes(self, block: Sublayer, output: str) -> Amount:
        """Returns whether the backward pass makes an output again."""
        return ~self.keeps[output] & (self.stack.reruns_whole_layer or self.needs(block, output))

    def passes(self, block: Sublayer, output: str) -> Iterator[tuple[Phase, Amount]]:
        """Yields the forward runs of the work that makes `output`, and its runs again for the backward pass."""
        yield "forward", block.runs
        if np.count_nonzero(again := self.recomputes(block, output)):
            yield "recompute", block.runs * again

    def rebuilds(self, block: Sublayer, matrix: Matrix) -> bool:
        """Returns whether the stack makes a matrix's product again, whatever the remat policy keeps."""
        return self.stack.recomputes_cheaply and isinstance(block.kind, LatentHeads) and matrix.split == "outputs"

    def remakes_input(self, block: Sublayer, matrix: Matrix) -> Amount:
        """Returns whether the backward pass makes a matrix's input again. A frozen one needs it only to recompute."""
        if self.job.trained_matrices(matrix):
            return ~self.keeps["elementwise"]
        return self.recomputes(block, matrix.kept_as)

    @cached_property
    def groups(self) -> Callable[..., Strided]:
        """The layout's `groups`, with one object for the same axes, whose rates the pricer then works out once."""
        return cache(self.layout.groups)

    def shards(self, routed: bool) -> tuple[Amount, Amount]:
        """Returns over how many GPUs FSDP shards a weight, and how many replicas there are of each shard."""
        return self._group_sizes[routed]

    @cached_property
    def scatters(self) -> Amount:
        """Whether FSDP scatters each microbatch's gradients. Under a pipeline, `zero` 2 waits for the last."""
        return (self.layout.zero != 2) | (self.layout.pp == 1)

    def owners(self, routed: bool) -> Amount:
        """Returns over how many GPUs the master weights and the optimizer's state are sharded."""
        shards, replicas = self.shards(routed)
        return shards * np.where(self.layout.zero == 1, replicas, 1)

    @cached_property
    def _group_sizes(self) -> dict[bool, tuple[Amount, Amount]]:
        return {routed: (shards.size, replicas.size) for routed, (shards, replicas) in self.weight_groups.items()}

    @cached_property
    def weight_groups(self) -> dict[bool, tuple[Strided, Strided]]:
        """For dense weights and for routed ones: the shards, along fsdp and cp, and replicas, along dp, cp and tp."""
        layout, groups = self.layout, {}
        for routed in self.kinds:
            along = layout.expert_groups if routed else layout.groups
            fsdp, dp, (cp, stride), *tp = along("fsdp", "dp", "cp", *(["tp"] if routed else [])).dims
            spanned = np.where(layout.zero >= 2, cp, 1) if self.stack.fsdp_spans_cp and np.any(cp > 1) else 1
            groups[routed] = Strided((fsdp, (spanned, stride))), Strided((dp, (cp // spanned, stride), *tp))
        return groups

    @cached_property
    def stage(self) -> dict[bool, Stored]:
        """What the mean stage keeps before data parallelism shards it, by whether the weights are routed experts'."""
        job, model = self.job, self.model
        tables = self.table * (1 if model.tied else 2) + job.stored_table(model.positions)
        vectors = job.stored_vectors(model.layer_vector_params) * self.layers_held
        dense = tables * (1 / self.layout.pp) + vectors + job.stored_vectors(model.norm_params)
        kept = {False: dense, True: Stored()}
        for block in self.blocks:
            kept[block.routed] += block.stored * block.held
        return kept

    @cached_property
    def owned(self) -> Stored:
        """The trained weights of the mean stage that this GPU updates, with their state."""
        return sum((self.stage[routed].split(self.owners(routed)) for routed in self.kinds), Stored())

    def weights(self, routed: bool) -> Amount:
        """Returns the mean stage's trained dense or expert parameters, after tensor and expert parallelism."""
        return self.stage[routed].trained

    @property
    def kinds(self) -> tuple[bool, ...]:
        """The values of `routed` that this model has weights for."""
        return (False, True) if self.model.moe_layers else (False,)
