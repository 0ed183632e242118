"""What a sweep says, held to the figures beside it, on random jobs."""

import random
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import meshlens as library
from meshlens.render.results import view_of
from meshlens.render.words import whole_percents
from meshlens.roofline.pricing.confidence import TOO_CLOSE
from meshlens.roofline.units import show_seconds


def random_job(seed):
    draw = random.Random(seed).choice
    model, counts = draw([("llama3-8b", [8, 16, 64]), ("llama3-70b", [64, 128]), ("mixtral-8x7b", [32, 64])])
    trainer = draw([None, None, "maxtext", "megatron"])
    return {
        "model": model,
        "gpus": draw(counts),
        "seq_len": draw([2048, 4096, 16384]),
        "batch": draw([64, 128, 512]),
        "cluster": draw(["h100", "b200", "a100-80"]),
        "trainer": trainer,
        "only": draw([None, None, "tp<=2", "offload=none"]),
    }


@pytest.fixture(
    scope="module", params=[*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 40))]
)
def swept(request):
    job = random_job(request.param)
    sweep = library.sweep(**job, compile=0)
    return job, sweep, sweep.to_dict()


def simplicity(layout):
    """The manual's order: offloading, then kinds of model parallelism, then axes, then ZeRO-2."""
    axes = [axis for axis in ("dp", "fsdp", "tp", "pp", "cp") if getattr(layout, axis) > 1]
    model_parallel = len({"tp", "pp", "cp"} & set(axes)) + (layout.ep > 1)
    return layout.offload != "none", model_parallel, len(axes), layout.zero == 2


def test_the_stated_reason_is_the_rule_that_chose(swept):
    _, sweep, document = swept
    said, best = " ".join(document["recommendation"]), sweep.recommended
    fitting = [row for row in sweep.every_row if row.figures.fits]
    if not best:
        assert not fitting and said.startswith("Nothing fits")
        return
    fastest_s = min(row.figures.step_time_s for row in fitting)
    tied = [row for row in fitting if row.figures.step_time_s <= fastest_s * (1 + TOO_CLOSE)]
    if len(tied) == 1:
        assert "It is the fastest layout that fits." in said and best.figures.step_time_s == fastest_s
        return
    count, rule, roomy = re.search(r"Of (\d+) layouts within .*?, it is (.*?)( with room in memory)?\.", said).groups()
    eligible = [row for row in tied if row.report.fit == "yes"] if roomy else tied
    simplest = [row for row in eligible if simplicity(row.layout) == min(simplicity(row.layout) for row in eligible)]
    meant = {"the only one": eligible, "the simplest": simplest, "the fastest": eligible[:1]}.get(rule, simplest[:1])
    assert int(count) == len(tied) and [row.layout for row in meant] == [best.layout]
    fastest_other = next(row for row in tied if row.layout != best.layout)
    assert re.search(
        rf"Too close to call: {fastest_other.label}\S* \({show_seconds(fastest_other.figures.step_time_s)}\)", said
    )


def test_shares_add_up_to_the_step(swept):
    _, sweep, document = swept
    for sentence in document["recommendation"]:
        if "in useful kernels" in sentence:
            assert sum(map(int, re.findall(r"(\d+)%", sentence))) == 100
    for table in view_of(sweep).blocks:
        for row in table.rows if table.title.startswith("Regimes") else ():
            shares = [int(cell.text[:-1]) for cell in row if getattr(cell, "text", "").endswith("%")]
            assert sum(shares) == (0 if "does not fit" in row else 100)


def test_a_regime_turns_where_it_is_said_to_and_stops_for_the_stated_cause(swept):
    job, sweep, document = swept
    said = " ".join(repr(sweep).split())
    for axis, curve in document["regimes"]["axes"].items():
        fitting = [point for point in curve["points"] if point["fits"]]
        bubble = [
            point["time_s"]["bubble"] > point["time_s"]["compute"] + point["time_s"]["memory"] for point in fitting
        ]
        held = [
            point["size"]
            for point, idle in zip(fitting, bubble, strict=True)
            if point["bound"] == "communication" or point["waits_on"] or idle
        ]
        sizes = [point["size"] for point in fitting]
        if turn := curve["turns_at"]:
            assert {size for size in sizes if size >= turn} <= set(held)
            assert turn == sizes[0] or sizes[sizes.index(turn) - 1] not in held
        elif axis != "dp":
            assert sizes[-1] not in held and f"Up to {axis}={sizes[-1]}, " in said
        if curve["limit"] in ("job", "gpus", "trainer") and not turn:
            layout = sweep.recommended.layout
            others = [
                f"{key}{sign}{getattr(layout, key)}" for key in {"tp", "pp", "cp"} - {axis} for sign in ("<=", ">=")
            ]
            larger = job | {"only": ",".join([f"{axis}>{sizes[-1]}", *others]), "compile": 0}
            with pytest.raises(library.InputError, match="No layout"):
                library.sweep(**larger)
            if curve["limit"] == "trainer":
                assert library.sweep(**larger | {"trainer": None, "stack": "generic"}).rows


def test_plan_takes_the_layout_that_sweep_recommends(swept):
    job, sweep, _ = swept
    assert library.plan(**job, tokens=1e12).layout == sweep.leader.layout


@given(st.lists(st.floats(0, 1), min_size=1, max_size=8).filter(lambda parts: sum(parts) > 0.01))
def test_whole_percents_add_up_and_stay_within_one(parts):
    shares = [part / sum(parts) for part in parts]
    percents = whole_percents(shares)
    assert sum(percents) == 100
    assert all(abs(percent - 100 * share) < 1 + 1e-9 for percent, share in zip(percents, shares, strict=True))
