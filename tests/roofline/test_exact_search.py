"""The search against brute force, which spells out every layout of a space and prices it."""

import itertools
from unittest import mock

import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from meshlens.roofline.formulas.step import grid_ledger
from meshlens.roofline.hardware.cluster import PRESETS, load_cluster
from meshlens.roofline.hardware.stack import STACKS, load_stack
from meshlens.roofline.pricing.confidence import TOO_CLOSE
from meshlens.roofline.pricing.step import Price
from meshlens.roofline.search import Space, branches, search
from meshlens.roofline.search import branches as blocks
from meshlens.roofline.search import exact as answers
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import AXES, CHOICES, Layout
from meshlens.roofline.workload.models import load_model
from meshlens.roofline.workload.rules import divisors, valid

MODELS = [
    *("llama3-8b,layers=10", "llama3-70b,layers=7", "gpt3-175b,layers=6", "gemma3-27b,layers=12"),
    *("mixtral-8x7b,layers=6", "deepseek-v3,layers=9", "qwen3-next-80b-a3b,layers=8", "llama4-maverick,layers=4"),
]
KINDS_OF_JOB = [
    *({}, {"precision": "fp8"}, {"attention": "naive"}, {"optimizer": "muon"}),
    *({"optimizer": "adafactor", "master_dtype": "bf16"}, {"lora": 16, "frozen_dtype": "nf4"}),
]
REMATS = ["none", "selective", "qkv", "qkv+attn+out+up", "attn+out", "out+down", "full"]
OPEN = ("remat", "offload", "loss_chunks")
NO_FIT = 1e9
EXAMPLES = 25  # each takes a third of a second, which is also why a failure is not shrunk


def some_of(values, most):
    return st.lists(st.sampled_from(values), min_size=1, max_size=most, unique=True).map(tuple)


@st.composite
def problems(draw):
    gpus, model = draw(st.sampled_from([4, 8, 12, 16])), load_model(draw(st.sampled_from(MODELS)))
    job = Job(model, gpus * draw(st.sampled_from([1, 4, 6])), 4096, **draw(st.sampled_from(KINDS_OF_JOB)))
    cluster = load_cluster(draw(st.sampled_from(PRESETS)))
    assume(cluster.topology.offers(gpus) and (cluster.gpu.fp8_flops or job.precision != "fp8"))
    pins = {
        "microbatch": (1, 2, 4),
        "virtual": (1, 2, 3, 4),
        "zero": (0, 1, 2, 3),
        "ep": (1, 4),
        "etp": (1, 2),
        "sp": (draw(st.booleans()),),
        "tp_overlap": (draw(st.booleans()),),
        "schedule": draw(some_of(CHOICES["schedule"], 2)),
        "cp_kind": draw(some_of(CHOICES["cp_kind"], 2)),
        "remat": draw(some_of(REMATS, 4)),
        "offload": draw(some_of(CHOICES["offload"], 3)),
        "loss_chunks": draw(some_of([1, 8], 2)),
    }
    pricing = {"stack": draw(st.sampled_from(sorted(STACKS))), "ideal": draw(st.sampled_from([False, False, True]))}
    return job, cluster, gpus, pins, pricing | {"memory_margin": draw(st.sampled_from([0, 0.5, 0.8]))}


def brute_force(job, cluster, gpus, pins, *, stack, ideal, memory_margin):
    """Returns every valid layout as columns, with its score and its memory. One that does not fit scores by memory."""
    rows = []
    for mesh in itertools.product(divisors(gpus), repeat=len(AXES)):
        axes = dict(zip(AXES, mesh, strict=True))
        if np.prod(mesh) == gpus and axes["cp"] <= 2 and cluster.topology.suits(axes):
            varied = {key: pins[key] for key in ("microbatch", "virtual", "zero", "ep", "etp", "sp")}
            varied["schedule"] = pins["schedule"][: None if axes["pp"] > 1 else 1]
            varied["cp_kind"] = pins["cp_kind"][: None if axes["cp"] > 1 else 1]
            rows += [(*mesh, *each) for each in itertools.product(*varied.values())]
    columns = {key: np.array(column) for key, column in zip((*AXES, *varied), zip(*rows, strict=True), strict=True)}
    kept = valid(job, Layout(**columns))
    columns = {key: column[kept] for key, column in columns.items()}
    assume(kept.any())
    opened = {key: np.array(pins[key]).reshape(-1, *[1] * (len(OPEN) - at)) for at, key in enumerate(OPEN)}
    layouts = Layout(**columns, **opened, tp_overlap=pins["tp_overlap"][0])
    price = Price(grid_ledger(job, layouts, load_stack(stack)), cluster, load_stack(stack), ideal)
    fits = price.memory_bytes <= price.capacity_bytes - memory_margin * cluster.gpu.memory_bytes
    scores = np.where(fits, price.step_time_s, NO_FIT + price.memory_bytes)
    shape = (*(len(pins[key]) for key in OPEN), kept.sum())
    return columns, *(np.broadcast_to(each, shape).reshape(-1, kept.sum()) for each in (scores, price.memory_bytes))


def score(choice):
    return choice.step_time_s if choice.fits else NO_FIT + choice.memory_bytes


def best_by(keys, scores):
    best = {}
    for key, each in zip(keys, scores.min(axis=0).tolist(), strict=True):
        best[key] = min(each, best.get(key, each))
    return best


@settings(max_examples=EXAMPLES, phases=[Phase.generate])
@given(problems())
def test_every_answer_is_that_of_brute_force(problem):
    job, cluster, gpus, pins, pricing = problem
    columns, scores, memory = brute_force(job, cluster, gpus, pins, **pricing)
    meshes = list(zip(*(columns[axis].tolist() for axis in AXES), strict=True))
    by_mesh = best_by(meshes, scores)
    # Even this small a space is bounded, and few branches are priced at a time, so that the bounds decide.
    with (
        mock.patch.object(blocks, "FEW_BRANCHES", 0),
        mock.patch.object(answers, "FIRST_BATCH", 8),
        mock.patch.object(branches, "WORTH_A_CLOSER_BOUND", 30),
    ):
        found = search(job, cluster, gpus, space=Space(pins), **pricing)
        assert (found.searched, found.meshes) == (scores.size, len(by_mesh))
        assert found.fits == (scores.min() < NO_FIT)
        assert [score(each) for each in found.leaders(3)] == pytest.approx(sorted(by_mesh.values())[:3], rel=1e-7)
        most_bytes = 0.95 * found.winner.memory_bytes
        tying = (scores <= min(scores.min() * (1 + TOO_CLOSE), NO_FIT)) & (memory <= most_bytes)
        smaller = best_by(meshes, np.where(tying, scores, np.inf))
        ties = {tuple(each.layout.mesh.values()): each.step_time_s for each in found.ties(TOO_CLOSE, most_bytes)}
        assert ties == pytest.approx({mesh: each for mesh, each in smaller.items() if each < NO_FIT}, rel=1e-7)
        along = {size: score(each) for size, each in found.along("ep").items()}
        assert along == pytest.approx(best_by(columns["ep"].tolist(), scores), rel=1e-7)
        assert {tuple(each.layout.mesh.values()): score(each) for each in found.best} == pytest.approx(
            by_mesh, rel=1e-7
        )


@settings(max_examples=EXAMPLES, phases=[Phase.generate])
@given(problems())
def test_no_layout_beats_the_bound_of_its_branch(problem):
    job, cluster, gpus, pins, pricing = problem
    columns, scores, _ = brute_force(job, cluster, gpus, pins, **pricing)
    keys = (*AXES, "etp", *blocks.BRANCH_KEYS)
    best = best_by(zip(*(columns[key].tolist() for key in keys), strict=True), scores)
    with mock.patch.object(blocks, "FEW_BRANCHES", 0):
        bounded = search(job, cluster, gpus, space=Space(pins), **pricing)._branches
    rows = bounded.rows(np.arange(bounded.bound.size))
    least = np.array([best[key] for key in zip(*(rows[key].tolist() for key in keys), strict=True)])
    assert np.all(bounded.bound <= least * (1 + 1e-7))
    with mock.patch.object(branches, "WORTH_A_CLOSER_BOUND", 0):
        bounded.advance(np.arange(bounded.bound.size))
    assert np.all(bounded.bound <= least * (1 + 1e-7))


def test_the_bounds_rule_out_most_of_a_large_space():
    found = search(
        Job(load_model("llama3-70b"), 1024, 4096), load_cluster("h100"), 1024, space=Space().runnable_on("jax")
    )
    leaders = found.leaders(10, within=0.1)
    assert len(leaders) > 10
    assert leaders[-1].step_time_s <= 1.1 * leaders[0].step_time_s
    assert np.isfinite(found._branches.bound).mean() > 0.8  # never priced
    assert found.best[: len(leaders)] == leaders
    assert found.best[len(leaders)].step_time_s > 1.1 * leaders[0].step_time_s


def test_the_trade_off_does_not_depend_on_what_was_asked_before():
    job = Job(load_model("llama3-70b"), 256, 4096)
    first, later = (search(job, load_cluster("h100"), 128, space=Space().runnable_on("jax")) for _ in range(2))
    assert later.best
    assert [each.layout for each in first.frontier] == [each.layout for each in later.frontier]
