import json
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import pytest

from tests.sharding.confinement.system import GROUP, USER

SYSTEMS = {
    "namespaces": [],
    "namespaces as a user": ["--user"],
    "Landlock": ["--deny=namespaces"],
    "Landlock as a user": ["--deny=namespaces", "--user"],
}
QUICK = ("namespaces as a user", "Landlock")  # a laptop, and Docker


def on(*systems):
    """Runs a test on each of these systems, by default on all."""
    marks = {
        system: [] if system in QUICK or len(systems) == 1 else [pytest.mark.slow] for system in systems or SYSTEMS
    }
    return pytest.mark.parametrize("sandbox", [pytest.param(name, marks=marks[name]) for name in marks], indirect=True)


# The launcher alone, which takes a tenth of the time of a whole `meshlens run` when the script needs no JAX.
LAUNCH = """
import json, sys
from meshlens import InputError
from meshlens.sharding.capture.process import Launcher, ProcessSettings
from meshlens.sharding.capture.records import Machines, Request
machines = Machines(
    devices=8, devices_per_process=8, devices_per_slice=8, platform="cuda", device_kind="H100", memory_bytes=2**36
)
try:
    with Launcher(ProcessSettings(**json.loads(sys.argv[1]))) as launcher:
        ending = launcher.capture(Request(script="train.py", args=tuple(sys.argv[2:]), machines=machines)).ending
    print(ending.kind, ending.detail)
except InputError as error:
    print("refused", error)
"""


class Sandbox:
    """A user's project, home and temporary folder, all made for one test, and a system to run commands on."""

    def __init__(self, root, system):
        self.root, self.system, self.flags = root, system, [*SYSTEMS[system]]
        self.project, self.home, self.temporary = root / "project, v:2", root / "home", root / "tmp"
        self.shared_memory = Path("/dev/shm", root.name)
        for folder in (self.project, self.home, self.temporary, self.shared_memory, root / "cache"):
            folder.mkdir()
        root.chmod(0o755)
        self.foreign = set()  # paths that keep the owner that the test gave them

    def write(self, files):
        for name, text in files.items():
            (self.project / name).parent.mkdir(parents=True, exist_ok=True)
            (self.project / name).write_text(textwrap.dedent(text))

    def paths(self):
        everything = [*self.root.rglob("*"), self.shared_memory, *self.shared_memory.rglob("*")]
        return [path for path in everything if not path.is_relative_to(self.root / "cache")]

    def snapshot(self):
        """Each path's mode, owner, time and content."""

        def describe(path):
            status = path.lstat()
            small_file = stat.S_ISREG(status.st_mode) and status.st_size < 10**7
            content = os.readlink(path) if path.is_symlink() else path.read_bytes() if small_file else None
            time = path != self.temporary and status.st_mtime_ns  # our own scratch folder comes and goes there
            return status.st_mode, status.st_uid, status.st_gid, time, content

        return {str(path): describe(path) for path in self.paths()}

    def start(self, *arguments):
        """Starts Python with these arguments, in the project."""
        if "--user" in self.flags:
            for path in {*self.paths(), self.root / "cache"} - self.foreign:
                os.chown(path, USER, GROUP, follow_symlinks=False)
        self.before = self.snapshot()
        variables = {"HOME": self.home, "TMPDIR": self.temporary, "SHM": self.shared_memory}
        variables |= {"MESHLENS_CACHE": self.root / "cache", "PYTHONPATH": Path(__file__).parents[3]}
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "XDG_"))}
        return subprocess.Popen(
            [sys.executable, Path(__file__).with_name("system.py"), *self.flags, sys.executable, "-P", *arguments],
            cwd=self.project,
            env=inherited | {name: str(value) for name, value in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def launch(self, script, *args, **launch):
        self.write({"train.py": script})
        return self.start("-c", LAUNCH, json.dumps({"timeout_s": 60} | launch), *map(str, args))

    def run(self, script, *args, **launch):
        """Returns how the script ended and what it printed, having checked that it changed nothing."""
        ending, printed = self.launch(script, *args, **launch).communicate(timeout=300)
        print(printed[:5000], file=sys.stderr)  # for pytest to show if the test fails
        assert self.snapshot() == self.before
        return ending.strip(), printed


@pytest.fixture
def sandbox(request):
    system = getattr(request, "param", "namespaces")
    if sys.platform != "linux" or os.getuid() != 0:
        pytest.skip("needs Linux, and root to set up other users and mounts")
    if "namespaces" in system and subprocess.run(["unshare", "-Urm", "true"], capture_output=True).returncode:
        pytest.skip("namespaces are switched off here")
    root = Path(tempfile.mkdtemp(prefix="confined ", dir="/tmp"))  # pytest's own folder is closed to other users
    yield (made := Sandbox(root, system))
    shutil.rmtree(root)
    shutil.rmtree(made.shared_memory)
