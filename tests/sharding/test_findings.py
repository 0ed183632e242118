"""Each finding on a program that has the fault, and its absence once the advice is followed."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.lax import with_sharding_constraint as constrain
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import meshlens
from meshlens.roofline.findings.checks import regrouped, with_findings
from meshlens.roofline.formulas.step import formula_ledger
from meshlens.roofline.ledger import Listed, Strided
from meshlens.roofline.report import build_report
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models.load import load_model
from meshlens.sharding.compiler.compiling import compile_step

pytestmark = pytest.mark.compiler


def on(**sizes):
    """A maker of abstract arrays on a mesh."""
    mesh = AbstractMesh(tuple(sizes.values()), tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))

    def array(shape, *spec, dtype=jnp.float32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P(*spec)))

    return array


def only(report, kind, function, text):
    """The report's one finding, which must point at the line of `function` that holds `text`."""
    assert [finding.kind for finding in report.findings] == [kind]
    lines, first = inspect.getsourcelines(function)
    number = first + next(at for at, line in enumerate(lines) if text in line)
    assert report.findings[0].where == f"{__file__}:{number}"
    return report.findings[0]


def traffic(report):
    return [(each.kind, each.bytes, each.count) for each in report.ledger.collectives]


def test_a_split_contraction_is_one_reduce_scatter():
    array = on(x=4)
    report = meshlens.analyze(
        lambda a, b: constrain(a @ b, P("x")), array((1024, 512), None, "x"), array((512, 256), "x")
    )
    assert traffic(report) == [("reduce-scatter", 2**20, 1)]
    assert report.ledger.sent_bytes() == {("x",): 786_432}
    assert not report.findings


def test_an_fft_of_split_rows_gathers_them_where_the_compiler_cannot_split_it():
    def transform(x):
        return constrain(jnp.fft.fft(x), P("x"))

    rows = on(x=4)((1024, 256), "x", dtype=jnp.complex64)
    report = meshlens.analyze(transform, rows)
    if " all-gather(" in compile_step(transform, [rows]).text:
        finding = only(report, "gather-then-slice", transform, "fft")
        assert traffic(report) == [("all-gather", 2 * 2**20, 1)]
        assert finding.axes == ("x",) and "fft" in finding.message and finding.cost_s > 0
    else:
        assert not report.findings and not traffic(report)
    assert not meshlens.analyze(jax.shard_map(jnp.fft.fft, in_specs=P("x"), out_specs=P("x")), rows).findings


def test_a_scan_over_sharded_layers_gathers_them_all_to_use_one():
    def layers(x, weights):
        return jax.lax.scan(lambda x, w: (constrain(x @ w, P("x")), None), x, weights)[0]

    array = on(x=4)
    report = meshlens.analyze(layers, array((4096, 1024), "x"), array((8, 1024, 1024), "x"))
    assert "f32[8,1024,1024]" in only(report, "gather-then-slice", layers, "scan").message
    assert not meshlens.analyze(layers, array((4096, 1024), "x"), array((8, 1024, 1024), None, "x")).findings


def reshard(x):
    return constrain(x, P(None, ("x", "y"), None))


def test_involuntary_rematerialization_has_the_users_line():
    report = meshlens.analyze(reshard, on(x=4, y=2)((16, 16, 16), "y", None, "x"))
    finding = only(report, "involuntary-rematerialization", reshard, "constrain")
    assert finding.axes == ("x", "y") and "f32[16,16,16]" in finding.message and finding.cost_s > 0


def test_a_dump_has_no_warning_but_shows_the_same_gather(tmp_path):
    (tmp_path / "module.hlo").write_text(compile_step(reshard, [on(x=4, y=2)((16, 16, 16), "y", None, "x")]).text)
    report = meshlens.analyze_file(tmp_path / "module.hlo", mesh="x=4,y=2")
    assert only(report, "gather-then-slice", reshard, "constrain").axes == ("x", "y")


def gradient(w, x):
    return jax.grad(lambda w: jnp.sum(jnp.tanh(x @ w)))(w)


def accumulate(w, xs):
    return jax.lax.scan(lambda total, x: (total + gradient(w, x), None), jnp.zeros_like(w), xs)[0]


def test_a_plain_sum_over_microbatches_is_reduced_once_as_xla_does():
    array = on(data=4)
    report = meshlens.analyze(accumulate, array((256, 256)), array((8, 64, 256), None, "data"))
    assert traffic(report) == [("all-reduce", 262_144, 1)] and not report.findings


def test_the_reduction_is_found_inside_a_scan_over_layers():
    def loss(weights, x):
        return jnp.sum(jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, weights)[0])

    def step(weights, xs):
        return jax.lax.scan(lambda g, x: (g + jax.grad(loss)(weights, x) / 4, None), jnp.zeros_like(weights), xs)[0]

    array = on(data=4)
    report = meshlens.analyze(step, array((3, 2048, 2048)), array((4, 64, 2048), None, "data"))
    finding = only(report, "reduction-in-loop", loss, "tanh")
    assert "loop's 4 iterations" in finding.message and finding.axes == ("data",)
    assert 0 < finding.cost_s <= 3 / 4 * 12 * report.price.collective_s[0] * 1.1

    def once(weights, xs):
        return jax.vmap(step, (None, 1), spmd_axis_name="data")(weights, xs).sum(0)

    mended = meshlens.analyze(once, array((3, 2048, 2048)), array((4, 4, 16, 2048), None, "data"))
    assert traffic(mended) == [("all-reduce", 3 * 2048 * 2048 * 4, 1)] and not mended.findings


def test_a_reduction_that_the_next_iteration_needs_stays():
    def descend(w, xs):
        return jax.lax.scan(lambda w, x: (w - gradient(w, x), None), w, xs)[0]

    array = on(data=4)
    report = meshlens.analyze(descend, array((256, 256)), array((8, 64, 256), None, "data"))
    assert traffic(report) == [("all-reduce", 262_144, 8)] and not report.findings


def test_a_reshape_across_half_an_axis():
    report = meshlens.analyze(lambda x: constrain(x.reshape(2, 4, 2048), P(None, "x")), on(x=4)((8, 2048), "x"))
    found = {each.kind: (each.groups.size, each.bytes, each.axes) for each in report.ledger.collectives}
    assert found == {"all-to-all": (2, 16_384, ("x",)), "collective-permute": (2, 16_384, ("x",))}
    assert not report.findings


def test_a_vmapped_shuffle_needs_no_collective():
    array = on(x=8)
    shuffle = jax.vmap(lambda rows, order: rows[order])
    report = meshlens.analyze(shuffle, array((24, 4096, 16), "x"), array((24, 4096), "x", dtype=jnp.int32))
    assert not traffic(report) and not report.findings


def project(x, w):
    return x @ w


def test_large_replicated_weights():
    array = on(data=8)
    batch = array((65536, 32768), "data", dtype=jnp.bfloat16)
    report = meshlens.analyze(project, batch, array((32768, 32768), dtype=jnp.bfloat16))
    finding = only(report, "replicated-weights", project, "@")
    assert finding.axes == ("data",) and "2.15 GB (w)" in finding.message and "1.88 GB" in finding.message
    assert not meshlens.analyze(project, batch, array((32768, 1024), dtype=jnp.bfloat16)).findings


def test_the_input_of_tensor_parallel_layers_is_no_weight_but_a_table_is():
    def layers(x, ups, downs):
        return jax.lax.scan(lambda x, pair: (x + (2 * x) @ pair[0] @ pair[1], None), x, (ups, downs))[0]

    def embedded(table, tokens, *weights):
        return layers(table[tokens], *weights)

    array = on(model=8)
    large, weights = (
        array((65536, 8192)),
        [array((2, 8192, 8192), None, None, "model"), array((2, 8192, 8192), None, "model")],
    )
    assert not meshlens.analyze(layers, large, *weights).findings
    report = meshlens.analyze(embedded, large, array((4096,), dtype=jnp.int32), *weights)
    assert "(table)" in only(report, "replicated-weights", embedded, "table[tokens]").message


def test_repeated_compute_names_the_idle_axis():
    array = on(data=4, model=2)
    report = meshlens.analyze(project, array((16384, 4096), "data"), array((4096, 4096)))
    finding = only(report, "repeated-compute", project, "@")
    assert finding.axes == ("model",)
    assert finding.cost_s == pytest.approx(report.step_time_s / 2, rel=0.05)
    assert not meshlens.analyze(project, array((16384, 4096), "data"), array((4096, 4096), None, "model")).findings


def mlp(x, up, down):
    return constrain(jax.nn.relu(x @ up) @ down, P("data"))


def mlp_arguments(array):
    shapes = [((65536, 8192), "data"), ((8192, 32768), None, "model"), ((32768, 8192), "model")]
    return [array(*each, dtype=jnp.bfloat16) for each in shapes]


def test_an_axis_that_crosses_nodes_for_nothing():
    outer, inner = (meshlens.analyze(mlp, *mlp_arguments(a)) for a in (on(model=8, data=8), on(data=8, model=8)))
    finding = only(outer, "axis-order", mlp, "relu")
    assert finding.axes == ("model",) and "(data, model)" in finding.message
    assert finding.cost_s == pytest.approx(outer.step_time_s - inner.step_time_s)
    assert not inner.findings
    assert not meshlens.analyze(mlp, *mlp_arguments(on(model=8, data=8)), cluster="gb200").findings


def test_many_small_collectives():
    def normalize(x):
        return jax.lax.fori_loop(0, 200, lambda _, x: x / jnp.sum(x, axis=0), x)

    finding = only(meshlens.analyze(normalize, on(x=8)((64, 128), "x")), "latency-bound", normalize, "fori_loop")
    assert finding.message.startswith("200 collectives") and "512 B" in finding.message


def test_f32_traffic_in_a_bf16_program():
    def wide(x, up, down):
        return constrain(jnp.dot(jax.nn.relu(x @ up), down, preferred_element_type=jnp.float32), P("data"))

    arguments = mlp_arguments(on(data=1, model=8))
    report = meshlens.analyze(wide, *arguments)
    finding = only(report, "f32-traffic", wide, "preferred")
    assert finding.cost_s == pytest.approx(report.price.collective_s[0] / 2, rel=0.1)
    assert not meshlens.analyze(mlp, *(each.update(dtype=jnp.float32) for each in arguments)).findings


def formula_findings(model, text, batch=1024):
    job, layout = Job(load_model(model), batch, 4096), Layout.of(text)
    return with_findings(build_report(formula_ledger(job, layout), "h100", job=job, layout=layout)).findings


def test_formula_ledgers_get_findings_too():
    assert not formula_findings("llama3-70b", "fsdp=32,tp=8,microbatch=8,remat=full")
    (order,) = formula_findings("llama3-70b", "fsdp=32,tp=8,microbatch=8,remat=full,order=tp+fsdp")
    assert order.kind == "axis-order" and order.axes == ("tp",) and "order=fsdp+tp" in order.message
    (state,) = formula_findings("llama3-8b", "dp=8,remat=full")
    assert state.kind == "replicated-weights" and "zero=1" in state.message
    assert not formula_findings("llama3-8b", "dp=8,zero=1,remat=full")


@given(st.lists(st.integers(1, 4), min_size=2, max_size=4), st.data())
def test_groups_keep_their_place_in_a_reordered_mesh(sizes, data):
    old = dict(zip("abcd", sizes, strict=False))
    new = {axis: old[axis] for axis in data.draw(st.permutations(list(old)))}
    axis = data.draw(st.sampled_from(list(old)))

    def along(mesh):
        ids = np.moveaxis(np.arange(np.prod(sizes)).reshape(tuple(mesh.values())), list(mesh).index(axis), -1)
        return Listed(tuple(map(tuple, ids.reshape(-1, mesh[axis]).tolist())))

    def strided(mesh):
        group = along(mesh).ids[0]
        return Strided(((len(group), group[1]),) if len(group) > 1 else ())

    assert set(regrouped(along(old), old, new).ids) == set(along(new).ids)
    assert regrouped(strided(old), old, new) == strided(new)
