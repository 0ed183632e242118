"""`meshlens.shard`: what it finds, and that what it finds runs."""

import functools
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import meshlens
from meshlens import InputError
from meshlens.commands.programs import ranked
from meshlens.roofline.ledger import Kernel, Ledger, Unknown
from meshlens.roofline.target import Target
from tests.sharding.search import steps

pytestmark = pytest.mark.compiler
ROOT = Path(__file__).parents[2]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def devices_as(shape):
    grid = np.array(jax.devices()).reshape(tuple(shape.values()))
    return Mesh(grid, tuple(shape), axis_types=(AxisType.Auto,) * len(shape))


def abstract(kind=AxisType.Auto, **shape):
    return AbstractMesh(tuple(shape.values()), tuple(shape), axis_types=(kind,) * len(shape))


def assert_close(given, expected):
    assert jax.tree.structure(given) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(given), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-3, atol=2e-4)


def mlp_step(params, x):
    def loss(params):
        hidden = jax.nn.relu(x @ params["up"])
        return jnp.square(hidden @ params["down"] - x).astype(jnp.float32).mean()

    return jax.tree.map(lambda weight, gradient: weight - gradient, params, jax.grad(loss)(params))


def mlp(rows=65536, width=4096, hidden=16384, mesh=None, up=(), down=(), x=()):
    def array(spec, *shape):
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=mesh and NamedSharding(mesh, P(*spec)))

    params = {"up": array(up, width, hidden), "down": array(down, hidden, width)}
    return jax.jit(mlp_step, donate_argnums=0), params, array(x, rows, width)


@pytest.mark.parametrize(
    ("make", "mesh"),
    [
        (steps.recurrent, "a=4,b=2"),
        slow(steps.decoder, None),
        slow(functools.partial(steps.decoder, jax.nn.dot_product_attention, 1), "a=2,b=2,c=2"),
        slow(steps.ragged_mixture, None),
        slow(steps.convnet, "a=2,b=4"),
    ],
)
def test_the_applied_step_gives_one_devices_loss_and_gradients(make, mesh):
    step, args = make()
    found = meshlens.shard(step, *args, gpus=8, mesh=mesh, ideal=True)  # with latency, a toy is hardly split
    assert not found.graph.unknown and not found.failures
    sharded, shardings = found.apply(devices_as(found.mesh))
    placed = jax.device_put(args, shardings)
    assert any(not leaf.is_fully_replicated for leaf in jax.tree.leaves(placed))
    params, state, loss = sharded(*placed)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(placed[:2]))
    assert all(jax.tree.leaves(jax.tree.map(lambda x, s: x.sharding.is_equivalent_to(s, x.ndim), params, shardings[0])))
    assert_close((params, state, loss), step(*args))


def test_many_rows_are_split_by_data_and_the_report_is_that_of_the_applied_step():
    step, *args = mlp(rows=2**20)
    found = meshlens.shard(step, *args, gpus=8)
    assert found.specs["x"] == P(next(iter(found.mesh)), None) and len(found.mesh) == 1
    assert found.report.flops["matmul"] == 5 * 2 * 2**20 * 4096 * 16384 / 8
    sharded, _ = found.apply(abstract(**found.mesh))
    again = meshlens.analyze(sharded, *args)
    assert (again.step_time_s, again.memory_bytes) == (found.report.step_time_s, found.report.memory_bytes)
    document = json.loads(json.dumps(found.to_dict()))
    assert document["reports"][0]["sharding"]["arguments"][2]["path"] == "x"
    with pytest.raises(InputError, match=r"another mesh.*jax.make_mesh\(\(8,\)"):
        found.apply(abstract(data=8))


def test_few_rows_and_wide_weights_get_megatrons_split():
    found = meshlens.shard(*mlp(rows=512, width=8192, hidden=131072), gpus=8)
    assert found.mesh == {"tp": 8}
    assert (found.specs["params['up']"], found.specs["params['down']"]) == (P(None, "tp"), P("tp", None))


@pytest.mark.parametrize("kind", [AxisType.Auto, slow(AxisType.Explicit)])
def test_a_sharded_step_is_the_baseline(kind):
    own = mlp(mesh=abstract(kind, model=16), up=(None, "model") if kind == AxisType.Auto else ())
    found = meshlens.shard(*own)
    ratio = meshlens.analyze(*own).step_time_s / found.report.step_time_s
    assert found.report.gpus == 16 and ratio > 1.2
    assert f"Yours is {ratio:.3g} times slower, because" in " ".join(str(found).split())


@pytest.mark.slow
def test_a_step_that_is_best_as_it_is_stays():
    step, *args = mlp(512, 8192, 131072, abstract(model=8), up=(None, "model"), down=("model",))
    found = meshlens.shard(step, *args)
    assert found.report is found.baseline and "Keep your sharding" in str(found)
    assert found.apply(devices_as({"model": 8}))[1][0]["down"].spec == P("model")


@pytest.mark.slow
def test_a_pin_holds_for_the_weight_and_its_optimizer_state():
    step, args = steps.recurrent()
    pins = {"params['state']": P(None, ("model", "data")), "*['input']": P("data")}
    found = meshlens.shard(step, *args, mesh={"data": 2, "model": 4}, pin=pins)
    assert found.specs["state[0].trace['state']"] == found.specs["params['state']"] == P(None, ("model", "data"))
    assert found.specs["params['input']"] == P("data", None)
    sharded, shardings = found.apply(devices_as(found.mesh))
    assert_close(sharded(*jax.device_put(args, shardings)), step(*args))


@pytest.mark.slow
def test_a_shard_map_is_kept_and_an_unknown_operation_is_named():
    mesh = devices_as({"data": 2, "model": 4})

    def step(w, x):
        centre = jax.shard_map(lambda y: y - y.mean(), mesh=mesh, in_specs=P("model"), out_specs=P("model"))
        return centre(x @ w) @ w.T

    def doubled(w, x):
        return jax.pure_callback(lambda y: y * 2, x, x @ w) @ w

    args = tuple(steps.arrays(w=(16, 16), x=(8, 16)).values())
    found = meshlens.shard(step, *args)
    assert found.mesh == {"data": 2, "model": 4}
    sharded, shardings = found.step.sharded(next(a.sharding for a in found.attempts if a.sharding), mesh)
    assert_close(sharded(*jax.device_put(args, shardings)), jax.jit(step)(*args))
    with pytest.raises(InputError, match="shard_map on the mesh data=2,model=4"):
        meshlens.shard(step, *args, gpus=16)
    assert "No sharding rule is known for pure_callback at" in str(meshlens.shard(doubled, *args))


@pytest.mark.slow
def test_when_nothing_fits_it_says_how_many_gpus_would():
    # The weights alone are 2 × 65,536 × 1,048,576 × 2 bytes = 275 GB, or 137 GB on each of two GPUs.
    found = meshlens.shard(*mlp(rows=1024, width=65536, hidden=1048576), gpus=2, strict=True)
    text = " ".join(str(found).split())
    assert found.exit_status == 1 and "Nothing fits" in text and "params 137 GB" in text
    assert found.enough.report.fits and f"{found.enough.report.gpus} GPUs would do" in text
    assert found.enough.report.gpus in (8, 16)


@pytest.mark.slow
def test_an_nnx_step_updates_its_variables_in_place():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.first, self.norm = nnx.Linear(16, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs)
            self.dropout, self.tied = nnx.Dropout(0.1, rngs=rngs), self.first

        def __call__(self, x):
            return self.tied(self.dropout(self.norm(self.first(x))))

    @nnx.jit(donate_argnums=(0, 1))
    def step(model, optimizer, x):
        loss, gradients = nnx.value_and_grad(lambda model: jnp.square(model(x)).mean())(model)
        optimizer.update(model, gradients)
        return loss

    def start():
        model = Model(nnx.Rngs(0))
        return model, nnx.Optimizer(model, steps.OPTIMIZER, wrt=nnx.Param), steps.arrays(x=(32, 16))["x"]

    found, alone = meshlens.shard(step, *start(), ideal=True), start()
    assert "model.first.kernel" in found.specs and found.graph.inputs[0].donated
    sharded, shardings = found.apply(devices_as(found.mesh))
    placed = jax.device_put(start(), shardings)
    assert_close([sharded(*placed), sharded(*placed)], [step(*alone), step(*alone)])
    assert_close(nnx.state(placed[0].norm), nnx.state(alone[0].norm))


@pytest.mark.slow
def test_an_equinox_step_keeps_what_is_not_an_array():
    eqx = pytest.importorskip("equinox")

    @eqx.filter_jit
    def step(model, x):
        loss, gradients = eqx.filter_value_and_grad(lambda model: jnp.square(jax.vmap(model)(x)).mean())(model)
        return eqx.apply_updates(model, gradients), loss

    args = eqx.nn.MLP(16, 8, 32, 3, key=jax.random.key(0)), steps.arrays(x=(32, 16))["x"]
    found = meshlens.shard(step, *args, ideal=True)
    sharded, shardings = found.apply(devices_as(found.mesh))
    model, loss = sharded(*eqx.filter_shard(args, shardings))
    assert model.activation is args[0].activation
    assert_close(eqx.filter((model, loss), eqx.is_array), eqx.filter(step(*args), eqx.is_array))


@pytest.mark.slow
def test_static_arguments_python_numbers_and_repeated_layers():
    @functools.partial(jax.jit, static_argnums=3)
    def step(layers, state, x, activation, rate):
        def loss(layers):
            return functools.reduce(lambda x, w: getattr(jax.nn, activation)(x @ w["up"]) @ w["down"], layers, x).sum()

        updates, state = optax.adam(rate).update(jax.grad(loss)(layers), state)
        return optax.apply_updates(layers, updates), state

    layers = [steps.arrays(up=(16, 64), down=(64, 16))] * 3
    args = layers, optax.adam(0.1).init(layers), steps.arrays(x=(4, 16))["x"], "gelu", 0.1
    found = meshlens.shard(step, *args, ideal=True)
    assert "layers[*]['up']" in str(found) and "state[0].mu is sharded as layers is" in str(found)
    sharded, _ = found.apply(devices_as(found.mesh))
    assert_close(sharded(*args[:4], 0.2)[1], step(*args[:4], 0.2)[1])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gpus": 0}, "more than zero"),
        ({"gpus": 8, "mesh": "a=2,b=2"}, "4 devices"),
        ({"pin": {"x": P("a")}}, "give `mesh` too"),
        ({"mesh": "a=8", "pin": {"y": P("a")}}, "Unknown argument to pin 'y'"),
        ({"mesh": "a=8", "pin": {"x": P("b")}}, "Unknown mesh axis"),
        ({"mesh": "a=3", "pin": {"x": P("a")}}, "cannot split into 3 parts"),
        ({"mesh": "a=8", "pin": "x=a,a"}, "twice"),
        ({"mesh": "a=8", "pin": "x=a,None,None"}, r"shape \[65536, 4096\]"),
        ({"network": True}, "Unknown keyword 'network'"),
    ],
)
def test_bad_input_gets_one_message(settings, message):
    with pytest.raises(InputError, match=message):
        meshlens.shard(*mlp(), **settings)


@pytest.mark.slow
def test_the_command_shards_a_script_and_names_its_lines():
    command = [sys.executable, "-m", "meshlens.cli", "shard", "--gpus=64", "--format=json"]
    done = subprocess.run([*command, "examples/shard_one_device.py"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    best = json.loads(done.stdout)["reports"][0]
    assert best["fits"] and best["mfu"] > 0.3
    lines = (ROOT / "examples/shard_one_device.py").read_text().splitlines()
    for constraint in best["sharding"]["constraints"]:
        line = lines[int(constraint["where"].rpartition(":")[2]) - 1]
        assert any(word in line for word in ("@", "einsum", "[tokens]")), constraint


@pytest.mark.slow
def test_writing_in_what_is_printed_gives_the_price_that_is_reported():
    written = {}

    def at_this_line(array):
        for spec in written.get((sys._getframe(1).f_lineno, array.shape), ()):
            array = jax.lax.with_sharding_constraint(array, P(*(axes or None for axes in spec)))
        return array

    def loss(params, x):
        def layer(x, weights):
            hidden = at_this_line(x @ weights["up"])
            return x + at_this_line(jax.nn.gelu(hidden) @ weights["down"]), None

        return jnp.square(jax.lax.scan(jax.checkpoint(layer), x, params)[0].astype(jnp.float32)).mean()

    def step(params, x):
        return jax.tree.map(jnp.subtract, params, jax.grad(loss)(params, x))

    array = functools.partial(jax.ShapeDtypeStruct, dtype=jnp.bfloat16)
    args = {"up": array((64, 8192, 32768)), "down": array((64, 32768, 8192))}, array((4, 8192, 8192))
    found = meshlens.shard(jax.jit(step, donate_argnums=0), *args, gpus=32)
    on_results = [tried for tried in found.attempts if all(line.on_result for line in tried.sharding.constraints)]
    found = replace(found, attempts=(max(on_results, key=lambda tried: len(tried.sharding.constraints)),))
    written |= {(int(line.where.rpartition(":")[2]), line.shape): line.specs for line in found.constraints}
    assert len(written) == 2
    jax.clear_caches()
    shardings = found.apply(abstract(**found.mesh))[1]
    placed = jax.tree.map(lambda leaf, sharding: leaf.update(sharding=sharding), args, shardings)
    by_hand = meshlens.analyze(jax.jit(step, donate_argnums=0, out_shardings=shardings[0]), *placed)
    assert by_hand.step_time_s == pytest.approx(found.report.step_time_s, rel=0.01)


def test_a_lower_bound_ranks_after_every_known_time_and_a_miss_after_both():
    def ledger(flops, memory=0, unknown=()):
        kernel = Kernel(name="matmul", kind="matmul", flops=flops, bytes=0)
        return Ledger(source="host", mesh={"x": 8}, kernels=(kernel,), memory={"weights": memory}, unknown=unknown)

    ledgers = [ledger(3e15), ledger(4e15), ledger(2e15, unknown=(Unknown("kernel", "opaque"),)), ledger(1e15, 1e12)]
    reports = list(map(Target.of("h100").report, ledgers))
    assert list(map(id, ranked(reports[::-1], lambda report: report))) == list(map(id, reports))
