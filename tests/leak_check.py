"""Measures what repeating an action leaves behind."""

import ctypes
import gc
import sys

import psutil
import pytest

LIBC = ctypes.CDLL(None)
needs_glibc = pytest.mark.skipif(not hasattr(LIBC, "mallinfo2"), reason="needs glibc 2.33")


class Heap(ctypes.Structure):
    """glibc's `mallinfo2`. It sees a small leak that the RSS hides in memory freed earlier."""

    _fields_ = (("fields", ctypes.c_size_t * 10),)


def usage(watched):
    # Python's attribute cache keeps up to 4,096 of the names that C code makes for each look-up.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    gc.collect()
    LIBC.mallinfo2.restype = Heap
    heap = LIBC.mallinfo2().fields
    return {
        "resident bytes": psutil.Process().memory_info().rss,
        "malloc's bytes": heap[4] + heap[7],  # mapped, and in use
        "Python's blocks": sys.getallocatedblocks(),
        "gc's objects": len(gc.get_objects()),
        "references": sum(map(sys.getrefcount, watched)),
    }


def leaks(action, calls, watched):
    """The measures that grew. Each allowance is under half of what one leak a call would take."""
    gc.freeze()  # spares the collections all that the imports made
    try:
        for _ in range(300):  # past the drop-ins' surveys, and Python's own caches
            action()
        before = usage(watched)
        for _ in range(calls):
            action()
        after = usage(watched)
    finally:
        gc.unfreeze()
    # A few arenas come and go, and malloc's smallest piece is 32 bytes.
    allowed = dict.fromkeys(before, 200) | {"resident bytes": 4 << 20, "malloc's bytes": 16_000}
    allowed["references"] = 0
    return {
        key: after[key] - before[key] for key in before if after[key] - before[key] > allowed[key]
    }
