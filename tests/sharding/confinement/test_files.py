"""A confined script changes no real file, and finds its own changes as it would in a real run."""

import json
import os
import random
import re
import shutil
import sqlite3
import subprocess
import sys
import textwrap

import pytest

from tests.sharding.confinement.conftest import QUICK, on
from tests.sharding.confinement.system import OTHER_GROUP, USER


@on()
def test_no_program_changes_a_real_file_anywhere(sandbox):
    places = sandbox.project, sandbox.home, sandbox.temporary, sandbox.shared_memory
    for place in places:
        sandbox.write({place / name: "real" for name in ("ckpt/a/w", "ckpt/b/w", "config", "log", "data", "mode")})
    script = """
        import ctypes, io, os, subprocess, sys
        for place in sys.argv[1:]:
            os.chdir(place)
            assert open("data").read() == "real"
            commands = "rm -rf ckpt/a; mv ckpt/b ckpt/c; cp log config; echo 1.0 >> log; chmod 0 mode; touch mode DONE"
            subprocess.run(commands + "; ln log hard; ln -s log soft; mkfifo pipe; mkdir new", shell=True)
            ctypes.CDLL(None).truncate(b"data", 0)
            ctypes.CDLL(None).fchmod(os.open(".", os.O_RDONLY), 0o500)
        print("mounts", subprocess.run(["mount", "-t", "tmpfs", "none", "."], capture_output=True).returncode != 0)
        """
    ending, printed = sandbox.run(script, *places)
    assert ending == "finished" and "mounts True" in printed


OPERATIONS = """
import glob, json, os, pathlib, shutil, sys
def append(path, _):
    with open(path, "a") as file: file.write("+")
def update(path, _):
    with open(path, "r+") as file: file.write("u")
def tree(*_):
    return sorted((folder, sorted(folders), sorted(files)) for folder, folders, files in os.walk("."))
ACTIONS = {
    "write": lambda a, b: pathlib.Path(a).write_text(b), "append": append, "update": update,
    "lock": lambda a, _: os.close(os.open(a, os.O_CREAT | os.O_EXCL, 0o644)),
    "truncate": lambda a, _: os.truncate(a, 2),
    "mkdir": lambda a, _: os.mkdir(a), "makedirs": lambda a, _: os.makedirs(a, exist_ok=True),
    "remove": lambda a, _: os.remove(a), "rmdir": lambda a, _: os.rmdir(a), "rmtree": lambda a, _: shutil.rmtree(a),
    "replace": os.replace, "copy": shutil.copy2, "symlink": os.symlink,
    "read": lambda a, _: open(a).read(), "size": lambda a, _: os.path.isfile(a) and os.path.getsize(a),
    "glob": lambda a, _: sorted(glob.glob(a + "/*")), "islink": lambda a, _: os.path.islink(a), "tree": tree,
}
start, results = os.getcwd(), []
for number, sequence in enumerate(json.load(open("sequences.json"))):
    os.chdir(f"{start}/{number}")
    for name, first, second in sequence:
        try: results.append([number, name, first, second, ACTIONS[name](first, second)])
        except OSError: results.append([number, name, first, second, "error"])
print(json.dumps(results))
"""


@on()
def test_random_file_calls_give_what_they_give_in_a_real_run(sandbox, tmp_path):
    draw = random.Random(0)
    paths = [
        "a",
        "b",
        "new",
        "link",
        "d",
        "e",
        "d/a",
        "d/new",
        "d/sub",
        "d/sub/a",
        "new/a",
        "link/a",
        "e/new",
        "d/../a",
    ]
    actions = re.findall(r'"(\w+)": ', OPERATIONS)
    checks = [["tree", "", ""], *(["read", path, ""] for path in paths)]
    sequences = [[[draw.choice(actions), *draw.sample(paths, 2)] for _ in range(12)] + checks for _ in range(40)]
    sandbox.write({"sequences.json": json.dumps(sequences)})
    for number in range(len(sequences)):
        sandbox.write({f"{number}/{name}": f"real {name}" for name in ("a", "b", "d/a", "d/sub/a")})
        (sandbox.project / f"{number}/e").mkdir()
        (sandbox.project / f"{number}/link").symlink_to("d")
    shutil.copytree(sandbox.project, tmp_path / "real", symlinks=True)
    real = subprocess.run([sys.executable, "-c", OPERATIONS], cwd=tmp_path / "real", capture_output=True, check=True)
    ending, printed = sandbox.run(OPERATIONS)
    assert ending == "finished"
    for confined, expected in zip(json.loads(printed), json.loads(real.stdout), strict=True):
        assert confined == expected, sequences[expected[0]][:12]


@on()
def test_logs_databases_and_loaders_work(sandbox):
    sandbox.write({"out/train.log": "real\n", sandbox.temporary / "staged/data": "staged"})
    real_run = sqlite3.connect(sandbox.project / "out/tracker.db")  # it stays open, so its row is only in its log
    real_run.executescript("pragma journal_mode=wal; create table losses(loss); insert into losses values(2.5)")
    script = """
        import gzip, logging, multiprocessing, os, sqlite3, subprocess, tempfile
        from multiprocessing import shared_memory
        def load(name):
            with open("out/train.log", "a") as log: log.write("worker\\n")
            memory = shared_memory.SharedMemory(name)
            return memory.buf[0]
        if __name__ == "__main__":
            logging.basicConfig(filename="out/train.log", format="%(message)s")
            logging.warning("made up")
            with sqlite3.connect("out/tracker.db") as database: database.execute("insert into losses values(1.0)")
            assert database.execute("select * from losses").fetchall() == [(2.5,), (1.0,)]
            with tempfile.NamedTemporaryFile(dir="."), gzip.open("out/x.gz", "wt") as file: file.write("x")
            assert open(tempfile.gettempdir() + "/staged/data").read() == "staged"
            subprocess.run('echo native > "$TMPDIR/own"; echo shown > /dev/stdout', shell=True, check=True)
            memory = shared_memory.SharedMemory(os.path.basename(os.environ["SHM"]) + "-batch", create=True, size=9)
            memory.buf[0] = 7
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool: assert pool.map(load, [memory.name]) == [7]
            with multiprocessing.Manager() as manager: assert manager.list([1])[0] == 1
            print(open("out/train.log").read().split())
        """
    ending, printed = sandbox.run(script)
    assert (ending, printed) == ("finished", "shown\n['real', 'made', 'up', 'worker', 'worker', 'worker']\n")
    assert not os.path.exists(f"{sandbox.shared_memory}-batch")
    real_run.close()


@on("namespaces", "namespaces as a user")
@pytest.mark.parametrize("entries", [3, 600])
def test_a_folder_with_a_mount_in_it(sandbox, entries):
    sandbox.write({"data/set/shard": "real", "out/log": "real", "small": "real", "large": "real" * 100_000})
    sandbox.write({f"file{number}": "" for number in range(entries)})
    sandbox.flags.append(f"--mount={sandbox.project}/data")
    script = """
        import os, subprocess
        subprocess.run("cat data/set/shard; rm -r data/set; echo + > data/new; cat data/new", shell=True, check=True)
        for name in ("small", "large", "out/log"):
            with open(name, "a") as file: file.write("+")
            assert open(name).read().endswith("real+")
            os.remove(name)
        os.mkdir("run")
        print(sorted(name for name in os.listdir() if "file" not in name), os.listdir("data"))
        """
    assert sandbox.run(script) == ("finished", "real+\n['data', 'out', 'run', 'train.py'] ['new']\n")


@on("namespaces as a user")
def test_a_project_that_a_group_shares(sandbox):
    """The kernel copies up no file or folder whose owner or group is not the user's own."""
    sandbox.write({"out/log": "real", "out/old/w": "real", "../lab/runs/log": "real"})
    sandbox.foreign = {sandbox.project, *sandbox.project.rglob("*"), *sandbox.root.glob("lab/**/*")}
    for path in sandbox.foreign:
        os.chown(path, USER + 1, OTHER_GROUP)
        path.chmod(0o2775 if path.is_dir() else 0o664)
    script = """
        import os, shutil, subprocess
        subprocess.run("mkdir out/run; echo native > out/run/log; cat out/run/log", shell=True, check=True)
        for name in ("out/log", "../lab/runs/log", "../lab/runs/new"):
            with open(name, "a") as file: file.write("+")
            print(open(name).read())
        shutil.rmtree("out/old")
        print(sorted(os.listdir("out")))
        """
    assert sandbox.run(script) == ("finished", "native\nreal+\nreal+\n+\n['log', 'run']\n")


@on()
def test_a_large_file_is_updated_and_moved_with_no_copy(sandbox):
    with open(sandbox.project / "tokens.bin", "wb") as file:
        file.write(b"real")
        os.posix_fallocate(file.fileno(), 0, 70_000_000)
    script = """
        import mmap, os
        with open("tokens.bin", "r+b") as file: tokens = mmap.mmap(file.fileno(), 0)
        tokens[0:1] = b"m"
        os.rename("tokens.bin", "moved.bin")
        assert open("moved.bin", "rb").read(4) == b"real"
        with open("moved.bin", "ab") as file: file.write(b"+")
        print(tokens[:4], os.path.getsize("moved.bin"), os.path.exists("tokens.bin"))
        """
    assert sandbox.run(script, write_limit_bytes=10**7) == ("finished", "b'meal' 70000001 False\n")
    assert (sandbox.project / "tokens.bin").read_bytes()[:4] == b"real"


@on(*QUICK)
def test_the_private_view_has_a_limit(sandbox):
    script = """
        import time
        with open("cache", "wb") as file: file.write(bytes(20_000_000))
        time.sleep(60)
        """
    ending, _ = sandbox.run(script, write_limit_bytes=10**7)
    assert ending.startswith("failed") and ending.endswith(
        "0.01 GB of its private view of the files. Raise --write_limit."
    )


@on("Landlock")
def test_a_forbidden_write_that_stops_the_script_is_explained(sandbox):
    sandbox.flags = ["--user", "--deny=mounts"]  # as on Ubuntu 24.04, where a user gets namespaces and no power in them
    ending, _ = sandbox.run("import subprocess; subprocess.run(['mkdir', 'out'], check=True)")
    assert "The confinement (Landlock) may have refused a write by a subprocess" in ending


@on("Landlock")
def test_where_nothing_can_confine_only_the_user_can_let_the_script_run(sandbox):
    sandbox.flags = ["--deny=namespaces,landlock"]
    script = textwrap.dedent("open('DONE', 'w').close()")
    ending, _ = sandbox.run(script)
    assert "(unshare: Operation not permitted; Landlock: Operation not permitted)" in ending
    assert ending.startswith("refused") and "--unconfined" in ending
    assert sandbox.launch(script, confined=False).communicate()[0] == "finished \n"
    assert (sandbox.project / "DONE").exists()
