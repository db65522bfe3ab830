"""The table builder and the CPU kernel (csrc/module.cpp)."""

INTERFACE: int
BEST_ISA: int
THREADED: int

def read_table(
    columns: tuple[tuple[object, ...], ...],
    shadows: int,
    copied: bytes,
    owners: bytes,
    previous: object,
    alive_columns: int,
) -> object:
    """Looks at every tensor. Returns `previous` if that table still holds, or else a new one.

    The first four arguments are `Shape` in csrc/table.h. The caller has kept alive the objects
    that `previous` saw in its first `alive_columns`.
    """

def holds(table: object, columns: tuple[tuple[object, ...], ...], alive_columns: int) -> bool:
    """Whether `read_table` would return `table`, given the rest of its shape."""

def contents(table: object) -> tuple[list[tuple[int, bytes, int, int, int, int, int]], list[int]]:
    """The fields of each device's `Rows`, and the indices of the entries that have no row."""

def run(
    words: bytes, size: int, shadows: int, traffic: int, job: bytes, threads: int, isa: int
) -> None: ...
