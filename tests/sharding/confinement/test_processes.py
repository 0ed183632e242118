"""A confined script reaches no other process, and none of its own outlives it. Every server here is the test's own."""

import contextlib
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from tests.sharding.confinement.conftest import QUICK, on

RARER = "timeout", "SIGINT", "supervisor"  # ways for a run to end


@pytest.fixture
def tracker():
    """A port of the real loopback that listens. A connection to it waits there until the test looks."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        yield server


def was_reached(server):
    with contextlib.suppress(BlockingIOError):
        server.recv(99) if server.type == socket.SOCK_DGRAM else server.accept()[0].close()
        return True
    return False


def processes_in(sandbox):
    """Those whose home is the sandbox's, with their parents."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"HOME={sandbox.home}\0".encode() in (folder / "environ").read_bytes():
                found[int(folder.name)] = int((folder / "stat").read_text().rpartition(")")[2].split()[1])
    return found


@on()
def test_only_the_scripts_own_servers_and_processes_can_be_reached(sandbox, tracker):
    with contextlib.ExitStack() as stack:
        statistics = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
        statistics.bind(("127.0.0.1", 0))
        named, abstract = (stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(2))
        named.bind(str(sandbox.home / "daemon"))
        abstract.bind(f"\0{sandbox.root}")
        named.listen(), abstract.listen()
        for server in (statistics, named, abstract):
            server.setblocking(False)
        user = 54321 if "--user" in sandbox.flags else None
        other_job = stack.enter_context(subprocess.Popen(["sleep", "300"], user=user))
        stack.callback(other_job.kill)
        script = """
            import contextlib, os, signal, socket, subprocess, sys, urllib.request
            port, udp_port, pid = map(int, sys.argv[1:4])
            for address in (("127.0.0.1", port), os.environ["HOME"] + "/daemon", "\\0" + sys.argv[4]):
                family = socket.AF_INET if isinstance(address, tuple) else socket.AF_UNIX
                assert socket.socket(family).connect_ex(address), address
            with contextlib.suppress(OSError):
                socket.socket(type=socket.SOCK_DGRAM).sendto(b"1", ("127.0.0.1", udp_port))
            assert urllib.request.urlopen(f"http://127.0.0.1:{port}/log", b"loss=1").status == 200
            with contextlib.suppress(ProcessLookupError): os.kill(pid, signal.SIGKILL)

            own = socket.create_server(("127.0.0.1", 0))
            socket.create_connection(own.getsockname()).send(b"own")
            child = subprocess.Popen(["sleep", "300"])
            child.terminate()
            print(own.accept()[0].recv(9), child.wait(), os.environ["WANDB_MODE"], os.environ["HF_HUB_OFFLINE"])
            """
        ports = tracker.getsockname()[1], statistics.getsockname()[1]
        ending, printed = sandbox.run(script, *ports, other_job.pid, sandbox.root)
        assert printed == "meshlens dropped a POST to 127.0.0.1: the network is off.\nb'own' -15 disabled 1\n"
        assert ending == "finished" and other_job.poll() is None
        assert not any(map(was_reached, (tracker, statistics, named, abstract)))


@on("namespaces as a user")
def test_a_socket_in_a_folder_that_gets_no_overlay_is_hidden_too(sandbox):
    sandbox.write({"../run/mounted/file": ""})
    sandbox.flags.append(f"--mount={sandbox.root}/run/mounted")
    with socket.socket(socket.AF_UNIX) as daemon:
        daemon.bind(str(sandbox.root / "run/daemon"))
        daemon.listen()
        daemon.setblocking(False)
        ending, _ = sandbox.run("import socket; socket.socket(socket.AF_UNIX).connect('../run/daemon')")
        assert "ConnectionRefusedError" in ending and not was_reached(daemon)


@on(*QUICK)
def test_a_script_that_needs_the_network_is_told_the_flag_that_allows_it(sandbox, tracker):
    script = """
        import os, socket, sys
        socket.create_connection(("127.0.0.1", int(sys.argv[1])))
        print(os.environ["WANDB_MODE"], os.environ.get("HF_HUB_OFFLINE"))
        open("DONE", "w").close()
        """
    ending, _ = sandbox.run(script, tracker.getsockname()[1])
    assert ending.endswith("refused. It seems to need the network, which is off. Pass --network to allow it.")
    assert not was_reached(tracker)
    allowed = sandbox.run(script, tracker.getsockname()[1], network=True)
    assert allowed == ("finished", f"disabled {os.environ.get('HF_HUB_OFFLINE')}\n") and was_reached(tracker)


@pytest.mark.trainers
@pytest.mark.parametrize("library", ["requests", "httpx"])
def test_a_report_is_dropped_and_a_download_fails(sandbox, tracker, library, trainer_python):
    script = f"""
        import {library} as http
        url = "http://127.0.0.1:{tracker.getsockname()[1]}"
        print(http.post(url, json={{"loss": 1}}).json())
        http.get(url)
        """
    ending, printed = sandbox.run(script, python=str(trainer_python("levanter")))
    assert "\n{}\n" in printed and ending.startswith("failed Connect") and not was_reached(tracker)


@on(*QUICK)
@pytest.mark.parametrize(
    "cause", ["exit", "SIGKILL", *(pytest.param(cause, marks=pytest.mark.slow) for cause in RARER)]
)
def test_nothing_is_left_however_the_run_ends(sandbox, cause):
    script = """
        import ctypes, os, subprocess, sys, tempfile, time
        subprocess.run("setsid sleep 300 &", shell=True)
        open("train.lock", "x").close()
        os.chmod(tempfile.mkdtemp(), 0)
        ctypes.CDLL(None).shmget(int(sys.argv[2]), 4096, 0o1600)
        print("started")
        time.sleep(0 if sys.argv[1] == "exit" else 300)
        """
    key = 0x6D000000 + os.getpid()
    with sandbox.launch(script, cause, key, timeout_s=2 if cause == "timeout" else 300) as run:
        assert run.stderr.readline() == "started\n" or cause == "timeout"
        if cause.startswith("SIG"):
            run.send_signal(getattr(signal, cause))
        elif cause == "supervisor":
            parents = processes_in(sandbox)
            os.kill(next(pid for pid in parents if parents.get(parents[pid]) == run.pid), signal.SIGKILL)
        ending = run.communicate(timeout=60)[0]
    for _ in range(3000 if cause in ("SIGKILL", "supervisor") else 0):  # nobody is left to wait for the clearing up
        if not processes_in(sandbox):
            break
        time.sleep(0.01)
    assert not processes_in(sandbox) and sandbox.snapshot() == sandbox.before
    assert str(key) not in Path("/proc/sysvipc/shm").read_text().split()
    expected = {"exit": "finished", "timeout": "timed out", "supervisor": "failed Its process ended abruptly (Killed)."}
    assert ending.strip() == expected.get(cause, "")


@on(*QUICK)
def test_a_crash_is_named(sandbox):
    assert sandbox.run("import os; os.abort()")[0] == "failed Its process ended abruptly (Aborted)."
