import gzip

import pytest

from meshlens.roofline.workload.models import load_model

# Each of 4 devices multiplies f32[64,32] by f32[32,16], and they add up their products.
HLO = """HloModule step, num_partitions=4

add {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT sum = f32[] add(a, b)
}

ENTRY main {
  x = f32[64,32] parameter(0)
  w = f32[32,16] parameter(1)
  product = f32[64,16] dot(x, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  ROOT total = f32[64,16] all-reduce(product), channel_id=1, replica_groups={{0,1},{2,3}}, use_global_device_ids=true, \
to_apply=add, metadata={op_name="jit(step)/dot" source_file="/home/me/=[bold]train.py" source_line=7}
}
"""


@pytest.fixture
def dump(tmp_path):
    (path := tmp_path / "step.hlo").write_text(HLO)
    return path


def test_a_file(meshlens, dump):
    document = meshlens("explain --mesh=data=2,model=2 --format=json", dump).json
    [report] = document["reports"]
    assert (document["format"], document["model"], report["layout"], report["source"]) == (1, None, None, "file")
    assert report["flops"]["matmul"] == 2 * 64 * 32 * 16
    expected = {"kind": "all-reduce", "axes": ["model"], "group_size": 2, "dtype": "f32", "bytes": 4096, "count": 1}
    assert expected.items() <= report["collectives"][0].items()
    [row] = meshlens("explain --mesh=data=2,model=2 --format=csv", dump).csv
    assert (row["axes"], row["where"]) == ("model", "/home/me/=[bold]train.py:7")


def test_a_file_as_a_table(meshlens, dump):
    words = meshlens("explain", dump).words
    assert "=[bold]train.py:7" in words and "2 GPUs, on NVLink" in words and "--mesh=NAME=2,NAME=2" in words


def test_a_dump_folder_says_which_module_it_read(meshlens, tmp_path):
    (tmp_path / "module_0001.jit_step.after_optimizations.txt.gz").write_bytes(gzip.compress(HLO.encode()))
    assert "Read module_0001.jit_step" in meshlens("explain", tmp_path).words


def test_flags_that_a_file_cannot_honour(meshlens, dump):
    assert "--model is for the built-in step" in meshlens("explain --model=gpt2", dump).refusal
    assert "compiled for 4 GPUs, not 8" in meshlens("explain --gpus=8", dump).refusal
    assert "would overwrite" in meshlens("explain --trace", dump, dump).refusal


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "needs a layout"),
        ("fsdp=8", "write --layout=fsdp=8"),
        ("missing.hlo", "Cannot read missing.hlo"),
        ("--layout=dp=2 --mesh=a=2", "--mesh names the axes of an HLO file"),
        ("--layout=dp=2 --gpus=4", "multiplies to 2 GPUs, not 4"),
        ("--layout=dp=8,ep=3 --model=mixtral-8x7b", "Nearest valid choice"),
    ],
)
def test_bad_input(meshlens, flags, message):
    assert message in meshlens(f"explain {flags}").refusal


@pytest.mark.parametrize(
    ("flags", "gpus"),
    [
        ("--model=llama3-405b --seq_len=8192 --layout=fsdp=128,tp=8,pp=16", 16384),
        ("--model=deepseek-v3 --cluster=h800 --layout=dp=128,pp=16,ep=64", 2048),
    ],
)
def test_the_production_layouts_need_few_flags(meshlens, flags, gpus):
    [report] = meshlens(f"explain {flags} --compile=0 --format=json").json["reports"]
    assert report["gpus"] == gpus and report["fits"] and report["source"] == "formula"
    assert report["layout"]["schedule"] == "gpipe"  # the one that JAX runs
    assert "not an SPMD program" in meshlens(f"explain {flags},schedule=1f1b --compile=0").words


def test_a_layout_that_does_not_fit_is_a_result(meshlens):
    words = meshlens("explain --model=llama3-70b --layout=dp=8,zero=0,offload=none --compile=0").words
    assert "does not fit" in words and "missing" in words


def test_top_folds_the_cheapest_collectives_into_one_row(meshlens):
    line = "explain --layout=fsdp=2,tp=4 --compile=0"
    assert " more " in meshlens(f"{line} --top=2").words and " more " not in meshlens(f"{line} --top=all").words


def test_a_layout_is_compiled_and_its_module_kept(meshlens, tiny, tmp_path):
    line = f"explain {tiny} --layout=dp=4,zero=0,microbatch=1,remat=none --batch=4 --format=json"
    [report] = meshlens(line, f"--save_hlo={tmp_path}/step.hlo").json["reports"]
    reduced = sum(each["bytes"] * each["count"] for each in report["collectives"] if each["kind"] == "all-reduce")
    params = load_model(tiny.split()[0].removeprefix("--model=")).params
    assert report["source"] == "host" and reduced == pytest.approx(2 * params, rel=0.01)  # each gradient once, in bf16
    [again] = meshlens("explain --format=json", tmp_path / "step.hlo").json["reports"]
    assert again["flops"]["matmul"] == report["flops"]["matmul"] > 0


@pytest.mark.slow
def test_xla_cost(meshlens, tiny):
    words = meshlens(f"explain {tiny} --layout=dp=2,microbatch=1 --batch=2 --compile=0 --xla_cost").words
    assert "Against XLA's own estimates" in words and "counts a loop's body once" in words


def test_a_compile_that_times_out_leaves_the_formulas(meshlens, tiny):
    words = meshlens(f"explain {tiny} --layout=dp=2 --no_cache --compile_timeout=0.001").words
    assert "The compile failed" in words and "took over 0.001 s" in words and "from formulas" in words
