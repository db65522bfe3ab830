"""The guard, the table and the CPU kernel (csrc/module.cpp)."""

from typing import Any

INTERFACE: int
BEST_ISA: int
THREADED: int

def make_guard(exact: list[Any], keys_only: list[Any]) -> tuple[object, list[object]]:
    """A guard of some dicts and lists, and the objects that must outlive it."""

def make_table(
    held: Any, loose: Any, shadows: int, actions: bytes, owners: bytes, sealed: bytes
) -> tuple[Any, ...]:
    """A reading of `Columns` (csrc/views.h) under a `Schema` (csrc/table.h). It has the table, the
    tensors to keep alive, each device's `Rows`, the leftovers, and whether any cell is a DTensor.
    """

def check(
    guards: tuple[object, ...], table: object = ..., held: Any = ..., loose: Any = ...
) -> Any:
    """True if all is the same, a new reading if only addresses moved, and False otherwise."""

def run(
    words: bytes, size: int, shadows: int, traffic: int, job: bytes, threads: int, isa: int
) -> None: ...
