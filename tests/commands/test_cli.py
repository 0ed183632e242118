"""The commands as processes: how they start, and every way that they end."""

import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from meshlens import cli

ROOT = Path(__file__).parents[2]


def start(*argv, env=(), **streams):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    command, environment = [sys.executable, *argv], os.environ | dict(env)
    return subprocess.Popen(command, cwd=ROOT, env=environment, text=True, **streams)


def test_help_lists_every_command(meshlens):
    assert all(name in meshlens("--help").words for name in cli.COMMANDS)
    assert meshlens("").out == meshlens("help").out == meshlens("-h").out
    assert meshlens("--version").out.startswith("meshlens ")


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_each_command_has_help(meshlens, command):
    text = meshlens(f"{command} --help").out
    assert text.startswith(f"Usage: meshlens {command} ") and "--format=table|json|csv" in text


@pytest.mark.parametrize("command", ["sweep", "explain", "book", "diff"])
def test_the_reference_names_every_flag(meshlens, command):
    reference = (ROOT / "docs" / "commands.md").read_text(encoding="utf-8")
    flags = re.findall(r"^  (--\w+)", meshlens(f"{command} --help").out, re.M)
    assert flags and [flag for flag in flags if f"`{flag}" not in reference] == []


def test_a_command_that_is_misspelt_or_missing(meshlens):
    assert "Did you mean 'sweep'?" in meshlens("swep").refusal
    assert "meshlens sweep --gpus=8" in meshlens("--gpus=8").refusal


def test_a_bug_is_not_taken_for_a_regression(meshlens, monkeypatch):
    monkeypatch.setattr("meshlens.commands.diff.load_saved", lambda path: 1 / 0)
    ran = meshlens("diff old new")
    assert ran.status == 70 and "ZeroDivisionError" in ran.err


def test_a_formula_sweep_loads_no_heavy_library(tiny):
    process = start("-X", "importtime", "-m", "experiments.mesh_sweep", *tiny.split(), "--gpus=4", "--compile=0")
    out, err = process.communicate(timeout=120)
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in err.splitlines()}
    assert process.returncode == 0 and "Recommendation" in out and "numpy" in loaded
    assert not loaded & {"jax", "jaxlib", "flax", "matplotlib", "scipy", "huggingface_hub", "distributed"}


def test_a_closed_pipe_is_quiet_and_the_files_are_still_written(tiny, tmp_path):
    argv = [*tiny.split(), "--layout=dp=2", "--compile=0", f"--trace={tmp_path}/trace.json"]
    process = start("-m", "experiments.explain", *argv)
    process.stdout.close()
    with process:
        assert process.stderr.read() == f"Wrote {tmp_path}/trace.json\n"
    assert process.returncode == 141 and (tmp_path / "trace.json").stat().st_size


def test_a_terminal_without_unicode(tiny):
    argv = ["-m", "meshlens.cli", "explain", *tiny.split(), "--layout=dp=2", "--compile=0"]
    out, err = start(*argv, env={"PYTHONIOENCODING": "ascii"}).communicate(timeout=120)
    assert "Step time" in out and err == ""


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the workers through /proc")
def test_ctrl_c_stops_the_workers(tiny):
    process = start("-m", "meshlens.cli", "sweep", *tiny.split(), "--gpus=8", "--no_cache")
    workers, deadline = [], time.monotonic() + 120
    while not workers and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
        workers = [
            pid for task in Path(f"/proc/{process.pid}/task").glob("*/children") for pid in task.read_text().split()
        ]
    process.send_signal(signal.SIGINT)
    out, err = process.communicate(timeout=120)
    assert (process.returncode, out) == (130, "") and "interrupted" in err and "Traceback" not in err
    assert workers and not any(Path(f"/proc/{pid}").exists() for pid in workers)
