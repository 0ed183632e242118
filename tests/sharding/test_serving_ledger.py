"""The compiled serving steps of real models, against the formulas and the scaling book."""

import pytest

import meshlens
from meshlens.roofline.serving.engine import Platform
from meshlens.roofline.serving.formulas import formula_ledger
from meshlens.roofline.serving.passes import Pass
from meshlens.roofline.serving.service import Service
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import load_model
from meshlens.sharding.serve.ledger import compile_passes

pytestmark = pytest.mark.compiler


@pytest.mark.parametrize(
    ("model", "layout", "sequences", "formats", "decode"),
    [
        ("deepseek-v3.2", Layout(dp=18, tp=4, ep=72), 6, ("fp8", "fp8"), True),
        ("qwen3-next-80b-a3b", Layout(tp=4, ep=4), 64, ("int8", "bf16"), True),
        ("gpt-oss-120b", Layout(pp=2, tp=4, etp=4), 1, ("fp4", "int4"), False),
        ("gpt-oss-20b", Layout(dp=8, ep=8), 1, ("fp8", "fp8"), False),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_formulas_and_the_compiler_count_the_same(model, layout, sequences, formats, decode):
    step = Pass(Service(load_model(model), 4096, 128, *formats), layout, sequences, decode)
    ((_, compiled),) = compile_passes([step])
    formulas = formula_ledger(step)
    assert (compiled.source, compiled.unknown) == ("host", ())
    for kind in ("matmul", "attention"):
        assert compiled.flops(kind) == pytest.approx(formulas.flops(kind), rel=0.005)
    assert compiled.hbm_bytes == pytest.approx(formulas.hbm_bytes, rel=0.05)
    assert compiled.sent_bytes() == pytest.approx({axes: sent for axes, sent in formulas.sent_bytes().items() if sent})
    h100 = Platform(meshlens.load_cluster("h100"))
    assert h100.time(step, compiled).seconds == pytest.approx(h100.time(step, formulas).seconds, rel=0.05)


def test_a_compiled_point_gives_the_books_answer():
    point = {"layout": "tp=1", "batch": 32, "prompt_len": 8192, "output_len": 2, "ideal": True}
    compiled, formulas = (meshlens.serve(**point, compile=count).report for count in (1, 0))
    assert (compiled.source, compiled.bound) == ("host", "kv_cache")
    assert compiled.tpot_s == pytest.approx(14.7e-3, rel=0.015)
    assert compiled.ttft_s == pytest.approx(formulas.ttft_s, rel=0.005)
    assert compiled.ledgers["decode"].memory["arguments"] == pytest.approx(16.06e9 + 34.36e9, rel=0.001)


def test_a_step_that_cannot_be_compiled_keeps_its_formulas_and_says_why():
    result = meshlens.serve(model="deepseek-v3,layers=4,qk_norm=head", layout="tp=8", batch=1, compile=1)
    assert result.report.source == "formula"
    assert any("Set qk_norm=none" in note for note in result.to_dict()["notes"])
