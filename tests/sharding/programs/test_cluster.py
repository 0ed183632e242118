"""The cluster that a script sees, against a real multi-process job and the makers' own descriptions."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import meshlens
from meshlens.commands.run.command import machines_of
from meshlens.roofline.hardware.cluster import load_cluster

STEP = """
import json, jax, jax.numpy as jnp, numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
def train(mesh):
    w = jax.device_put(jnp.ones((1024, 1024)), NamedSharding(mesh, P("inner")))
    x = jax.device_put(jnp.ones((4096, 1024)), NamedSharding(mesh, P(("outer", "inner"))))
    step = jax.jit(lambda w, x: w - jax.grad(lambda w: jnp.square(x @ w).sum())(w))
    while True: w = step(w, x)
"""


@pytest.mark.slow
@pytest.mark.compiler
def test_process_0_sees_what_it_does_in_a_real_job(capsys):
    path = Path(__file__).parent / "scripts" / "two_hosts.py"
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    keywords = {"env": environment | {"JAX_NUM_CPU_DEVICES": "4"}, "stdout": subprocess.PIPE, "text": True}
    job = [subprocess.Popen([sys.executable, path, address, str(index)], **keywords) for index in range(2)]
    printed, _ = (process.communicate()[0] for process in job)
    real = [line for line in printed.splitlines() if line.startswith(">")]
    meshlens.run(path, address, "0", gpus=8, devices_per_process=4, compiler="host")
    assert [line for line in capsys.readouterr().err.splitlines() if line.startswith(">")] == real
    assert len(real) == 20


@pytest.mark.parametrize(
    ("cluster", "chips", "kind", "devices", "per_process", "per_slice"),
    [
        ("h100", 64, "NVIDIA H100", 64, 8, 8),
        ("h100", 4, "NVIDIA H100", 4, 4, 4),
        ("h100-nvl", 16, "NVIDIA H100 NVL", 16, 8, 8),
        ("gb200", 128, "NVIDIA GB200", 128, 4, 64),
        ("gh200", 4, "NVIDIA GH200", 4, 1, 1),
        ("mi355x", 16, "AMD Instinct MI355X", 16, 8, 8),
        ("tpu-v5e", 8, "TPU v5 lite", 8, 8, 8),
        ("tpu-v6e", 512, "TPU v6 lite", 512, 4, 256),
        ("tpu-v5p", 128, "TPU v5", 128, 4, 128),
        ("tpu-v7x", 64, "TPU7x", 128, 8, 128),
    ],
)
def test_hosts_and_slices(cluster, chips, kind, devices, per_process, per_slice):
    machines = machines_of(load_cluster(cluster), chips)
    assert (machines.device_kind, machines.devices) == (kind, devices)
    assert (machines.devices_per_process, machines.devices_per_slice) == (per_process, per_slice)


def test_processes_must_divide_the_devices():
    assert machines_of(load_cluster("h100"), 16, 1).devices_per_slice == 8
    with pytest.raises(meshlens.InputError, match="does not divide the 16 devices"):
        machines_of(load_cluster("h100"), 16, 3)


@pytest.mark.compiler
def test_slices_of_a_torus(tmp_path, capsys):
    (script := tmp_path / "train.py").write_text(
        STEP
        + """
from jax.experimental.pallas import tpu
devices = mesh_utils.create_hybrid_device_mesh((1, 64), (2, 1))
try: jax.devices("gpu")
except RuntimeError: print(json.dumps({
    "chip": tpu.get_tpu_info().chip_version.value, "host": [device.coords for device in jax.local_devices()],
    "places": len({(device.slice_index, *device.coords) for device in jax.devices()}), "processes": jax.process_count(),
}))
train(Mesh(devices, ("outer", "inner")))
"""
    )
    result = meshlens.run(script, cluster="tpu-v5p", chips=128, slices=2)
    seen = json.loads(capsys.readouterr().err.splitlines()[-1])
    assert seen == {"chip": "v5p", "host": [[0, 0, 0], [1, 0, 0], [0, 1, 0], [1, 1, 0]], "places": 128, "processes": 32}
    networks = {cost.axes: cost.network for cost in result.report.collective_costs}
    assert networks[("inner",)] == "ICI" and "DCN" in networks.values() and result.to_dict()["notes"] == []


@pytest.mark.slow
@pytest.mark.compiler
def test_gpus_answer_as_gpus_and_what_jax_would_refuse_is_named(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XLA_CLIENT_MEM_FRACTION", "0.5")
    (script := tmp_path / "train.py").write_text(
        STEP
        + """
from jax._src.cudnn.fused_attention_stablehlo import check_compute_capability
mesh = jax.make_mesh((2, 8), ("outer", "inner"), (jax.sharding.AxisType.Auto,) * 2)
spread = jax.device_put(np.ones((1024, 1024), np.float32), NamedSharding(mesh, P("outer")))
np.asarray(spread)
stats = jax.local_devices()[0].memory_stats()
print(json.dumps([check_compute_capability("9.0"), jax.process_count(), stats["bytes_in_use"], stats["bytes_limit"]]))
train(mesh)
"""
    )
    result = meshlens.run(script, gpus=16, devices_per_process=1, compiler="host")
    assert json.loads(capsys.readouterr().err.splitlines()[-1]) == [True, 16, 2 * 1024**2, 84.9e9 / 2]
    assert result.report.capacity_bytes <= 84.9e9 / 2
    assert any("train.py:14: JAX cannot fetch" in note for note in result.to_dict()["notes"])
