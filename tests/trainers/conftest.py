import pytest

from meshlens.roofline.hardware.cluster import load_cluster
from meshlens.trainers.config import read_config
from meshlens.trainers.trainer import Given


@pytest.fixture
def read(tmp_path):
    """Saves a text under a name and reads it as a configuration. The keywords are what the user gives."""

    def read(text, name="run.sh", cluster="h100", **given):
        (path := tmp_path / name).write_text(text, encoding="utf-8")
        return read_config(str(path), Given(cluster=load_cluster(cluster), usual_gpus=64, **given))

    return read


@pytest.fixture
def named():
    """Gives what a configuration's price leaves out, by key, with what it takes instead."""
    return lambda config: {each.key: each.priced_as for each in config.unmodelled}
