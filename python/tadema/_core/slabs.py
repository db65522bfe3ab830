"""CPU memory in large blocks, which Linux can back with huge pages.

Filling new memory costs a page fault for every 4 KB, and so about seven times as much as the copy
itself. With pages of 2 MB that cost all but vanishes.
"""

import ctypes
import mmap
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor, UntypedStorage

HUGE_PAGE = 2 << 20
# A slab is freed only with its last view. And from 32 MB, glibc never reuses freed memory.
_SLAB_BYTES = 30 << 20
_ALIGNMENT = 16  # elements
_madvise = ctypes.CDLL(None).madvise if hasattr(mmap, "MADV_HUGEPAGE") else None


def ask_for_huge_pages(storage: UntypedStorage) -> None:
    """For the whole ones that lie inside it, so no memory is wasted. Linux may decline."""
    if _madvise is not None and storage.nbytes() >= HUGE_PAGE:
        address = storage.data_ptr()
        start, end = address + HUGE_PAGE - 1 & -HUGE_PAGE, address + storage.nbytes() & -HUGE_PAGE
        _madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_HUGEPAGE)


def carve(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Views of new slabs, with the shapes and strides of tensors that have no gaps."""
    starts = [0, *accumulate([t.numel() + _ALIGNMENT - 1 & -_ALIGNMENT for t in tensors])]
    views: list[Tensor] = []
    while (first := len(views)) < len(tensors):
        origin = starts[first]
        end = max(first + 1, bisect_right(starts, origin + _SLAB_BYTES // dtype.itemsize) - 1)
        slab = torch.empty(starts[end] - origin, dtype=dtype, device="cpu")
        ask_for_huge_pages(slab.untyped_storage())
        view, part = slab.as_strided, zip(tensors[first:end], starts[first:end], strict=True)
        views += [view(t.shape, t.stride(), start - origin) for t, start in part]
    return views
