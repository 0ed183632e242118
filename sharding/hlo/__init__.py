"""Reads XLA's HLO text into a ledger, without JAX.

HLO ─ text ─► Module ─ dataflow ─► ops ─ passes, schedule ─► kernels ─ costs, accounting ─► Ledger
"""

from .declared import Declared
from .files import Backend, dump_target, load_text
from .graph import OpCost
from .memory import Buffer
from .module import Argument, Computation, Instruction, Module
from .parser import parse_module
from .reading import Reading, read_module
from .syntax import Shape

__all__ = [
    "Argument",
    "Backend",
    "Buffer",
    "Computation",
    "Declared",
    "Instruction",
    "Module",
    "OpCost",
    "Reading",
    "Shape",
    "dump_target",
    "load_text",
    "parse_module",
    "read_module",
]
