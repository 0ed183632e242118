"""The compiled route against steps that were timed on real GPUs."""

import pytest

from meshlens import analyze_file
from meshlens.commands.validate.runs import read_runs
from meshlens.roofline.report import build_report
from meshlens.sharding.compiler.batch import compile_layouts


@pytest.mark.compiler
def test_our_compiled_step_predicts_maxtext_on_64_gpus():
    run = next(run for run in read_runs()[0] if run.id == "dgxc-maxtext-llama2-001")
    setup = run.setup
    layout = setup.layout
    (compiled,) = compile_layouts(setup.job, [layout], compiler="host", cluster=setup.cluster)
    report = build_report(compiled.ledger, setup.cluster, job=setup.job, layout=layout)
    assert report.step_time_s == pytest.approx(run.step_time_s, rel=0.08)


def test_the_pax_dump_took_127_ms(shared):
    report = analyze_file(shared / "hlo" / "gpu_a100_pax_fsdp4_train.after.hlo", cluster="a100-40")
    assert report.step_time_s == pytest.approx(0.127, rel=0.2)
