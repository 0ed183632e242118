"""Shows every collective, the costliest kernels and the findings of one layout, or of your own HLO dump.

Examples:
  meshlens explain --model=llama3-70b --layout=fsdp=32,tp=8
  meshlens explain --model=llama3-405b --seq_len=8192 --layout=fsdp=128,tp=8,pp=16
  meshlens explain /tmp/xla_dump --mesh=data=8,model=4 --cluster=a100-80
"""

from experiments import cli
from experiments.flags import Flags, Options
from experiments.job_flags import cluster_from, define_cluster, define_job, job_from
from experiments.output import Result, define_output
from roofline.errors import InputError
from roofline.formulas import formula_ledger
from roofline.layout import Layout
from roofline.models import load_model
from roofline.report import FORMAT, build_report
from roofline.search import complete
from roofline.text import report_parts


def define(flags: Flags) -> None:
    flags.section("What to explain")
    flags.value("layout", None, "LAYOUT", "As in fsdp=8,tp=8,remat=full. Settings left out take their best values")
    define_job(flags)
    define_cluster(flags)
    flags.count("gpus", None, "A check on the layout, whose axes multiply to it")
    define_output(flags, trace=True)


def run(options: Options) -> Result:
    if not options.layout:
        raise InputError("explain needs a layout, as in --layout=fsdp=8,tp=8.")
    model, cluster, written = load_model(options.model), cluster_from(options), Layout.of(options.layout)
    job = job_from(options, model, written.gpus, [written])
    pricing = {"stack": options.stack, "ideal": options.ideal, "memory_margin": options.memory_margin}
    found = complete(job, cluster, options.layout, gpus=options.gpus, **pricing)
    layout = found.best[0].layout
    report = build_report(formula_ledger(job, layout, options.stack), cluster, job=job, layout=layout, **pricing)
    document = {
        "format": FORMAT,
        "model": {"name": model.name, "params": model.params, "active_params": model.active_params},
        "cluster": cluster.to_dict(),
        "searched": found.searched,
        "reports": [report.to_dict()],
    }
    return Result(document=document, parts=report_parts(report), rows=report.collectives(), report=report)


if __name__ == "__main__":
    cli.main("explain")
