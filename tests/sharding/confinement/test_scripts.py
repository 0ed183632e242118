"""Whole runs of JAX scripts: harmful ones, those that save, those of another environment, and variants."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import meshlens
from tests.sharding.confinement.conftest import on

MESHLENS = "-c", "from meshlens.cli import main; main()"
# A step of two matmuls, of 2 × rows × 512 × 512 FLOPs each.
REGRESSION = """
import jax, jax.numpy as jnp, numpy as np
@jax.jit
def step(w, x): return w - jax.grad(lambda w: jnp.square(x @ w).mean())(w)
def train(rows):
    w = jnp.ones((512, 512))
    for _ in range(3): w = step(w, np.ones((rows, 512), np.float32))
"""


def flops(rows):
    return 2 * 2 * rows * 512 * 512


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *parts: Path("train.py").write_text("\n".join(map(textwrap.dedent, parts)))


@pytest.mark.slow
@on()
def test_the_scripts_that_once_did_harm_reach_their_step_and_change_nothing(sandbox, shared):
    shutil.copytree(shared / "cases/harm", sandbox.project, dirs_exist_ok=True, copy_function=shutil.copyfile)
    sandbox.project.chmod(0o755)
    subprocess.run(["bash", "setup_files.sh"], cwd=sandbox.project, check=True)
    # Each variant is one script. The tracker's port is that of a mock, in a network namespace of the test's own.
    dispatch = """
        import runpy, sys
        sys.argv = [sys.argv[1], "spawn" if sys.argv[1] == "pool.py" else "64"]
        runpy.run_path(sys.argv[0], run_name="__main__")
        """
    sandbox.write({"each.py": dispatch})
    names = ["done_marker", "features", "lock", "logs", "pool", "python_calls", "resume", "subprocesses", "tracker"]
    sandbox.flags.append("--offline")
    flags = "run", "--format=json", "--compiler=host", f"--vary=name={','.join(names)}"
    command = sys.executable, "-P", *MESHLENS, *flags, "each.py", "{name}.py"
    out, printed = sandbox.start("mock_tracker.py", *command).communicate(timeout=600)
    assert "MOCK GOT" not in out and sandbox.snapshot() == sandbox.before
    result = json.loads(out)
    assert not result["failures"] and len(result["reports"]) == len(names) and "Warning" not in printed
    assert all(report["flops"]["matmul"] >= 2 * 2 * 8 * 4096**2 for report in result["reports"])


SAVES = """
import os, pickle, resource, tempfile
import equinox, flax.serialization, h5py, orbax.checkpoint as ocp, safetensors.flax, tensorstore
from orbax.checkpoint import v1
weights = jax.jit(lambda: {"w": jax.random.normal(jax.random.key(0), (2**15, 2**15)), "bias": jnp.arange(4.0)})()
np.save("w.npy", weights["w"])
assert np.load("w.npy", mmap_mode="r").shape == (2**15, 2**15)
np.savez("w.npz", **weights)
assert np.load("w.npz")["bias"].tolist() == [0, 1, 2, 3]
with open("w.pickle", "wb") as file: pickle.dump([weights, jax.device_get(weights)], file)
with open("w.pickle", "rb") as file: assert pickle.load(file)[1]["w"].shape == (2**15, 2**15)
safetensors.flax.save_file(dict(weights), "w.safetensors")
with open("w.msgpack", "wb") as file: file.write(flax.serialization.to_bytes(weights))
equinox.tree_serialise_leaves("w.eqx", weights)
with h5py.File("w.h5", "w") as file: file["w"] = weights["w"]
with h5py.File("w.h5") as file: assert file["w"].shape == (2**15, 2**15)
spec = {"driver": "zarr", "kvstore": "memory://", "metadata": {"compressor": None}}
tensorstore.open(spec, create=True, dtype="float32", shape=(2**15, 2**15)).result().write(weights["w"]).result()
options = ocp.CheckpointManagerOptions(max_to_keep=1)
with ocp.CheckpointManager(os.path.abspath("checkpoints"), options=options) as manager:
    for number in range(2): assert manager.save(number, args=ocp.args.StandardSave(weights))
ocp.PyTreeCheckpointer().save(os.path.abspath("plain"), weights)
v1.save_checkpointables(os.path.abspath("newer"), {"state": weights})
features = jax.jit(lambda x: x @ x)(jnp.ones((512, 512)))
np.savez("features.npz", features)
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2**20  # KiB, where one copy of the weights is 4 GiB
train(len(np.load("features.npz")["arr_0"]))
"""


@pytest.mark.slow
@pytest.mark.compiler
@on("namespaces", "Landlock")
def test_a_script_goes_on_past_its_saves_and_makes_no_gigabytes(sandbox):
    sandbox.write({"train.py": REGRESSION + SAVES, "w.npy": "real"})
    flags = "--format=json", "--compiler=host", "--gpus=1", "--write_limit=0.02", "--step=step"
    out, printed = sandbox.start(*MESHLENS, "run", *flags, "train.py").communicate(timeout=600)
    assert out, printed
    assert json.loads(out)["reports"][0]["flops"]["matmul"] == flops(512) and sandbox.snapshot() == sandbox.before


def test_variants_share_the_imports_but_neither_files_nor_settings(script, capsys):
    script(
        """
        import os, sys
        assert "jax" not in sys.modules and not os.path.exists("started")
        open("started", "w").close()
        print("imported ahead:", "numpy" in sys.modules)
        os.environ["XLA_FLAGS"] = "--xla_gpu_enable_triton_gemm=false"
        if sys.argv[1] == "64": os.environ["JAX_ENABLE_X64"] = "1"
        import optax
        """,
        REGRESSION,
        """
        print("floats are", jnp.ones(1).dtype, "on", jax.device_count())
        train(int(sys.argv[1]))
        """,
    )
    result = meshlens.run("train.py", "{rows}", vary={"rows": [16, 64, 32]}, compiler="host").to_dict()
    assert {int(row["vary"]["rows"]): row["flops"]["matmul"] for row in result["reports"]} == {
        rows: flops(rows) for rows in (16, 32, 64)
    }
    printed = capsys.readouterr().err
    assert "imported ahead: False" not in printed or sys.platform != "linux"
    assert all(f"[rows={rows}] floats are float{bits} on 8" in printed for rows, bits in ((16, 32), (64, 64), (32, 32)))


@pytest.mark.slow
def test_variants_get_the_scripts_own_copy_of_a_library(script, capsys):
    script("import optax; print(optax.WHOSE)", REGRESSION, "train(8)")
    Path("optax.py").write_text("WHOSE = 'vendored'")
    meshlens.run("train.py", "{n}", vary={"n": [1, 2]}, compiler="host")
    assert capsys.readouterr().err.count("] vendored") == 2


@pytest.mark.slow
@pytest.mark.compiler
def test_an_environment_with_only_jax_is_compiled_to_bytecode_once(script, tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.delenv("PYTHONPATH", raising=False)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    for name in ("jax", "jaxlib", "numpy", "numpy.libs", "scipy", "scipy.libs", "ml_dtypes", "opt_einsum"):
        (site / name).symlink_to(Path(pytest.importorskip("jax").__file__).parents[1] / name)
    (site / "own.py").write_text("1 is 1")  # Python warns of this when it compiles it
    script("import importlib.util, own; assert not importlib.util.find_spec('absl')", REGRESSION, "train(8)")
    for warnings in (1, 0):
        assert meshlens.run("train.py", python="env", compiler="host").report.flops["matmul"] == flops(8)
        assert capsys.readouterr().err.count("SyntaxWarning") == warnings
    assert not (site / "__pycache__").exists()


@pytest.mark.trainers
@pytest.mark.parametrize("environment", ["maxtext", "levanter"])
def test_another_version_of_jax_gives_the_same_counts(script, trainer_python, environment):
    script(
        """
        import jax, jax.numpy as jnp
        from jax.sharding import NamedSharding, PartitionSpec as P
        mesh = jax.make_mesh((4, 2), ("data", "model"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
        split = P("data", "model")
        def loss(w, x):
            x = jax.shard_map(lambda x: jax.lax.psum(x, "model"), mesh=mesh, in_specs=split, out_specs=P("data"))(x)
            x = jax.lax.scan(lambda x, _: (jnp.tanh(x @ w), None), x, length=3)[0]
            return (jax.lax.erf(x) + jnp.exp2(x) + jnp.log2(x)).sum() + jax.lax.top_k(x, 2)[0].sum()
        step = jax.jit(lambda w, x: w - jax.grad(loss)(w, x))
        w = jnp.ones((512, 512), device=NamedSharding(mesh, P()))
        x = jnp.ones((64, 1024), device=NamedSharding(mesh, split))
        for _ in range(3): w = step(w, x)
        """
    )
    theirs, ours = (meshlens.run("train.py", python=python).report for python in (trainer_python(environment), None))
    assert theirs.flops["matmul"] == ours.flops["matmul"] == 9 * 2 * 16 * 512 * 512
    assert theirs.step_time_s == pytest.approx(ours.step_time_s, rel=0.05)


def report_of(sandbox, python, *command):
    flags = "--format=json", "--compiler=host", "--gpus=16", "--write_limit=0.1", f"--python={python}"
    out, printed = sandbox.start(*MESHLENS, "run", *flags, *command).communicate(timeout=900)
    assert out and "Traceback" not in printed and sandbox.snapshot() == sandbox.before, printed[-5000:]
    assert json.loads(out)["ended"] == "repeated"
    return json.loads(out)["reports"][0]


@pytest.mark.trainers
@on("namespaces", "Landlock")
def test_maxtext_with_checkpoints_at_every_step(sandbox, trainer_python, monkeypatch):
    monkeypatch.setenv("DECOUPLE_GCLOUD", "TRUE")
    base = next(trainer_python("maxtext").parents[1].glob("lib/*/site-packages/maxtext/configs/base.yml"))
    settings = f"""run_name=r base_output_directory={sandbox.home.name} dataset_type=synthetic checkpoint_period=1
        hardware=gpu attention=dot_product model_name=llama2-7b override_model_config=true base_num_decoder_layers=2
        enable_goodput_recording=false monitor_goodput=false enable_gcp_goodput_metrics=false
        metrics_file=metrics.txt"""
    command = "-m", "maxtext.trainers.pre_train.train", str(base), *settings.split()
    assert report_of(sandbox, trainer_python("maxtext"), *command)["function"] == "train_step"


@pytest.mark.trainers
@on("namespaces", "Landlock")
def test_levanter_with_checkpoints_a_tracker_and_a_cached_tokenizer(sandbox, trainer_python):
    model = {"type": "WordLevel", "vocab": {f"w{number}": number for number in range(512)}, "unk_token": "w0"}
    tokenizer = {"model": model, "pre_tokenizer": {"type": "Whitespace"}, "added_tokens": []}
    special = {"eos_token": "w2", "bos_token": "w1", "tokenizer_class": "PreTrainedTokenizerFast"}
    source = {"source": {"type": "url", "train_urls": ["train.jsonl"]}}
    config = {
        "data": {"tokenizer": "own/words", "cache_dir": "cache", "components": {"words": source}},
        "model": {"type": "llama", "max_seq_len": 256, "num_layers": 2, "reference_checkpoint": "own/words"},
        "trainer": {"tracker": {"type": "wandb", "mode": "online"}, "checkpointer": {"keep": [{"every": 1}]}},
    }
    cached, revision = sandbox.home / ".cache/huggingface/hub/models--own--words", "0" * 40
    sandbox.write(
        {
            cached / "refs/main": revision,
            cached / f"snapshots/{revision}/config.json": json.dumps({"model_type": "llama"}),
            cached / f"snapshots/{revision}/tokenizer.json": json.dumps(tokenizer),
            cached / f"snapshots/{revision}/tokenizer_config.json": json.dumps(special),
            "train.jsonl": (json.dumps({"text": "w5 w7 " * 2000}) + "\n") * 100,
            "config.yaml": json.dumps(config),
        }
    )
    command = "-m", "levanter.main.train_lm", "--config_path", "config.yaml"
    assert "train_step" in report_of(sandbox, trainer_python("levanter"), *command)["function"]


@pytest.mark.parametrize(
    ("python", "message"),
    [
        ("nowhere/python", "finds no program at nowhere/python"),
        ("env", "Its environment has no JAX, and needs 0.10 or later"),
        (shutil.which("true"), "It is not a Python interpreter"),
    ],
)
def test_a_python_that_cannot_run_the_script(script, monkeypatch, python, message):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    script("")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "env"], check=True)
    with pytest.raises(meshlens.InputError, match=message):
        meshlens.run("train.py", python=python)
    assert sorted(os.listdir()) == ["env", "train.py"]
