"""MaxText's mesh and remat policies, and the layouts that it can run."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from meshlens.roofline.errors import InputError
from meshlens.roofline.hardware.cluster import Cluster, from_cloud_name, load_cluster
from meshlens.roofline.units import Amount
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import AXES, USUAL_OFFLOADS, Layout
from meshlens.roofline.workload.models.shape import Model
from meshlens.roofline.workload.rules import Rule

from .maxtext_model import OPTIMIZERS, runs_every_expert, write_model
from .settings import REST, Settings, inverse
from .trainer import NODE_GPUS, Given, Run, between_domains

# The axis of ours that each of MaxText's is a factor of. Its experts' axis shards the other weights as FSDP does.
OUR_AXES = {"pipeline": "pp", "data": "dp", "fsdp": "fsdp", "expert": "fsdp", "context": "cp"}
OUR_AXES |= {"tensor": "tp", "tensor_sequence": "tp"}
NEAREST_AXES = {"diloco": "dp", "fsdp_transpose": "fsdp", "sequence": "cp", "context_usp_ulysses": "cp"}
NEAREST_AXES |= {"context_autoregressive": "cp", "tensor_transpose": "tp", "autoregressive": "tp"}
_ALL_AXES = OUR_AXES | NEAREST_AXES
_TAKES_THE_REST = {"ici": "fsdp", "dcn": "data"}  # in base.yml

Sizes = dict[str, int]


def _key(level: str, axis: str) -> str:
    return f"{level}_{axis}_parallelism"


def sharing_devices(run: Run) -> Amount:
    """Returns how many devices of a chip share out its sequences. Under tp, the innermost axis, they join that."""
    return np.where(run.layout.tp > 1, 1, run.cluster.gpu.devices)


def _tp_devices(run: Run) -> Amount:
    return run.layout.tp * run.cluster.gpu.devices // sharing_devices(run)


def write_mesh(run: Run) -> dict[str, object]:
    """Returns the `ici_*` and `dcn_*` keys of a layout."""
    layout, cluster = run.layout, run.cluster
    between = between_domains(cluster, layout.mesh)
    inside = {axis: size // between[axis] for axis, size in layout.mesh.items()}
    experts_inside, devices = math.gcd(layout.ep, inside["fsdp"]), int(sharing_devices(run))
    inside["tp"] *= cluster.gpu.devices // devices
    experts = {"ici": experts_inside * (devices if layout.ep > 1 else 1), "dcn": layout.ep // experts_inside}
    inside["fsdp" if layout.fsdp > 1 else "dp"] *= devices
    # Its experts' kernel takes whole tokens, so an MoE model splits the residual stream by its width.
    tensor = "tensor" if run.job.model.experts else "tensor_sequence"
    keys: dict[str, object] = {}
    for level, ours in (("ici", inside), ("dcn", between)):
        sizes = {"pipeline": ours["pp"], "data": ours["dp"], "fsdp": ours["fsdp"] // experts[level]}
        sizes |= {"expert": experts[level], "context": ours["cp"], tensor: ours["tp"]}
        keys |= {_key(level, axis): size for axis, size in sizes.items() if size > 1 or axis == _TAKES_THE_REST[level]}
    if run.on_tpus:  # the price lets two mesh axes share a physical one
        keys["allow_split_physical_axes"] = True
    return keys


def named_cluster(settings: Settings) -> Cluster | None:
    """Returns the TPUs that `compile_topology` names, if it does."""
    named = from_cloud_name(settings.text("compile_topology"))
    return load_cluster(named[0]) if named else None


def read_mesh(settings: Settings, given: Given) -> tuple[dict[str, Any], Cluster, bool]:
    """Returns the settings of a layout's mesh, the cluster in its slices, and whether anything gave the GPU count."""
    cluster = given.cluster
    ici, dcn = (_sizes(settings, level) for level in ("ici", "dcn"))
    slices = max(settings.count(key, REST, least=REST) for key in ("num_slices", "compile_topology_num_slices"))
    if slices > 0 and slices % _fixed(dcn) == 0:
        dcn = _filled(dcn, slices)
    stated = given.gpus or _stated_gpus(settings, ici, dcn, cluster)
    least = _fixed(dcn) * math.lcm(_fixed(ici), NODE_GPUS if REST in ici.values() else 1)
    devices = (stated or given.gpus_for(least)) * cluster.gpu.devices
    if REST not in dcn.values() and not _can_make(devices, ici, dcn, cluster):
        stretched = max(("data", "fsdp"), key=dcn.__getitem__)
        dcn[stretched] = REST
        settings.name(_key("dcn", stretched), f"{_key('dcn', stretched)}={REST}")
    per_domain = _per_domain(devices, ici, dcn, cluster)
    if devices % per_domain or devices // per_domain % _fixed(dcn):
        raise InputError(
            f"Its ici_* and dcn_* axes need a multiple of {per_domain * _fixed(dcn):,} devices, not {devices:,}. "
            "Change them, or --gpus."
        )
    ici, dcn = _filled(ici, per_domain), _filled(dcn, devices // per_domain)
    if cluster.topology.kind == "torus" and devices > per_domain and not cluster.topology.fixed_gpus:
        cluster = cluster.sliced(None, devices // per_domain)
    return _layout(settings, _in_chips(ici, cluster), dcn, cluster), cluster, bool(stated)


def _sizes(settings: Settings, level: str) -> Sizes:
    defaults = dict.fromkeys(_ALL_AXES, 1) | {_TAKES_THE_REST[level]: REST}
    sizes = {axis: settings.count(_key(level, axis), default, least=REST) for axis, default in defaults.items()}
    if len(open_axes := [_key(level, axis) for axis, size in sizes.items() if size == REST]) > 1:
        raise InputError(f"{' and '.join(open_axes)} are all -1, and only one axis can take the rest. Set the others.")
    return sizes


def _fixed(sizes: Sizes) -> int:
    return math.prod(size for size in sizes.values() if size != REST)


def _filled(sizes: Sizes, total: int) -> Sizes:
    return {axis: total // _fixed(sizes) if size == REST else size for axis, size in sizes.items()}


def _stated_gpus(settings: Settings, ici: Sizes, dcn: Sizes, cluster: Cluster) -> int | None:
    """The count that the mesh implies, with the size of a node or a `compile_topology` for an open ICI axis."""
    domains = REST if REST in dcn.values() else _fixed(dcn)
    named = from_cloud_name(settings.text("compile_topology"))
    if named:
        return named[1] * max(domains, 1)
    if domains == REST or (REST in ici.values() and cluster.topology.kind == "torus"):
        return None
    return domains * (cluster.usable_domain if REST in ici.values() else _fixed(ici) // cluster.gpu.devices)


def _can_make(devices: int, ici: Sizes, dcn: Sizes, cluster: Cluster) -> bool:
    """Whether DCN axes that are all given leave each node or slice a number of devices that it can have."""
    per_domain, left = divmod(devices, _fixed(dcn))
    if REST not in ici.values():
        return not left and per_domain == _fixed(ici)
    return not left and per_domain <= cluster.usable_domain * cluster.gpu.devices


def _per_domain(devices: int, ici: Sizes, dcn: Sizes, cluster: Cluster) -> int:
    if REST not in ici.values():
        return _fixed(ici)
    if REST not in dcn.values():
        return math.lcm(devices // _fixed(dcn), _fixed(ici))
    used = int(cluster.place({"fsdp": devices // cluster.gpu.devices}).per_domain) * cluster.gpu.devices
    return math.lcm(math.gcd(used, devices // _fixed(dcn) or 1), _fixed(ici))


def _in_chips(ici: Sizes, cluster: Cluster) -> Sizes:
    """Layouts count chips, and a chip that is two devices takes them from the innermost axis that can give them."""
    devices = cluster.gpu.devices
    axis = next(
        axis for axis in ("tensor_sequence", "tensor", "expert", "fsdp", "data", *ici) if ici[axis] % devices == 0
    )
    return ici | {axis: ici[axis] // devices}


def _layout(settings: Settings, ici: Sizes, dcn: Sizes, cluster: Cluster) -> dict[str, Any]:
    inside, between = dict.fromkeys(AXES, 1), dict.fromkeys(AXES, 1)
    for level, sizes, ours in (("ici", ici, inside), ("dcn", dcn, between)):
        for axis, size in sizes.items():
            ours[_ALL_AXES[axis]] *= size
            if size > 1 and axis in NEAREST_AXES:
                settings.name(_key(level, axis), f"{NEAREST_AXES[axis]}={size}")
    layout: dict[str, Any] = {axis: inside[axis] * between[axis] for axis in AXES}
    layout |= {"ep": ici["expert"] * dcn["expert"], "etp": layout["tp"]}
    layout["sp"] = True  # `tensor` splits the residual stream too, by its width, at the same cost
    as_usual = between == between_domains(cluster, {axis: layout[axis] for axis in AXES})
    return layout | {"order": AXES if as_usual else _order(settings, inside, between)}


def _order(settings: Settings, inside: Sizes, between: Sizes) -> tuple[str, ...]:
    """Axes that only cross nodes go outermost and those within a node innermost. Only one can do both."""
    used = [axis for axis in AXES if inside[axis] * between[axis] > 1]
    moved = iter(sorted(used, key=lambda axis: (inside[axis] > 1) + (between[axis] == 1)))
    order = tuple(next(moved) if axis in used else axis for axis in AXES)
    for axis in [axis for axis in used if inside[axis] > 1 and between[axis] > 1][:-1]:
        theirs = next(theirs for theirs, ours in OUR_AXES.items() if ours == axis)
        settings.name(_key("ici", theirs), f"order={'+'.join(name for name in order if name in used)}")
    return order


POLICIES = {
    "none": "none",
    "full": "full",
    "qkv+attn+out+up+down": "minimal_with_context",
    "qkv+out+up+down": "minimal",
    "qkv+attn+out": "save_dot_with_context_except_mlp",
    "qkv+out+down": "save_dot_except_mlpwi",
    "qkv+out": "save_dot_except_mlp",
    "qkv": "save_qkv_proj",
    "out": "save_out_proj",
}
# These offload all that they keep but the layers' inputs, or keep fp8's scaled copies as well.
_NEAR_POLICIES = {
    "qkv_proj_offloaded": "qkv",
    "minimal_offloaded": "qkv+out+up+down",
    "minimal_with_quantization": "qkv+out+up+down",
    "minimal_with_context_and_quantization": "qkv+attn+out+up+down",
}
_READ = inverse(POLICIES) | {"minimal_flash": "qkv+attn+out+up+down", "custom": "custom"} | _NEAR_POLICIES

# The tensors of a custom policy, for each of our outputs: those of a dense layer, then of a mixture's.
TENSORS = {
    "qkv": (("query_proj", "key_proj", "value_proj"), ()),
    "attn": (("context",), ()),
    "out": (("out_proj",), ()),
    "up": (("mlpwi_0", "mlpwi_1"), ("moe_mlpwi_0", "moe_mlpwi_1")),
    "down": (("mlpwo",), ("moe_mlpwo",)),
}
_FUSED = {"qkv": "qkv_proj", "up": "mlpwi"}  # the same outputs under `fused_qkv` and `fused_mlp`
_OTHER_TENSORS = ("kv_proj", "query_wa_proj", "kv_wa_proj", "mla_q", "mla_kv", "attention_out")
_INPUT = "decoder_layer_input"


def write_remat(layout: Layout, *, mixture: bool) -> dict[str, object]:
    """Returns the keys for a layout's `remat`, and for the offloading of its activations."""
    kept = [output for output in TENSORS if layout.keeps(output)]
    offloads = layout.offloads("activations")
    # The named policies leave out the experts' tensors.
    if layout.remat == "none" or (
        layout.remat in POLICIES and not offloads and not (mixture and {"up", "down"} & set(kept))
    ):
        return {"remat_policy": POLICIES[layout.remat]}
    tensors = [_INPUT] if offloads else []
    for dense, routed in map(TENSORS.__getitem__, kept):
        tensors += dense + (routed if mixture else ())
    return {"remat_policy": "custom"} | dict.fromkeys(tensors, "offload" if offloads else "device")


def read_remat(settings: Settings) -> tuple[str, bool]:
    """Returns the layout's `remat`, and whether its activations are offloaded."""
    policy, remat = settings.text("remat_policy", "full"), settings.meaning("remat_policy", _READ, "full")
    tensors = [tensor for dense, routed in TENSORS.values() for tensor in dense + routed]
    settings.skip(_INPUT, *tensors, *_FUSED.values(), *_OTHER_TENSORS)
    if remat == "custom":
        return _read_custom(settings)
    if policy in _NEAR_POLICIES:
        offloads = policy.endswith("offloaded")
        settings.name("remat_policy", f"remat={remat},offload=activations" if offloads else f"remat={remat}")
        return remat, offloads
    return remat, False


def _read_custom(settings: Settings) -> tuple[str, bool]:
    """We keep an output whole or not at all, and offload all that is kept or nothing. Other tensors are named."""
    kept, places = [], {_INPUT: settings.text(_INPUT, "device")}
    for output, (dense, routed) in TENSORS.items():
        found = _saved(settings, *dense, *routed, _FUSED.get(output, ""))
        if _FUSED.get(output) in found or any(part and found.keys() >= set(part) for part in (dense, routed)):
            kept.append(output)
            places |= found
        else:
            for tensor in found:
                settings.name(tensor)
    for tensor in _saved(settings, *_OTHER_TENSORS):
        settings.name(tensor)
    offloads = 2 * list(places.values()).count("offload") >= len(places)
    usual = "offload" if offloads else "device"
    for tensor in (tensor for tensor, place in places.items() if place != usual):
        settings.name(tensor, f"{tensor}={usual}")
    return "+".join(kept) or "full", offloads


def _saved(settings: Settings, *tensors: str) -> dict[str, str]:
    return {tensor: place for tensor in tensors if (place := settings.text(tensor, "remat")) != "remat"}


JOB_VALUES = {"optimizer": tuple(OPTIMIZERS)}
SPLASH_BLOCK = 128  # tokens of which the TPU attention kernel takes multiples
LANES, USUAL_TILE = 128, 1024  # of a TPU's vector, and of the experts' matmuls in base.yml
DROPLESS_MODELS = ("gpt-oss", "llama4")
MUON_MODELS = ("llama2", "llama3", "deepseek", "kimi", "qwen3-", "gpt-oss", "gemma3")
VALUES = {"schedule": ("gpipe",), "sp": (True,), "offload": USUAL_OFFLOADS, "order": (AXES,)}
OFFERED = {
    # With none, its scan also saves what autodiff makes of the norms and gates, which costs more than it spares.
    "remat": ("qkv+attn+out+up+down", "qkv+attn+out", "attn+out", "attn", "full"),
    "zero": (0, 3),  # under 1 it still holds all the weights, and under 2 it sums the gradients at every tick
    "cp_kind": ("all_gather", "ring", "all_to_all"),
}


def piped_layers(model: Model) -> int:
    """Returns the layers that go into a pipeline. A mixture's leading dense layers stay outside it."""
    return model.layers - model.order.leading_layers


def job_problem(job: Job, cluster: Cluster) -> str:
    """Says what MaxText lacks for a job, if anything."""
    if job.fused_loss is False or job.ep_kernel == "deepep":
        return "has neither --fused_loss=false nor --ep_kernel=deepep. Leave those out."
    if job.state_dtype != job.master_dtype and not job.lora:
        return "keeps the optimizer's state in the weights' dtype. Make --state_dtype and --master_dtype agree."
    model_name = write_model(job.model)[0]["model_name"]
    if job.dispatch == "einsum" and model_name.startswith(DROPLESS_MODELS):
        return f"drops no tokens in a model like {job.model.name}. Leave --dispatch and --capacity_factor out."
    if job.optimizer == "muon" and not model_name.startswith(MUON_MODELS):
        return f"has no Muon for a model like {job.model.name}. Use --optimizer=adamw."
    if job.capacity_factor != 1 and job.dispatch != "einsum" and not runs_every_expert(job):
        return "has a capacity only with its dense dispatch. Add --dispatch=einsum, or leave --capacity_factor out."
    return ""


def unwritable(job: Job, cluster: Cluster) -> tuple[str, ...]:
    """Returns what no arguments give of a job."""
    architecture, on_tpus = cluster.gpu.architecture, cluster.topology.kind == "torus"
    dropless = job.model.experts and job.dispatch == "gather" and not runs_every_expert(job)
    lacks = {
        "sparse attention that skips keys": job.model.index_heads,
        "block-scaled matmuls on other chips than Blackwell": job.operands.block and architecture != "blackwell",
        "block-scaled experts": job.operands.block and job.model.experts,
        "quantized experts on GPUs, but for --dispatch=einsum": dropless and job.quantized and not on_tpus,
        f"quantized experts on TPUs whose widths {LANES} does not divide": _tiles_exactly(job, cluster)
        and math.gcd(job.model.d_model, job.model.d_ff_expert) % LANES,
        "adapters on experts": job.lora and job.model.experts and {"gate", "up", "down"} & set(job.lora_targets),
        "adapters on this kind of attention": job.lora
        and (job.model.latent or job.model.linear_heads or job.model.positions),
        "fused attention in fp32 on GPUs": job.precision == "fp32" and job.attention == "flash" and not on_tpus,
    }
    return (*write_model(job.model)[1], *(part for part, lacking in lacks.items() if lacking))


def _tiles_exactly(job: Job, cluster: Cluster) -> bool:
    """Whether Megablox's tiles must divide the experts' dimensions, as they must once those are quantized."""
    grouped = job.model.experts and job.dispatch == "gather" and not runs_every_expert(job)
    return bool(grouped and job.quantized and cluster.topology.kind == "torus")


def write_tiles(run: Run) -> dict[str, object]:
    """Returns the tiles of the experts' matmuls, where base.yml's do not serve."""
    model = run.job.model
    if not _tiles_exactly(run.job, run.cluster):
        return {}
    keys: dict[str, object] = {}
    for name, size in (("embed", model.d_model), ("mlp", model.d_ff_expert // int(_tp_devices(run)))):
        tile = next((tile for tile in range(USUAL_TILE, 0, -LANES) if size % tile == 0), size)
        if tile != USUAL_TILE:
            keys |= {f"{w}_tile_{use}_{name}_dim": tile for w in ("wi", "wo") for use in ("fwd", "dlhs", "drhs")}
    return keys


def limits(run: Run) -> Iterator[Rule]:
    """Yields the rules without which MaxText refuses to start."""
    job, _, layout = run
    model, pp, tp = job.model, layout.pp, layout.tp
    yield Rule(
        model.kv_heads % _tp_devices(run) == 0, "tp", lambda: f"it must divide the model's {model.kv_heads} KV heads"
    )
    if model.experts:
        yield Rule(
            layout.fsdp % layout.ep == 0, "ep", lambda: "it must divide fsdp, since that axis shards all weights"
        )
        devices = np.where(layout.ep > 1, layout.ep * sharing_devices(run), 1)
        yield Rule(model.experts % devices == 0, "ep", lambda: f"its devices must divide the {model.experts} experts")
        yield Rule((layout.ep > 1) | (job.ep_kernel != "all_gather"), "ep", lambda: "its ring of experts needs several")
        yield Rule(layout.etp == tp, "etp", lambda: "the tp GPUs always split each expert, so etp is tp")
    yield Rule((layout.zero != 1) | (layout.fsdp == 1), "zero", lambda: "it does not go with fsdp")
    yield Rule((layout.zero != 2) | (pp > 1), "zero", lambda: "only a pipeline keeps its weights gathered")
    yield Rule(np.not_equal(layout.remat, "selective"), "remat", lambda: "a policy keeps only named outputs")
    unwrapped = np.equal(layout.remat, "none")
    yield Rule(~unwrapped | (pp == 1), "remat", lambda: "a pipeline's iterations are always checkpointed")
    yield Rule(~(unwrapped & layout.offloads("activations")), "offload", lambda: "only a remat policy can offload")
    on_amd = run.cluster.gpu.architecture == "cdna"
    delayed_scaling = job.precision == "fp8" and not run.on_tpus and (on_amd or model.experts)
    overlaps = not (run.on_tpus or on_amd or job.precision == "int8" or model.experts)
    yield Rule(
        (tp == 1) | (overlaps or not layout.tp_overlap), "tp_overlap", lambda: "it needs Transformer Engine's matmuls"
    )
    yield Rule(
        (layout.microbatches(job.batch) == 1) | (pp > 1) | (not delayed_scaling),
        "microbatch",
        lambda: "its fp8 for MoE or AMD's GPUs does not go with gradient accumulation",
    )
    yield Rule(~layout.offloads("optimizer") | (not job.lora), "offload", lambda: "its fine-tuning has none")
    yield Rule((layout.zero != 1) | (not job.lora), "zero", lambda: "its adapters are whole on every device")
    yield from _weight_limits(run)
    yield from _batch_limits(run)
    yield from _context_limits(run)


def _weight_limits(run: Run) -> Iterator[Rule]:
    """JAX pads no argument, so each axis must divide the dimensions that base.yml's `logical_axis_rules` give it."""
    job, cluster, layout = run
    model = job.model
    shards = layout.fsdp * layout.cp * np.where(layout.fsdp > 1, sharing_devices(run), 1)
    width = math.gcd(model.d_model, model.q_lora_rank, model.kv_lora_rank)
    yield Rule(width % shards == 0, "fsdp", lambda: f"with cp, its devices must divide the weights' width of {width}")
    split = math.gcd(
        model.vocab, model.d_ff, model.d_ff_expert, model.d_ff_shared, model.full_kv_heads, model.linear_key_heads
    )
    if _tiles_exactly(job, cluster):
        whole_lanes = model.d_ff_expert % (LANES * _tp_devices(run)) == 0
        yield Rule(whole_lanes, "tp", lambda: f"quantized experts need a multiple of {LANES} columns on each device")
    yield Rule(
        split % _tp_devices(run) == 0, "tp", lambda: "it must divide the vocabulary, the MLPs' widths and the heads"
    )


def _batch_limits(run: Run) -> Iterator[Rule]:
    job, cluster, layout = run
    layers, pp, devices = piped_layers(job.model), layout.pp, cluster.gpu.devices
    alike = len(set(job.model.layer_kinds[job.model.order.leading_layers :])) == 1
    yield Rule((pp == 1) | (alike and not job.lora), "pp", lambda: "it needs layers of one kind, and no adapters")
    yield Rule(layers % pp == 0, "pp", lambda: f"it must divide the {layers} layers of the pipeline")
    yield Rule(layers % (pp * layout.virtual) == 0, "virtual", lambda: f"pp × virtual must divide the {layers} layers")
    yield Rule(
        layout.microbatches(job.batch) % pp == 0,
        "microbatch",
        lambda: f"the microbatches of a step must be a multiple of pp={pp}",
    )
    yield Rule(
        layout.microbatch % sharing_devices(run) == 0, "microbatch", lambda: f"a chip's {devices} devices must share it"
    )
    yield Rule(
        layout.microbatch * job.seq_len % (layout.tp * layout.cp * devices * layout.loss_chunks) == 0,
        "microbatch",
        lambda: "its tokens must divide among the devices and the loss's chunks",
    )


def _context_limits(run: Run) -> Iterator[Rule]:
    job, _, layout = run
    cp, on_tpus = layout.cp, run.on_tpus
    pieces = np.where(cp > 1, 2 * cp, 1) * (SPLASH_BLOCK if on_tpus and job.attention == "flash" else 1)
    yield Rule(
        job.seq_len % np.lcm(pieces, cp * _tp_devices(run)) == 0, "cp", lambda: "its pieces must divide the sequence"
    )
    yield Rule((cp == 1) | (not job.lora), "cp", lambda: "it places adapters by tracing too few tokens to split")
    splash = job.attention == "flash" and set(job.model.attention_kinds) == {"full"} and not job.model.latent
    by_heads = (job.model.kv_heads % (cp * _tp_devices(run)) == 0) & (on_tpus and splash)
    yield Rule(
        (cp == 1) | np.not_equal(layout.cp_kind, "all_to_all") | by_heads,
        "cp_kind",
        lambda: "it needs TPUs, fused full attention, and cp × tp to divide the KV heads",
    )
    fused_on_gpus = job.attention == "flash" and not on_tpus
    yield Rule(
        (cp == 1) | np.equal(layout.cp_kind, "ring") | (not fused_on_gpus),
        "cp_kind",
        lambda: "with packed sequences, Transformer Engine has only ring",
    )
    plain = not (job.model.sinks or job.model.chunk or job.model.linear_heads)
    yield Rule((cp == 1) | plain | (not fused_on_gpus), "cp", lambda: "on GPUs it has none for this kind of attention")
    rings = (cp % 2 == 0) & (job.seq_len % cp**2 == 0) & splash if on_tpus else job.attention == "flash"
    yield Rule(
        (cp == 1) | np.not_equal(layout.cp_kind, "ring") | rings,
        "cp_kind",
        lambda: "it needs fused attention, and on TPUs a plain kind, and an even cp whose square divides the length",
    )


def caveats(run: Run) -> Iterator[Rule]:
    """Yields the rules without which MaxText runs, but not as priced."""
    layout = run.layout
    yield Rule(
        (layout.ep == 1) | (run.job.dispatch != "einsum"),
        "ep",
        lambda: "its dense dispatch has XLA gather all the experts on each device, so it is slower than shown",
    )
    yield Rule(
        (layout.pp == 1) | (layout.ep == 1),
        "pp",
        lambda: "with ep, its experts multiply their whole worst-case buffers, so it is slower than shown",
    )
    yield Rule(
        layout.zero != 2,
        "zero",
        lambda: "it gathers the weights in fp32 and sums their gradients at every tick, so it is slower than shown",
    )
