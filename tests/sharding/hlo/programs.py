"""Small modules for the reader's tests: written as text, or compiled from JAX."""

import math

import jax
import jax.numpy as jnp
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from meshlens.sharding.compiler.compiling import compile_step
from meshlens.sharding.hlo import parse_module, read_module

ADD = """
add {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT sum = f32[] add(a, b)
}
"""


def module_text(entry, *, above="", header=""):
    return f"HloModule test{', ' + header if header else ''}\n{ADD}{above}\nENTRY main {{\n{entry}\n}}\n"


def reading_of(entry, *, mesh=None, **parts):
    return read_module(parse_module(module_text(entry, **parts)), mesh=mesh)


def ledger_of(entry, **parts):
    return reading_of(entry, **parts).ledger


def mesh_of(**sizes):
    return AbstractMesh(tuple(sizes.values()), tuple(sizes), axis_types=(AxisType.Auto,) * len(sizes))


def on(mesh, *spec):
    return NamedSharding(mesh, PartitionSpec(*spec))


def array(*shape, dtype=jnp.float32, sharding=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def compiled_reading(fn, *args):
    compiled = compile_step(fn, args)
    mesh = compiled.mesh if math.prod(compiled.mesh.values()) > 1 else None
    return read_module(parse_module(compiled.text), mesh=mesh, source="host")


def compiled_ledger(fn, *args):
    return compiled_reading(fn, *args).ledger
