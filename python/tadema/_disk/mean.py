"""The weighted mean of one block, as a moving average over the checkpoints."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from tadema_kernels import ema_update_

from .stored import Box, Buffer, Stored


def _not_finite(values: Tensor) -> Tensor | None:
    """None if all are finite, and else a code for each element: 0, NaN, inf or -inf."""
    values = torch.view_as_real(values) if values.is_complex() else values
    values = values.float() if values.dtype.itemsize == 1 else values
    if math.isfinite(values.sum()) or (finite := values.isfinite()).all():  # the sum is quicker
        return None
    return values.masked_fill(finite, 0).nan_to_num(1, 2, 3).char()


class Mean:
    def __init__(self, shares: Sequence[float]) -> None:
        totals = accumulate(shares)
        self._decays = {
            i: 1 - share / total
            for i, (share, total) in enumerate(zip(shares, totals, strict=True))
            if share
        }
        self._read, self._mean = Buffer(), Buffer()

    def of(self, name: str, versions: Sequence[Stored], box: Box) -> Tensor:
        """In float64, so that rounding to the stored dtype is the only error. The next call
        reuses its memory.
        """
        dtype = torch.complex128 if versions[-1].dtype.is_complex else torch.float64
        mean = self._mean.tensor(box.shape, dtype)
        first: tuple[Stored, Tensor | None] | None = None
        for i, decay in self._decays.items():
            values = versions[i].read(box, self._read)
            # The kernel keeps a -inf mask, but it would forget a checkpoint that had diverged.
            codes = _not_finite(values)
            first = first or (versions[i], codes)
            _check_alike(name, first, (versions[i], codes))
            ema_update_([mean], [values], decay, seed=0)
        return mean


def _check_alike(name: str, *pair: tuple[Stored, Tensor | None]) -> None:
    (one, ours), (other, theirs) = pair
    if ours is theirs or (ours is not None and theirs is not None and torch.equal(ours, theirs)):
        return
    if ours is None or (theirs is not None and theirs.count_nonzero() > ours.count_nonzero()):
        one, other = other, one
    raise ValueError(
        f"{name!r} has a NaN or an infinity in {one.chunks[0].path} that it does not have in "
        f"{other.chunks[0].path}; leave out the checkpoint that diverged"
    )
