"""Reads XLA's HLO text into a ledger, without JAX.

text ─ parser ─► Module ─ program ─► dataflow ─ rewrites, attention, fusion ─► kernels ─ reading ─► Ledger
"""

from sharding.hlo.files import load_text
from sharding.hlo.memory import Buffer
from sharding.hlo.module import Computation, Instruction, Module
from sharding.hlo.parser import parse_module
from sharding.hlo.reading import Reading, read_module
from sharding.hlo.shapes import Shape

__all__ = [
    "Buffer",
    "Computation",
    "Instruction",
    "Module",
    "Reading",
    "Shape",
    "load_text",
    "parse_module",
    "read_module",
]
