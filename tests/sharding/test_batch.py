import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshlens.roofline.errors import InputError
from meshlens.roofline.formulas.step import formula_ledger
from meshlens.roofline.ledger import Collective, Kernel, Ledger, Listed, Replicated, Strided, Suspect
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import Model
from meshlens.sharding.compiler import batch, cache
from meshlens.sharding.compiler import tasks as local
from meshlens.sharding.compiler.batch import cache_key, compile_layouts, layout_hlo
from meshlens.sharding.compiler.cache import Cache
from meshlens.sharding.compiler.workers import POOL
from meshlens.sharding.compiler.xla_cost import compare_with_xla

MODEL = Model(layers=4, d_model=256, d_ff=512, heads=4, kv_heads=2, head_dim=64, vocab=512)
JOB = Job(MODEL, 8, 128)
LAYOUT = Layout.of("fsdp=4,tp=2")

LEDGER = Ledger(
    source="host",
    mesh={"y": 2, "x": 2},
    kernels=(Kernel(name="dot", bytes=2**60 + 1, flops=0.1, shape=(1, 2, 3, 4), where="é.py:1"),),
    collectives=(
        Collective(
            name="a", kind="all-gather", bytes=8, groups=Strided(((2, 1),)), suspect=Suspect("k", "", 0.5, ("x",))
        ),
        Collective(name="b", kind="all-reduce", bytes=8, groups=Listed(((0,), (1, 2, 3)))),
    ),
    memory={"weights": 12},
    replicated=(Replicated("w", 4, ("y",)),),
)


@pytest.fixture(scope="module")
def compiled():
    (result,) = compile_layouts(JOB, [LAYOUT])
    return result


def test_an_entry_reads_back_as_it_was(tmp_path):
    Cache(tmp_path).put("key", LEDGER)
    assert Cache(tmp_path).get("key") == LEDGER and list(Cache(tmp_path).get("key").mesh) == ["y", "x"]
    assert Cache(tmp_path).get("other") is None


@given(st.integers(0, 10_000), st.integers(0, 20), st.binary(max_size=3))
def test_a_damaged_entry_is_a_miss_and_never_another_ledger(tmp_path_factory, at, length, junk):
    store = Cache(tmp_path_factory.mktemp("damaged"))
    store.put("key", LEDGER)
    (path,) = store.folder.rglob("*.json")
    whole = path.read_bytes()
    at %= len(whole)
    path.write_bytes(whole[:at] + junk + whole[at + length :])
    assert store.get("key") in (None, LEDGER)
    path.write_bytes(whole[:at])
    assert store.get("key") is None


def test_writers_and_readers_can_share_a_cache(tmp_path):
    def write_and_read(_):
        Cache(tmp_path).put("key", LEDGER)
        return Cache(tmp_path).get("key")

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(write_and_read, range(40))) == [LEDGER] * 40
    assert len(list((tmp_path / "ledgers").iterdir())) == 1


def test_a_cache_that_cannot_be_written_is_only_slower(tmp_path):
    (tmp_path / "file").write_text("")
    store = Cache(tmp_path / "file" / "cache")
    store.put("key", LEDGER)
    assert store.get("key") is None


def test_a_full_cache_drops_the_entries_unused_for_longest(tmp_path):
    for age, key in enumerate("cba"):
        Cache(tmp_path).put(key, LEDGER)
        os.utime(path := tmp_path / "ledgers" / f"{key}.json", (1000 - age, 1000 - age))
    store = Cache(tmp_path, limit_bytes=3 * path.stat().st_size)
    assert store.get("a") == LEDGER  # the oldest is used again
    store.put("d", LEDGER)
    assert [key for key in "abcd" if store.get(key)] == ["a", "c", "d"]


def test_the_fingerprint_follows_our_code_where_a_wheel_puts_it(tmp_path):
    root, ignore = Path(__file__).parents[2], shutil.ignore_patterns("__pycache__", "vendor", "*.csv")
    shutil.copytree(root / "meshlens", tmp_path / "meshlens", symlinks=True, ignore=ignore)
    for package in ("roofline", "sharding"):
        (tmp_path / "meshlens" / package).unlink(missing_ok=True)
        shutil.copytree(root / package, tmp_path / "meshlens" / package, ignore=ignore)
    code = (
        "from meshlens.sharding.compiler import cache\n"
        "print(cache.fingerprint())\n"
        "open('meshlens/roofline/ledger.py', 'a').write('# changed')\n"
        "print(cache.fingerprint.__wrapped__())"
    )
    before, after = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).split()
    assert before == cache.fingerprint() != after


def test_the_key_follows_what_shapes_the_program(monkeypatch):
    jobs = [
        JOB,
        replace(JOB, seq_len=256),
        replace(JOB, precision="fp16"),
        replace(JOB, model=replace(MODEL, tied=True)),
    ]
    keys = [cache_key(job, layout, None) for job in jobs for layout in (LAYOUT, replace(LAYOUT, remat="full"))]
    assert cache_key(replace(JOB, model=replace(MODEL, name="renamed")), LAYOUT, None) == keys[0]
    monkeypatch.setattr(cache, "fingerprint", lambda: "another version")
    assert len({*keys, cache_key(JOB, LAYOUT, None)}) == 9


@pytest.mark.compiler
def test_a_compiled_layout_counts_what_the_formulas_count(compiled):
    assert compiled.failure is None and compiled.ledger.source == "host"
    assert compiled.ledger.flops("matmul") == pytest.approx(formula_ledger(JOB, LAYOUT).flops("matmul"), rel=0.005)
    assert not any(each.suspect for each in (*compiled.ledger.kernels, *compiled.ledger.collectives))
    assert "num_partitions=8" in layout_hlo(JOB, LAYOUT)


def test_other_hardware_and_runtime_settings_reuse_the_compile(compiled):
    layouts = [LAYOUT, replace(LAYOUT, offload="optimizer"), Layout.of("tp=3")]
    same, offloaded, invalid = compile_layouts(JOB, layouts, cluster="b200")
    assert same.cached and same.ledger == compiled.ledger
    assert offloaded.cached and offloaded.ledger.host_bytes == compiled.ledger.memory["optimizer"] > 0
    assert invalid.ledger is None and "tp" in invalid.failure and "\n" not in invalid.failure


def test_a_cached_sweep_imports_no_jax(compiled):
    code = (
        "import sys\nfrom meshlens import Layout, Model\nfrom meshlens.roofline.workload.job import Job\n"
        "from meshlens.sharding.compiler.batch import compile_layouts\n"
        f"print([result.cached for result in compile_layouts({JOB!r}, [{LAYOUT!r}])], 'jax' in sys.modules)"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert run.stdout == "[True] False\n", run.stderr


@pytest.fixture
def stand_in(tmp_path, monkeypatch):
    """In place of the compiler: crashes on dp=2, hangs on dp=4, and otherwise gives its process's id."""
    (tmp_path / "stand_in.py").write_text(
        "import os, time\nfrom roofline.ledger import Ledger\n"
        "def ledger(job, layout, target):\n"
        "    if layout.dp == 2: os.abort()\n"
        "    if layout.dp == 4: time.sleep(60)\n"
        "    return Ledger(source='host', mesh=layout.mesh, host_bytes=os.getpid())\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "stand_in", raising=False)
    monkeypatch.setattr(batch, "layout_ledger", __import__("stand_in").ledger)
    monkeypatch.setattr(local, "POOL", pool := type(POOL)())
    monkeypatch.setenv("MESHLENS_CACHE", str(tmp_path / "cache"))
    yield
    pool.close()


def test_a_crash_or_a_time_out_costs_one_row(stand_in, tmp_path):
    results = list(compile_layouts(JOB, [Layout(dp=dp) for dp in (2, 4, 8)], workers=1, timeout_s=3, cache=False))
    assert "crashed" in results[0].failure and "took over 3 s" in results[1].failure
    assert results[2].ledger.mesh["dp"] == 8 and not (tmp_path / "cache").exists()


def test_a_dict_keeps_ledgers_in_place_of_the_disk(stand_in, tmp_path):
    held = {}
    runs = [next(compile_layouts(JOB, [Layout(dp=8)], cache=held)) for _ in range(2)]
    assert [run.cached for run in runs] == [False, True] and not (tmp_path / "cache").exists()


def test_an_interrupt_keeps_what_is_finished_and_leaves_no_process(stand_in):
    results = compile_layouts(JOB, [Layout(dp=dp) for dp in (1, 4, 8)], workers=1)
    worker = next(results).ledger.host_bytes
    with pytest.raises(KeyboardInterrupt):
        results.throw(KeyboardInterrupt)
    local.POOL.close()  # as at exit
    with pytest.raises(ProcessLookupError):
        os.kill(worker, 0)
    again = compile_layouts(JOB, [Layout(dp=1), Layout(dp=8)])
    assert [result.cached for result in again] == [True, False]


def test_dask_gives_the_same_ledger(compiled, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setenv("MESHLENS_CACHE", str(tmp_path))
    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **loopback) as cluster:
        (result,) = compile_layouts(JOB, [LAYOUT], scheduler=cluster.scheduler_address)
        (late,) = compile_layouts(JOB, [Layout.of("dp=8")], scheduler=cluster.scheduler_address, timeout_s=0.01)
    assert result.ledger == compiled.ledger and not result.cached and "took over" in late.failure
    assert json.loads(next(tmp_path.rglob("*.json")).read_text())["ledger"]


def test_an_address_that_dask_cannot_use():
    pytest.importorskip("distributed")
    with pytest.raises(InputError, match="Cannot reach a Dask scheduler"):
        list(compile_layouts(JOB, [LAYOUT], cache=False, scheduler="nonsense://"))


@pytest.mark.compiler
def test_xlas_own_analysis_misses_the_loops_and_agrees_on_the_arguments():
    rows = {row.quantity: row for row in compare_with_xla(JOB, LAYOUT)}
    whole, once, arguments = rows["FLOPs a step"], rows["FLOPs, each loop once"], rows["memory: arguments"]
    assert whole.ours > 4 * whole.xla and "loop" in whole.reason
    assert once.ours == pytest.approx(once.xla, rel=0.2)
    assert arguments.ours == pytest.approx(arguments.xla, rel=0.001) and arguments.reason == "They agree."


def test_xlas_own_analysis_has_a_device_limit():
    with pytest.raises(InputError, match="at most 2,048, not 4,096"):
        compare_with_xla(replace(JOB, batch=4096), Layout(dp=4096))
