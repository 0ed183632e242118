"""`meshlens run` on whole scripts."""

import json
import os
import runpy
import subprocess
import sys
import textwrap
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import meshlens
from meshlens import cli
from meshlens.options.flags import CommandLine

EXAMPLES = Path(__file__).parents[3] / "examples"
compiler = pytest.mark.compiler

# A step of two products, of 2 × 1,024 × 512 × 512 FLOPs each.
REGRESSION = """
import sys, jax, jax.numpy as jnp, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
def loss(w, x): return jnp.square(x @ w).mean()
@jax.jit
def step(w, x): return w - jax.grad(loss)(w, x)
w, x = jnp.ones((512, 512)), np.ones((1024, 512), np.float32)
"""
STEP_FLOPS = 2 * 2 * 1024 * 512 * 512


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    """Writes `train.py` in the working folder, which starts empty."""
    monkeypatch.chdir(tmp_path)
    return lambda *parts: Path("train.py").write_text("\n".join(map(textwrap.dedent, parts)))


@compiler
def test_the_report_of_a_script_is_that_of_analyze_on_its_step(capsys):
    path = EXAMPLES / "train_llama.py"
    result = meshlens.run(path, "--model=tiny", "--tp=4", "--seq_len=64", gpus=16384).to_dict()
    assert [(each["function"], each["calls"]) for each in result["reports"]] == [("train_step", 2), ("init", 1)]
    assert (result["ended"], result["processes"], result["notes"]) == ("repeated", 2048, [])
    out, err = capsys.readouterr()
    assert not out and "step 1: loss 1.000" in err and "cuda" not in err.lower()

    llama = runpy.run_path(str(path))
    mesh = AbstractMesh((1, 4096, 4), ("dp", "fsdp", "tp"), axis_types=(AxisType.Auto,) * 3)
    config = llama["MODELS"]["tiny"]
    shardings = llama["state_shardings"](config, mesh)
    shapes = jax.eval_shape(partial(llama["init"], config=config), jax.random.key(0))
    state = jax.tree.map(lambda x, sharding: x.update(sharding=sharding), shapes, shardings)
    tokens = jax.ShapeDtypeStruct((16384, 65), jnp.int32, sharding=NamedSharding(mesh, P(("dp", "fsdp"))))
    direct = meshlens.analyze(llama["jitted_step"](shardings, ()), state, tokens).to_dict()
    step = result["reports"][0]
    assert step["tokens_per_s"] == 16384 * 64 / step["step_time_s"]
    assert {key: step[key] for key in direct} == direct | {"tokens_per_s": step["tokens_per_s"]}


@compiler
def test_a_script_sees_the_shardings_and_cheap_values_of_a_real_run(capsys):
    path = Path(__file__).parent / "scripts" / "tour.py"
    real = subprocess.run([sys.executable, path], capture_output=True, text=True, check=True).stdout.splitlines()
    assert meshlens.run(path, gpus=8).to_dict()["ended"] == "finished"
    assert [line for line in capsys.readouterr().err.splitlines() if line.startswith(">")] == real and len(real) > 20


@compiler
@pytest.mark.slow
def test_nnx_with_an_evaluation_first_and_an_orbax_save_each_step():
    Path("checkpoints/0").mkdir(parents=True)
    Path("checkpoints/0/weights").write_text("real")
    flags = "--layers=1", "--width=256", "--seq_len=128", "--save_every=1"
    result = meshlens.run(EXAMPLES / "train_nnx.py", *flags, gpus=16)
    assert [(each.function, each.calls) for each in result.variants[0].programs] == [
        ("train_step", 2),
        ("eval_step", 8),
    ]
    assert [str(each) for each in Path().rglob("*") if each.is_file()] == ["checkpoints/0/weights"]
    assert result.report.flops["attention"] == pytest.approx(3.5 * 4 * 256 * 128 * 129 / 2)


@compiler
def test_a_script_that_resumes_reads_its_step_and_no_weights(script, capsys):
    import orbax.checkpoint as ocp

    ocp.PyTreeCheckpointer().save(Path("saved").absolute(), {"w": jnp.full((512, 512), 3.0), "step": jnp.array(7)})
    script(
        REGRESSION,
        """
        import os, orbax.checkpoint as ocp
        mesh = Mesh(jax.devices(), "data")
        places = {"w": NamedSharding(mesh, P("data")), "step": NamedSharding(mesh, P())}
        target = jax.device_put({"w": w, "step": 0}, places)
        state = ocp.StandardCheckpointer().restore(os.path.abspath("saved"), target)
        print("resumed at", int(state["step"]), "with", state["w"][0, 0], state["w"].sharding.shard_shape(w.shape))
        step(state["w"], x)
        """,
    )
    assert meshlens.run("train.py").report.gpus == 8
    assert "resumed at 7 with 1.0 (64, 512)" in capsys.readouterr().err


@compiler
@pytest.mark.slow
def test_equinox_is_stopped_without_running_its_finally():
    report = meshlens.run(EXAMPLES / "train_equinox.py", gpus=2).report
    products = 3 * 3 * 8192**2 + 2 * 256 * 8192  # the first layer's input needs no gradient
    assert report.flops["matmul"] == pytest.approx(2 * 4096 * products, rel=1e-3) and os.listdir() == []


@compiler
@pytest.mark.slow
def test_pmap_with_linen_on_a_tpu_whose_chips_are_two_devices():
    result = meshlens.run(EXAMPLES / "train_pmap.py", cluster="tpu-v7x", chips=4)
    assert (result.variants[0].programs[0].function, result.report.mesh) == ("train_step", {"batch": 8})
    weights = 9 * (3 * 128 + 128 * 256 + 256 * 512) + 512 * 1000
    assert sum(each.bytes for each in result.report.ledger.collectives) == pytest.approx(4 * weights, rel=0.01)


@compiler
@pytest.mark.slow
def test_keras_fit():
    report = meshlens.run(EXAMPLES / "train_keras.py", gpus=16).report
    weights = 2 * 8192 * 4 * 8192 / 8 + 256 * 8192
    assert report.mesh == {"batch": 2, "model": 8} and os.listdir() == []
    assert report.memory["arguments"] == pytest.approx(3 * 4 * weights, rel=0.01)  # with Adam's two moments


def test_vary_ranks_a_modules_meshes_and_lists_those_that_fail(script, capsys, monkeypatch):
    monkeypatch.setenv("MESHLENS_CACHE", "cache")
    script(
        REGRESSION,
        """
        if sys.argv[2:] != ["--help", "--gpus=1"]: raise SystemExit("the flags are not mine")
        devices = np.array(jax.devices())
        mesh = Mesh({"rows": devices.reshape(8, 2), "columns": devices.reshape(2, 8).T}[sys.argv[1]], ("data", "spare"))
        w, x = jax.device_put((w, x), (NamedSharding(mesh, P()), NamedSharding(mesh, P("data"))))
        while True: w = step(w, x)
        """,
    )
    line = "run --gpus 16 --format=json --vary=order=rows,none,columns -m train {order} --help --gpus=1"
    assert cli.run(line.split()) == 0
    out, err = capsys.readouterr()
    within_nodes, across = json.loads(out)["reports"]
    assert (within_nodes["vary"], within_nodes["mesh"]) == ({"order": "columns"}, {"spare": 2, "data": 8})
    assert [each["collectives"][0]["network"] for each in (within_nodes, across)] == ["NVLink", "scale-out"]
    assert across["flops"]["matmul"] == STEP_FLOPS / 8
    assert "KeyError: 'none'" in json.loads(out)["failures"]["order=none"] and "[order=none] KeyError" in err
    assert len(os.listdir("cache/ledgers")) == 1  # both orders are one program


def test_a_step_in_two_programs_is_followed_until_its_weights_come_back(script):
    script(
        REGRESSION,
        """
        @jax.jit
        def accumulate(total, w, x): return total + jax.grad(loss)(w, x)
        @jax.jit
        def apply(w, total): return w - total
        rate = float(jnp.ones((4096, 4096)).mean())
        while True:
            total = jnp.zeros_like(w)
            for _ in range(4): total = accumulate(total, w, x)
            w = apply(w, total)
        """,
    )
    result = meshlens.run("train.py")
    assert [(row["function"], row["calls"]) for row in result.to_rows()] == [("accumulate", 5), ("apply", 1)]
    early, idle = result.to_dict()["notes"]
    assert result.report.flops["matmul"] == 4 * STEP_FLOPS
    assert "train.py:14 read a made-up value" in early and "uses 1 of the 8 devices" in idle


def test_the_user_can_name_the_step(script):
    script(REGRESSION, "evaluate = jax.jit(loss)\nstep(w, x)\nwhile True: evaluate(w, x)")
    result = meshlens.run("train.py", step="loss")
    assert [(row["function"], row["calls"]) for row in result.to_rows()] == [("loss", 2), ("step", 1)]


def test_a_loops_count_and_a_kernels_cost_can_be_declared(script, capsys):
    source = """
        import jax, jax.numpy as jnp
        def decode(w, x):
            return jax.lax.while_loop(lambda x: x[0, 0] > 0, lambda x: jax.ffi.ffi_call("sample", x)(x @ w), x)
        jax.jit(decode).lower(jnp.ones((64, 64)), jnp.ones((8, 64))).compile()
        """
    script(source)
    flags = "--format=json", "--loop_count=train.py:4=50", "--kernel_cost=sample:flops=1M,kind=attention"
    assert cli.run(["run", *flags, "train.py"]) == 0
    (report,) = json.loads(capsys.readouterr().out)["reports"]
    assert (report["flops"]["matmul"], report["flops"]["attention"]) == (50 * 2 * 8 * 64 * 64, 50e6)
    assert (report["calls"], report["unknown"]) == (0, [])


def test_an_error_after_the_step_leaves_the_report_and_is_no_success(script, capsys):
    script(REGRESSION, "assert step(w, x)[0, 0] < 0, 'no progress'")
    assert cli.run(["run", "--gpus=1", "--html=page.html", "train.py"]) == 1
    out, err = capsys.readouterr()
    assert "Step time" in out and "AssertionError: no progress" in " ".join(out.split()) and "Traceback" in err
    assert "train.py on 1" in Path("page.html").read_text()


def test_the_scripts_error_is_shown_as_its_own(script, capsys):
    script("def main():\n    raise ValueError('no data')\nmain()")
    assert cli.run(["run", "train.py"]) == 2
    _, *traceback, verdict = capsys.readouterr().err.splitlines()
    own = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True).stderr.splitlines()
    assert traceback == own and verdict == "meshlens: train.py failed before its step: ValueError: no data"


@pytest.mark.parametrize(
    ("source", "keywords", "message"),
    [
        ("print('hello')", {}, "compiled no program"),
        ("raise SystemExit(3)", {}, "exited with status 3"),
        ("import os; os._exit(5)", {}, r"ended abruptly \(exit status 5\)"),
        ("import time; time.sleep(60)", {"timeout": 0.2}, "did not reach its step in 0.2 s. Raise `timeout`"),
        ("", {"vary": "tp=1,2"}, "nowhere to put tp"),
        ("", {"vary": {"tp": [1, 2]}}, "nowhere to put tp"),
        ("", {"vary": "tp"}, "takes a name and its values"),
        ("", {"gpus": 10**9}, "limit"),
    ],
)
def test_a_run_with_no_step_gets_one_message(script, source, keywords, message):
    script(source)
    with pytest.raises(meshlens.InputError, match=message):
        meshlens.run("train.py", **keywords)


def test_a_missing_script():
    with pytest.raises(meshlens.InputError, match=r"There is no script nothing\.py"):
        meshlens.run("nothing.py")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("--gpus 8 --ideal a.py --gpus 2 -- x", "--gpus 8 --ideal -- a.py --gpus 2 -- x"),
        ("--no-cache -m a.b -m c", "--no-cache --module -- a.b -m c"),
        ("-- -odd.py", "-- -odd.py"),
        ("--help", "--help"),
    ],
)
def test_our_flags_come_first(typed, meant):
    assert CommandLine("run", meshlens.run.options).before_script(typed.split()) == meant.split()


def test_sampling_between_steps_is_not_taken_for_the_step(script):
    script(
        REGRESSION,
        """
        @jax.jit
        def sample(w, x): return x @ w
        while True:
            w, y = step(w, x), x
            for _ in range(40): y = sample(w, y)
        """,
    )
    assert [(row["function"], row["calls"]) for row in meshlens.run("train.py").to_rows()] == [
        ("step", 2),
        ("sample", 40),
    ]


def test_a_step_that_a_thread_runs_is_waited_for(script):
    script(
        REGRESSION,
        """
        import threading, time
        def train():
            time.sleep(0.3)
            step(step(w, x), x)
        threading.Thread(target=train).start()
        """,
    )
    assert meshlens.run("train.py", gpus=1).to_dict()["reports"][0]["flops"]["matmul"] == STEP_FLOPS


def test_an_initialiser_is_not_priced_in_place_of_a_step_that_is_not_jitted(script):
    script(
        """
        import jax, jax.numpy as jnp
        w = jax.jit(lambda: jnp.ones((4096, 4096)))()
        for _ in range(3): w = w - jax.grad(lambda w: (w @ w).sum())(w)
        """
    )
    with pytest.raises(meshlens.InputError, match="multiplies outside any jitted function"):
        meshlens.run("train.py")
