"""Which entries torch's list operators can take: those that a kernel could, on any device."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from ...checks import FLOATS, KERNEL_DTYPES, is_dense, is_strided
from ...places import has_memory, place, reach
from ...step import MAX_STATES

ORDINARY = frozenset({Tensor, Parameter})
Row = Sequence[Any]  # an entry's shadows, parameter and states; None for those that it lacks


def is_plain(tensor: Any) -> bool:
    """Whether it is real numbers in memory, to be taken as they are."""
    if type(tensor) not in ORDINARY or not is_strided(tensor) or tensor.is_meta:
        return False
    is_real = tensor.dtype in KERNEL_DTYPES and not tensor.is_complex()
    return is_real and not tensor.is_neg() and has_memory(tensor)


def runs_beside(tensor: Tensor, param: Tensor) -> bool:
    """Whether the elements of the two lie in the same order."""
    if tensor.shape != param.shape or tensor.device != param.device:
        return False
    if tensor.stride() == param.stride() or not param.numel():
        return True
    steps = zip(param.shape, tensor.stride(), param.stride(), strict=True)
    return all(n == 1 or one == other for n, one, other in steps)


def is_flat(row: Row, width: int) -> bool:
    param = row[width]
    if not (is_plain(param) and is_dense(param)):
        return False
    for tensor in row:
        if tensor is not None and tensor is not param:
            if not (is_plain(tensor) and runs_beside(tensor, param)):
                return False
            if tensor.dtype != param.dtype and not {tensor.dtype, param.dtype} <= {*FLOATS}:
                return False
    return len({getattr(shadow, "dtype", None) for shadow in row[:width]}) <= 1


def is_own_shadow(row: Row) -> bool:
    return len(row) == 2 and row[0].dtype == row[1].dtype and place(row[0]) == place(row[1])


def overlapping(rows: Mapping[int, Row], width: int) -> set[int]:
    """The entries in any run of overlapping tensors of which one is written.

    A row may end with a gradient, which several parameters may share.
    """
    spaces: dict[Hashable, list[tuple[int, int, int, bool]]] = defaultdict(list)
    for i, row in rows.items():
        for column, tensor in enumerate(row):
            if isinstance(tensor, Tensor) and tensor.numel():
                space, begin = place(tensor)
                is_stepped = len(row) > width + 1
                is_written = column < width or (is_stepped and column <= width + MAX_STATES)
                spaces[space].append((begin, begin + reach(tensor), i, is_written))
    found: set[int] = set()
    for spans in spaces.values():
        run: list[int] = []
        run_end, run_is_written = 0, False
        for begin, end, i, is_written in sorted(spans):
            if begin >= run_end:
                run, run_is_written = [], False
            elif run_is_written or is_written:
                found.update(run, [i])
                run.clear()
            run.append(i)
            run_end, run_is_written = max(run_end, end), run_is_written or is_written
    return found
