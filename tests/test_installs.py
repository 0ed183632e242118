"""meshlens in a project that has a `sharding`, a `roofline` and an `experiments` of its own."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]
THEIRS = ("sharding.py", "experiments/base.py", "roofline/notes.py")  # neither folder has an __init__.py
PROGRAM = """
import jax, meshlens
import experiments.base, roofline.notes, sharding

assert experiments.base.THEIRS and roofline.notes.THEIRS and sharding.THEIRS
square = jax.ShapeDtypeStruct((64, 64), "float32")
print(meshlens.analyze(lambda x: x @ x, square).flops["matmul"])
"""


@pytest.fixture(scope="module", params=["editable", "wheel"])
def installed(request, tmp_path_factory):
    """The folder that an install adds to the end of the path."""
    if request.param == "editable":
        return ROOT
    folder = tmp_path_factory.mktemp("site-packages")
    [wheel] = WheelBuilder(str(ROOT)).build(directory=str(tmp_path_factory.mktemp("dist")), versions=["standard"])
    zipfile.ZipFile(wheel).extractall(folder)
    assert (folder / "meshlens" / "py.typed").exists() and not list(folder.rglob("refit"))
    assert sorted(path.name.partition("-")[0] for path in folder.iterdir()) == ["meshlens", "meshlens"]
    return folder


def python(folder, installed, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([".", str(installed)])}
    ran = subprocess.run([sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    return ran.stdout


def test_their_modules_and_ours_both_work(installed, tmp_path):
    for name in THEIRS:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("THEIRS = True")
    assert float(python(tmp_path, installed, "-c", PROGRAM)) == 2 * 64**3
    command = "from meshlens.cli import main; main()"  # as the console script does
    assert "Step time" in python(tmp_path, installed, "-c", command, "explain", "--layout=fsdp=8", "--compile=0")
