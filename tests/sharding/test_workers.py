import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from meshlens.roofline.errors import InputError
from meshlens.roofline.units import parse_count
from meshlens.roofline.workload.job import Job
from meshlens.roofline.workload.layout import Layout
from meshlens.roofline.workload.models import Model
from meshlens.sharding.compiler.compiling import layout_ledger
from meshlens.sharding.compiler.program import CompileError
from meshlens.sharding.compiler.workers import Pool

ROOT = Path(__file__).parents[2]


@pytest.fixture
def call():
    pool = Pool()

    def run(*args, **settings):
        with pool.borrow() as worker:
            return worker.call(*args, **settings)

    yield run
    pool.close()


def test_a_worker_is_reused_and_survives_errors_and_prints(call):
    first = call(os.getpid)
    with pytest.raises(InputError, match="gpus must be a number"):
        call(parse_count, "many", "gpus")
    with pytest.raises(CompileError, match="ValueError: invalid literal"):
        call(int, "many")
    assert call(os.write, 1, b"noise") == 5
    assert call(os.getpid) == first != os.getpid()


def test_a_crash_or_a_time_out_costs_one_call(call):
    with pytest.raises(CompileError, match=r"crashed \(Abort"):
        call(os.abort)
    with pytest.raises(CompileError, match=r"took over 0\.2 s"):
        call(time.sleep, 60, timeout_s=0.2)
    assert call(abs, -1) == 1


def test_the_callers_flags_do_not_reach_the_compiler(call, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_dump_to=elsewhere")
    assert call(os.getenv, "XLA_FLAGS") is None


def test_a_projects_own_modules_do_not_hide_ours(call, tmp_path, monkeypatch):
    for name in ("sharding.py", "roofline.py", "experiments/__init__.py"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("raise SystemExit('the project was imported')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    job = Job(Model(layers=1, d_model=64, d_ff=64, heads=1, kv_heads=1, head_dim=64, vocab=64), 2, 64)
    assert call(layout_ledger, job, Layout(dp=2), None).mesh["dp"] == 2


def running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_a_busy_worker_ends_with_its_parent(ending, tmp_path):
    script = tmp_path / "unguarded.py"
    script.write_text(
        "import os, signal, time\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from sharding.compiler.workers import run_in_worker\n"
        "print(run_in_worker(os.getpid), flush=True)\n"
        "run_in_worker(time.sleep, 60)\n"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, env=environment) as parent:
        worker = int(parent.stdout.readline())
        time.sleep(0.2)
        assert running(worker)
        parent.send_signal(ending)
    deadline = time.monotonic() + 20
    while running(worker) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not running(worker)
    assert list(tmp_path.iterdir()) == [script]
