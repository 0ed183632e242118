"""Prints what process 0 of two sees. Under `run` it must print the same as in a real job of 2 × 4 devices."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils, multihost_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

jax.distributed.initialize(sys.argv[1], num_processes=2, process_id=int(sys.argv[2]))


def show(name, x, value=False):
    shards = sorted(
        (shard.device.id, shard.index, shard.replica_id, shard.data.shape) for shard in x.addressable_shards
    )
    print(">", name, x.shape, x.dtype, x.is_fully_addressable, shards, np.asarray(x).ravel()[:3] if value else "")


print(">", jax.process_index(), jax.process_count(), jax.device_count(), jax.local_device_count())
print(">", [device.process_index for device in jax.devices()], jax.distributed.is_initialized())
print(">", [len(jax.local_devices(process)) for process in range(2)], jax.local_devices() == jax.devices()[:4])

mesh = Mesh(mesh_utils.create_hybrid_device_mesh((2, 2), (2, 1), process_is_granule=True), ("x", "y"))
rows, across = NamedSharding(mesh, P("x")), NamedSharding(mesh, P("y", "x"))
print(">", dict(mesh.local_mesh.shape), len(rows.addressable_devices), rows.is_fully_addressable)
data = np.arange(512 * 256, dtype=np.float32).reshape(512, 256)

local = jax.make_array_from_process_local_data(rows, data)
show("from local data", local)
show("along columns", jax.make_array_from_process_local_data(across, data))
show("put", jax.device_put(data, across))
parts = [
    jax.device_put(data[index], device) for device, index in rows.addressable_devices_indices_map(data.shape).items()
]
show("from parts", jax.make_array_from_single_device_arrays(data.shape, rows, parts))
show("replicated", jax.device_put(data, NamedSharding(mesh, P())), True)
show("resharded", jax.device_put(local, across))
print("> shards", sorted((shard.device.process_index, shard.data is None) for shard in local.global_shards))
padded = jax.device_put(data, NamedSharding(mesh, P("x", None)))
print("> spec", (padded + 1).sharding.spec, padded.T.sharding.spec)

whole = multihost_utils.host_local_array_to_global_array(data, mesh, P("x"))
show("made global", whole)
show("made local", multihost_utils.global_array_to_host_local_array(whole, mesh, P("x")))
print("> gathered", multihost_utils.process_allgather(whole, tiled=True).shape)
for tiled in (False, True):
    print(">", [multihost_utils.process_allgather(x, tiled=tiled).tolist() for x in (np.int32(3), np.arange(2))])
print("> broadcast", multihost_utils.broadcast_one_to_all({"seed": np.int32(7)}))
multihost_utils.sync_global_devices("a barrier")

mapped = jax.pmap(lambda x, count: (jax.lax.psum(x, "i"), count + jax.lax.axis_size("i")), "i")
summed, count = mapped(jnp.ones((4, 512, 256)), np.zeros(4, np.int32))
print("> pmap", summed.shape, summed.is_fully_addressable, mapped(summed, count)[0].shape, count.shape)

client = jax._src.distributed.global_state.client
client.key_value_set(f"hello/{jax.process_index()}", "there")
client.wait_at_barrier("said", 60_000)
print(">", [client.blocking_key_value_get(f"hello/{process}", 60_000) for process in range(2)])
