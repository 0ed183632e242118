"""The whole step of a script: its programs, its time and its memory, against counts by hand."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import meshlens
from meshlens import cli
from meshlens.commands.run.step import on_its_devices
from meshlens.roofline.ledger import Collective, Ledger, Listed, Strided
from meshlens.sharding.capture.holdings import Holdings, bytes_at

LOOPS = Path(__file__).parent / "scripts" / "loops.py"
MATMUL, WEIGHTS, BATCH = 2 * 1024 * 4096**2, 4 * 4096**2, 4 * 1024 * 4096  # FLOPs and bytes a device
# The calls in one step of each form of loop, and its matmuls.
FORMS = {
    "plain": ({"step": 1}, 2),
    "accumulate": ({"loss": 4, "update": 1, "eager operations": 1}, 8),
    "eager": ({"loss": 1, "eager operations": 1}, 2),
    "by layer": ({"label": 2, "backward": 2, "update": 2}, 6),
    "one step": ({"loss": 2, "update": 1, "eager operations": 1}, 4),
    "teacher": ({"step": 1, "label": 1}, 3),
    "average": ({"step": 1, "update": 1}, 2),
    "gan": ({"critic_step": 3, "label": 1, "step": 1}, 12),
    "offload": ({"step": 1, "eager operations": 1}, 2),
    "warm-up": ({"step": 1}, 2),
    "buckets": ({"step": 1}, 2),
    "evaluate first": ({"step": 1}, 2),
    "evaluate often": ({"step": 1}, 2),
    "garbage": ({"step": 1}, 2),
    "loader": ({"step": 1}, 2),
    "prefetch": ({"step": 1}, 2),
    "set up whole": ({"step": 1}, 2),
    "fails later": ({"step": 1}, 2),
}


@pytest.fixture(scope="module")
def variants():
    result = meshlens.run(LOOPS, "{form}", vary={"form": list(FORMS)}, compiler="host")
    assert not result.failures
    return {variant.values["form"]: variant for variant in result.variants}


@pytest.mark.compiler
@pytest.mark.slow
class TestForms:
    def test_a_step_is_all_that_runs_between_two_updates(self, variants):
        for form, (calls, matmuls) in FORMS.items():
            programs, report = variants[form].step_programs, variants[form].report
            assert {program.function: program.calls_per_step for program in programs} == calls, form
            assert report.flops["matmul"] == matmuls * MATMUL, form
            total_s = sum(program.calls_per_step * program.step_time_s for program in programs)
            assert report.step_time_s == pytest.approx(total_s) == sum(report.time_s.values()), form
        assert variants["gan"].programs[0].function == "critic_step"
        assert variants["fails later"].ending.kind == "repeated"

    def test_what_the_script_holds_counts_under_its_own_name(self, variants):
        plain = variants["plain"].report.memory_bytes
        assert variants["garbage"].report.memory_bytes == plain
        assert variants["average"].report.memory_bytes == plain + WEIGHTS
        assert variants["teacher"].report.memory_bytes == plain + WEIGHTS + BATCH
        held = {(held.name, held.bytes, Path(held.where).name.partition(":")[0]) for held in variants["teacher"].peak}
        assert {("other", WEIGHTS, "loops.py"), ("x", BATCH, "loops.py")} <= held
        for variant in variants.values():
            assert sum(held.bytes for held in variant.peak) == variant.report.memory_bytes

    def test_eager_work_is_priced(self, variants):
        difference = variants["eager"].report.ledger.kernels[-1]
        assert difference.bytes == 3 * WEIGHTS  # it reads two arrays and writes one
        assert sum(copy.bytes * copy.count for copy in variants["offload"].report.ledger.transfers) == 2 * WEIGHTS
        assert variants["offload"].report.time_s["offload"] > 2 * WEIGHTS / 63e9  # PCIe's peak

    def test_changing_shapes_are_followed(self, variants):
        warm_up, buckets = variants["warm-up"].step, variants["buckets"].step
        assert warm_up.shapes == ((1, "1024×4096"), (13, "8192×4096")) and warm_up.settled
        assert (buckets.priced_shape, buckets.settled, len(buckets.shapes)) == ("8192×4096", False, 3)
        assert not variants["plain"].step.shapes and not variants["one step"].step.whole

    def test_the_peak_before_the_step_is_kept(self, variants):
        assert variants["set up whole"].ending.setup_peak[0].bytes == 4 * 2**35


@pytest.mark.compiler
def test_a_teacher_is_part_of_the_step_and_of_its_memory(tmp_path):
    result = meshlens.run(LOOPS, "teacher", compiler="host", trace=tmp_path / "trace.json", html=tmp_path / "page.html")
    step, label = result.to_dict()["reports"][:2]
    assert result.report.to_dict().items() <= step.items() and "held by the script" in repr(result.report)
    assert "Programs in a step" in (tmp_path / "page.html").read_text() and (tmp_path / "trace.json").stat().st_size
    assert [(row["function"], row["calls_per_step"]) for row in step["programs"]] == [("step", 1), ("label", 1)]
    assert step["step_time_s"] == pytest.approx(step["programs"][0]["step_time_s"] + label["step_time_s"])
    assert step["memory"]["held by the script"] == WEIGHTS + BATCH and step["flops"]["matmul"] == 3 * MATMUL


@pytest.mark.slow
def test_strict_fails_a_step_that_does_not_fit(tmp_path, capsys):
    (small := tmp_path / "small.toml").write_text('base = "h100"\n[gpu]\nmemory_gb = 1.7')
    assert cli.run(["run", f"--cluster={small}", "--strict", str(LOOPS), "teacher"]) == 1
    text = " ".join(capsys.readouterr().out.split())
    assert "does not fit" in text and "The step is step and label" in text and "Held at the peak" in text
    assert cli.run(["run", "--strict", str(LOOPS), "set up whole"]) == 0
    assert "Before its step the script holds 155 GB" in " ".join(capsys.readouterr().out.split())


@pytest.mark.slow
def test_a_script_that_picks_its_batch_by_memory_analysis(tmp_path, capsys):
    (script := tmp_path / "train.py").write_text(
        """
import jax, jax.numpy as jnp
step = jax.jit(lambda w, x: w - jax.grad(lambda w: jnp.tanh(x @ w).sum())(w), donate_argnums=0)
w = jnp.ones((8192, 8192))
for rows in (2**21, 2**19):
    compiled = step.lower(w, jax.ShapeDtypeStruct((rows, 8192), jnp.float32)).compile()
    memory = compiled.memory_analysis()
    if memory.temp_size_in_bytes + memory.argument_size_in_bytes < jax.devices()[0].memory_stats()["bytes_limit"]:
        break
print(rows, memory.argument_size_in_bytes, memory.alias_size_in_bytes, compiled.cost_analysis()["flops"])
print(len(compiled.runtime_executable().hlo_modules()))
x = jnp.ones((rows, 8192))
while True:
    w = compiled(w, x)
"""
    )
    assert meshlens.run(script, gpus=1, compiler="host").report.fits
    rows, arguments, aliased, flops, modules = map(float, capsys.readouterr().err.split()[-5:])
    assert (rows, arguments, aliased, modules) == (2**19, 4 * 8192 * (8192 + 2**19), 4 * 8192**2, 1)
    assert flops == pytest.approx(2 * 2 * 2**19 * 8192**2, rel=0.01)


@pytest.mark.slow
def test_an_endless_evaluation_is_not_taken_for_the_step(tmp_path):
    (script := tmp_path / "train.py").write_text(
        "import jax\ndef score(w): return (w @ w).sum()\nw, score = jax.numpy.ones((512, 512)), jax.jit(score)\n"
        "while True: score(w)"
    )
    with pytest.raises(meshlens.InputError, match="never trained, as in an evaluation"):
        meshlens.run(script, gpus=1)


@given(st.lists(st.tuples(st.integers(1, 99), st.integers(0, 5)), max_size=20))
def test_the_bytes_held_are_those_of_the_arrays_not_yet_freed(changes):
    holdings, live, ticks, expected = Holdings(), [], [], []
    for size, freed in changes:
        live.append(holdings.allocate(size, frozenset({0}), "", ("", 0)))
        del live[freed : freed + 1]
        ticks.append(next(holdings.clock))
        expected.append(sum(allocation.lifetime.bytes for allocation in live))
    assert bytes_at(holdings.during(0, -1, next(holdings.clock)), ticks) == expected


@given(st.permutations(range(12)))
def test_a_collective_joins_the_devices_that_the_mesh_lists(order):
    along_rows = Collective(name="", bytes=1, kind="all-reduce", groups=Strided(((3, 4),)))
    ledger = Ledger(source="host", mesh={"rows": 3, "columns": 4}, collectives=(along_rows,))
    groups = on_its_devices(ledger, tuple(order), switched=True)[0].collectives[0].groups
    listed = Listed(tuple(map(tuple, np.reshape(order, (3, 4)).T.tolist())))
    assert [groups.blocks(size) for size in (3, 4, 12)] == [listed.blocks(size) for size in (3, 4, 12)]
