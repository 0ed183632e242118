import contextlib
import io
import shutil
from functools import cache

import pytest

import meshlens
from meshlens import cli
from meshlens.commands.book.formulas import estimates
from meshlens.commands.book.result import BookResult, Comparison, Crossover, Difference, Term
from meshlens.options.flags import CommandLine
from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.roofline.workload.models import load_model

# What a careless or hostile user might name a model, a file or a scope.
MARKUP = "</script><img src=x onerror=alert(1)>{b}$\\frac$&amp;<!--"

HLO = """HloModule step, num_partitions=16
ENTRY %main {
  %x = bf16[4096,1024]{1,0} parameter(0)
  %w = bf16[64,1024]{1,0} parameter(1)
  %all = bf16[1024,1024]{1,0} all-gather(%w), channel_id=1, replica_groups=[1,16]<=[16], dimensions={0}, \
use_global_device_ids=true, metadata={op_name="jit(f)/<b>gather<b>" source_file="<i>model.py" source_line=3}
  ROOT %y = bf16[4096,1024]{1,0} dot(%x, %all), lhs_contracting_dims={1}, rhs_contracting_dims={0}, \
metadata={op_name="jit(f)/<img src=x onerror=alert>/dot_general" source_file="model.py" source_line=4}
}
"""
RUNS = f"""\
id,family,group,gpu,gpus,layers,d_model,d_ff,heads,vocab,seq_len,global_batch_seqs,tp,pp,step_time_s,peak_mem_gb
{MARKUP},{MARKUP},job,h100,8,8,2048,8192,16,32000,2048,32,1,1,0.11,30
second,ours,job,h100,8,8,2048,8192,16,32000,2048,32,2,1,0.13,
unmeasured,ours,,h100,8,8,2048,8192,16,32000,2048,32,4,1,,
broken,ours,,h100,8,8,2048,8192,16,32000,2048,32,3,1,,
"""
NARROW = "--only=cp=1,pp<=2,remat=full|none,offload=none,schedule=1f1b,virtual=1,microbatch<=2"
COMMANDS = {
    "sweep": ["sweep", "--model=llama3-8b", "--gpus=32", "--batch=64", "--compile=0", NARROW],
    "lists": ["sweep", "--model=llama3-8b", "--gpus=1,16,144", "--batch=144", "--cluster=h100,gb200", NARROW],
    "nothing fits": ["sweep", "--model=llama3-70b", "--gpus=1", "--cluster=rtx4090", "--compile=0", NARROW],
    "layout": ["explain", "--model=mixtral-8x7b", "--layout=pp=2,fsdp=16,tp=2,ep=8", "--compile=0"],
    "file": ["explain", "<u>$x$.hlo", "--mesh=data=2,model=8"],
    "plan": ["plan", "--model=llama3-8b", "--tokens=1T", "--layout=fsdp=64", "--cluster=h100,gb200"],
    "deadline": ["plan", "--model=llama3-8b", "--tokens=1T", "--deadline_days=30", f"{NARROW},tp=1,dp=1"],
    "centuries": ["plan", "--model=gpt3-175b", "--tokens=300B", "--cluster=rtx4070ti", "--gpus=1", NARROW],
    "envelope": ["plan", "--params=70B", "--tokens=15T", "--gpus=72", "--mfu=0.4", "--no_failures", NARROW],
    "validate": ["validate", "--runs=runs.csv"],
}


def book_result():
    """Written out, since the real one takes many compiles."""
    differences = (Difference("the third matrix", 2e12), Difference("a narrower expert", -1e12))
    terms = (Term("forward FLOPs", "flops", "4 B D F / (X Y)", 4e12, 5.01e12, differences, 1e10),)
    return BookResult(
        (Comparison("FSDP", MARKUP, {"fsdp": 8}, 32768, terms),),
        (
            Crossover("FSDP", "critical batch", "1 node", 8, 2200, 1925, 1930, 1200),
            Crossover("TP", "largest TP", "1 node", 8, 13, 14.9, 14.9, None),
        ),
        tuple(estimates(load_model("llama3-8b"), load_cluster("h100"))),
        ("A note.",),
        model=load_model("llama3-8b"),
        cluster=load_cluster("h100"),
        seq_len=4096,
        remat="full",
    )


@pytest.fixture(scope="session")
def markup():
    return MARKUP


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    (folder / "<u>$x$.hlo").write_text(HLO)
    (folder / "runs.csv").write_text(RUNS)
    return folder


@pytest.fixture(scope="session")
def ran(folder):
    """Runs a case's command with --html, and gives the JSON that it printed and its page."""

    @cache
    def run(case):
        with contextlib.chdir(folder), contextlib.redirect_stdout(io.StringIO()) as out:
            assert cli.run([*COMMANDS[case], "--format=json", "--html=page.html"]) == 0
        return out.getvalue(), (folder / "page.html").read_text(encoding="utf-8")

    return run


@pytest.fixture(scope="session")
def made(folder):
    """Gives a case's result. Any further flags replace those of the case."""

    @cache
    def result(case, *more):
        if case == "book":
            return book_result()
        command, *argv = COMMANDS[case]
        call = getattr(meshlens, command)
        keywords = CommandLine(command, call.options).parse([*argv, *more, "--html=result.html"])
        del keywords["format"]
        with contextlib.chdir(folder):
            return call.solve(call.options.of(**keywords))

    return result


@pytest.fixture(params=COMMANDS)
def page(request, ran):
    return ran(request.param)[1]


@pytest.fixture(params=[*COMMANDS, "book"])
def case(request, made):
    return made(request.param)


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("no Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])
