import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

# JAX fixes its device count when it starts, so this precedes every import of it.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ.setdefault("MESHLENS_COMPILER", "host")  # what "auto" means; tests of the slower GPU compiler ask for it

# A shell's background job ignores Ctrl-C, and so would the processes that some tests interrupt.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """Other projects' dumps, configs and measurements, which lie beside the checkout when they are available."""
    folder = Path(__file__).parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("no reference material beside the checkout")
    return folder


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MESHLENS_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def trainer_python():
    """Gives the interpreter of a real trainer's environment, from the folder that .ci/environments filled."""

    def find(name):
        folder = Path(__file__).parents[1] / os.environ.get("MESHLENS_TEST_ENVIRONMENTS", ".venv-trainers")
        python = folder / name / "bin" / "python"
        return python if python.exists() else pytest.skip(f"no environment for {name}: run .ci/environments")

    return find
