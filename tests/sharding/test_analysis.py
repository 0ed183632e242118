import functools
import gzip
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import meshlens
from meshlens.roofline.errors import InputError
from meshlens.sharding.compiler.compiling import compile_step

pytestmark = pytest.mark.compiler
ROOT = Path(__file__).parents[2]


def operands(mesh):
    rows = jax.ShapeDtypeStruct((1024, 512), jnp.float32, sharding=NamedSharding(mesh, P("rows")))
    return rows, jax.ShapeDtypeStruct((512, 256), jnp.float32, sharding=NamedSharding(mesh, P()))


def four(axis_type=AxisType.Auto):
    return AbstractMesh((4,), ("rows",), axis_types=(axis_type,))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("concrete", [False, True])
@pytest.mark.parametrize("manual", [False, True])
def test_every_kind_of_mesh_counts_one_gpus_share(axis_type, concrete, manual):
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(axis_type,)) if concrete else four(axis_type)
    args = [jnp.ones(x.shape, device=x.sharding) if concrete else x for x in operands(mesh)]
    fn = jax.shard_map(jnp.matmul, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows")) if manual else jnp.matmul
    report = meshlens.analyze(fn, *args).to_dict()
    assert report["flops"]["matmul"] == 67_108_864 and report["mesh"] == {"rows": 4}
    assert report["collectives"] == report["findings"] == []


@pytest.mark.parametrize("how", ["constraint", "shard_map", "in_shardings"])
def test_a_mesh_that_only_the_function_or_the_sweep_names(how):
    mesh, specs = four(), (P("rows"), P())
    fn = {
        "constraint": lambda x, w: jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P("rows"))) @ w,
        "shard_map": jax.shard_map(jnp.matmul, mesh=mesh, in_specs=specs, out_specs=P("rows")),
        "in_shardings": jax.jit(jnp.matmul, in_shardings=specs),
    }[how]
    args = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in operands(mesh)]
    reports = [
        *meshlens.sweep_program(lambda _: (fn, args), mesh),
        *([] if how == "in_shardings" else [meshlens.analyze(fn, *args)]),
    ]
    assert {(report.ledger.flops("matmul"), report.gpus) for report in reports} == {(67_108_864, 4)}


def test_a_plain_nnx_step_keeps_its_backward_pass():
    def step(model, x):
        gradients = nnx.grad(lambda model: jnp.square(model(x)).sum())(model)
        nnx.update(model, jax.tree.map(jnp.subtract, nnx.state(model), gradients))
        return x.sum()

    model = nnx.Linear(512, 256, use_bias=False, rngs=nnx.Rngs(0))
    assert meshlens.analyze(step, model, operands(four())[0]).ledger.flops("matmul") == 2 * 67_108_864


def test_keywords_bound_to_a_jitted_function_leave_its_donation():
    add = jax.jit(lambda a, b, times: a + b * times, donate_argnums=0, static_argnames="times")
    square = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    assert meshlens.analyze(functools.partial(add, times=2), square, square).memory_bytes == 8 * 2**20


def test_a_pallas_kernels_declared_cost_is_taken():
    from jax.experimental import pallas

    def double(x, out):
        out[...] = 2 * x[...]

    square = jax.ShapeDtypeStruct((128, 128), jnp.float32)
    cost = pallas.CostEstimate(flops=10**12, transcendentals=0, bytes_accessed=10**9)
    ledger = meshlens.analyze(pallas.pallas_call(double, out_shape=square, cost_estimate=cost), square).ledger
    assert (ledger.flops("other"), ledger.hbm_bytes, ledger.unknown) == (10**12, 10**9, ())


def test_a_program_that_does_nothing_on_several_nodes():
    mesh = AbstractMesh((4, 8), ("rows", "columns"), axis_types=(AxisType.Auto,) * 2)
    assert meshlens.analyze(jax.jit(lambda x: x, donate_argnums=0), operands(mesh)[0]).to_dict()["findings"] == []


def test_a_jitted_functions_shardings_and_static_arguments_are_honoured():
    mesh = jax.make_mesh((4,), ("rows",), axis_types=(AxisType.Auto,))
    rows, whole = NamedSharding(mesh, P("rows")), NamedSharding(mesh, P())
    fn = jax.jit(lambda x, how: getattr(jnp, how)(x["a"]), static_argnums=1, in_shardings=rows, out_shardings=whole)
    (gather,) = meshlens.analyze(fn, {"a": np.ones((64, 8), np.float32)}, "sin").ledger.collectives
    assert (gather.kind, gather.bytes, gather.axes) == ("all-gather", 2048, ("rows",))


def test_sharded_arguments_mix_with_plain_arrays_and_scalars():
    def fn(x, w, scale, key):
        return x @ w * scale + jax.random.normal(key)

    committed = jax.device_put(jnp.ones((512, 256)), jax.devices()[0])
    report = meshlens.analyze(fn, operands(four())[0], committed, 0.5, jax.random.key(0))
    assert report.ledger.flops("matmul") == 67_108_864


def test_a_flax_module_under_nnx_jit():
    layer = nnx.Linear(512, 256, rngs=nnx.Rngs(0))
    report = meshlens.analyze(nnx.jit(lambda layer, x: layer(x)), layer, operands(four())[0])
    assert report.ledger.flops("matmul") == 67_108_864


def test_a_debug_print_does_not_stop_the_analysis():
    def fn(x, w):
        jax.debug.print("{}", x[0, 0])
        return x @ w

    report = meshlens.analyze(fn, *operands(four()))
    assert report.ledger.flops("matmul") == 67_108_864 and "calls back into Python" in report.notes[0]


def test_donation_is_honoured():
    x = jax.ShapeDtypeStruct((1024, 1024), jnp.float32)
    peaks = [meshlens.analyze(fn, x, x).memory_bytes for fn in (jax.jit(jnp.add, donate_argnums=0), jnp.add)]
    assert peaks == [8 * 2**20, 12 * 2**20]


def test_a_script_with_one_device_and_no_guard_is_left_as_it_was(tmp_path):
    (tmp_path / "script.py").write_text(
        "import os, jax, meshlens\n"
        "from jax.sharding import *\n"
        "def state(): return jax.devices(), dict(jax.config.values), dict(os.environ), get_abstract_mesh()\n"
        "before = state()\n"
        "mesh = AbstractMesh((512,), ('x',), axis_types=(AxisType.Auto,))\n"
        "x = jax.ShapeDtypeStruct((1024, 8), 'float32', sharding=NamedSharding(mesh, PartitionSpec('x')))\n"
        "report = meshlens.analyze(lambda x: x.sum(0), x)\n"
        "print(len(before[0]), report.gpus, report.ledger.collectives[0].kind, state() == before)\n"
    )
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1", "PYTHONPATH": str(ROOT)}
    run = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, cwd=tmp_path, env=environment)
    # With the cuda extra installed and no driver, the script's own `import jax` logs that.
    ours = [line for line in run.stderr.splitlines() if not any(mark in line for mark in ("absl::", "cudart_stub"))]
    assert (run.stdout, ours) == ("1 512 all-reduce True\n", [])


def test_a_dump_gives_the_functions_report_without_jax(tmp_path):
    def fn(x, w):
        return (x @ w).sum(0)

    path = tmp_path / "step.hlo.gz"
    path.write_bytes(gzip.compress(compile_step(fn, operands(four())).text.encode()))
    code = (
        "import json, sys, meshlens\n"
        "print(json.dumps([meshlens.analyze_file(sys.argv[1], mesh='rows=4').to_dict(), 'jax' in sys.modules]))"
    )
    report, imported = json.loads(subprocess.check_output([sys.executable, "-c", code, path], cwd=ROOT))
    direct = meshlens.analyze(fn, *operands(four())).to_dict()
    assert not imported and report["source"] == "file"
    assert all(report[key] == direct[key] for key in ("flops", "collectives", "memory_bytes", "step_time_s"))


def test_declared_counts_reach_a_function_and_its_dump(tmp_path):
    def decode(x, w):
        with jax.named_scope("decode"):
            return jax.lax.while_loop(lambda x: x[0, 0] > 0, lambda x: x @ w, x)

    args = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in ((8, 64), (64, 64))]
    (path := tmp_path / "decode.hlo").write_text(compile_step(decode, args).text)
    counts = {"decode": 50}
    for report in meshlens.analyze(decode, *args, loop_counts=counts), meshlens.analyze_file(path, loop_counts=counts):
        assert (report.flops["matmul"], report.unknown) == (50 * 2 * 8 * 64 * 64, ())


def test_a_dump_is_priced_on_the_hardware_that_it_names(tmp_path):
    text = compile_step(jnp.matmul, operands(four())).text
    (named := tmp_path / "module_0001.jit_f.sm_8.0_gpu_after_optimizations.txt").write_text(text)
    report = meshlens.analyze_file(named)
    assert report.cluster.name == "a100-80" and "compiled for sm_80, so it is priced on a100-80" in report.notes[0]
    assert meshlens.analyze_file(named, cluster="b200").cluster.name == "b200"
    assert meshlens.analyze_file(named.rename(tmp_path / "plain.hlo")).cluster.name == "h100"


def test_a_tpu_dump_that_names_no_chip_is_priced_on_a_tpu(shared):
    report = meshlens.analyze_file(shared / "hlo" / "tpu_x8_fsdp_train_sparsecore.after.hlo")
    assert report.cluster.name == "tpu-v5p" and any("does not say which TPU" in note for note in report.notes)


def product_on(mesh):
    x = jax.ShapeDtypeStruct((3 * 2**14, 4096), jnp.bfloat16, sharding=NamedSharding(mesh, P("data", "model")))
    w = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16, sharding=NamedSharding(mesh, P("model")))
    return jnp.matmul, (x, w)


def test_a_sweep_ranks_meshes_and_lists_those_that_fail():
    found = meshlens.sweep_program(product_on, gpus=6, axes=("data", "model"))
    assert [report.ledger.mesh for report in found] == [{"data": 6, "model": 1}, {"data": 3, "model": 2}]
    assert set(found.failures) == {"data=2,model=3", "data=1,model=6"}
    assert "data=6,model=1" in repr(found) and "data=2,model=3 failed" in repr(found)
    assert json.loads(json.dumps(found.to_dict()))["searched"] == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "either meshes, or gpus and axes"),
        ({"meshes": [(4, 2)]}, "names its axes"),
        ({"meshes": ["data=0,model=2"]}, "more than zero"),
        ({"meshes": ["data=1,model=3"]}, "failed on every mesh. On data=1,model=3"),
        ({"meshes": ["data=2,model=2"], "cluster": "h10"}, "Did you mean 'h100'"),
        ({"gpus": 2**19, "axes": tuple("abcdefgh")}, "1 to 1,000 meshes"),
        ({"gpus": 10**9, "axes": ("data",)}, "limit"),
    ],
)
def test_a_bad_sweep_gets_one_message(settings, message):
    with pytest.raises(InputError, match=message):
        meshlens.sweep_program(product_on, **settings)


@pytest.mark.parametrize(("name", "healthy", "reports"), [("plain_jax", 1, 1), ("flax_linen", 1, 2), ("convnet", 2, 2)])
def test_the_examples_run(name, healthy, reports, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    printed = capsys.readouterr().out
    assert (printed.count("No findings"), printed.count("Step time")) == (healthy, reports) and "failed" not in printed


def test_a_cumulative_sum_is_linear_and_bound_by_memory():
    report = meshlens.analyze(lambda x: jnp.cumsum(x, 1), jax.ShapeDtypeStruct((8192, 8192), jnp.float32), ideal=True)
    assert report.step_time_s == pytest.approx(2 * 4 * 8192**2 / 3352e9)


@pytest.mark.parametrize(
    ("dtype", "precision", "rate"),
    [("float32", None, 989e12 / 2), ("float32", "highest", 67e12), ("complex64", None, 989e12 / 2 / 4)],
)
def test_wide_matmuls_run_at_their_own_rates(dtype, precision, rate):
    x = jax.ShapeDtypeStruct((8192, 8192), dtype)
    report = meshlens.analyze(lambda a, b: jnp.matmul(a, b, precision=precision), x, x, ideal=True)
    assert report.step_time_s == pytest.approx(2 * 8192**3 / rate)
