"""Averages in one `_foreach_lerp_`, and makes up now and then for what that gets wrong.

A plain lerp turns infinities into NaN, keeps a NaN for ever, and rounds small fp32 increments away.
To mend those in every element at every update would take several passes over the model.
"""

from collections import defaultdict
from functools import cached_property

import torch
from torch import Tensor

from ...places import TRACED
from ...rate import DITHER_BELOW, WORD, Rate, dither_at, scramble
from ...reference.update import dither_of, update_opaque, update_pair
from .batches import Batch, Batches, Column, Columns, batch_size
from .healing import heal, not_finite
from .rounding import EXPONENT, Rounder

# Updates from one look at an element to the next. A prime, so that `every=k` reaches all slices.
PERIOD = 61
_SMALL_ULPS = 8  # a larger increment loses at most 6% to rounding, as often up as down
# A 16-bit model is widened in this many batches, unless that would take over 256 MB at a time.
_CASTS, _MOST_CAST = 5, 1 << 26
# In a power of two, and a little short: an element that lerp leaves at a tie must not be taken for
# one that it moves, or each catch-up would push it back there.
_ULPS = 2**23 - 2**8


def _turn(rate: Rate) -> int:
    return (rate.seed & WORD) + (rate.step & WORD)


class Group:
    """Entries with shadows of one dtype on one device. `column` is that of their parameters.

    Shadows that are `exposed` may be read after any update, so each update looks for NaN in them.
    """

    def __init__(
        self,
        members: list[int],
        shadows: Column,
        params: Column,
        column: int,
        copied: bool,
        exposed: bool,
    ) -> None:
        self.members, self._params, self._copied = members, column, copied
        self._exposed = exposed
        self._device, self._dtype = shadows[members[0]].device, shadows[members[0]].dtype
        self._by_dtype: dict[torch.dtype, list[int]] = defaultdict(list)
        for i in members:
            self._by_dtype[params[i].dtype].append(i)
        self._size = sum(params[i].numel() for i in members)
        self._is_traced = self._device.type in TRACED
        self._batches: dict[object, Batches] = {}
        self._rounder: Rounder | None = None
        self._watched: dict[int, list[int]] = {}  # by column, the shadows that were not finite
        self._until_look: dict[int, int] = {}

    def update(self, columns: Columns, k: int, rate: Rate, capturing: bool) -> None:
        """Of the k-th column of shadows. `rate` has that one's weight alone."""
        is_known = rate.decay is None and rate.device_step is None
        if is_known and (self._copied or rate.weights[0] == 1):
            for members in self._by_dtype.values():
                torch._foreach_copy_(columns.pick(k, members), columns.pick(self._params, members))
        elif self._is_traced:
            self._update_traced(columns, k, rate)
        elif capturing or not is_known:
            self._update_exactly(columns, k, rate)
        else:
            if self._dtype.itemsize == 2:
                self._lerp_16_bits(columns, k, rate)
            else:
                self._lerp(columns, k, rate.weights[0])
            self._mend(columns, k, rate)

    def _batched(
        self, key: object, members: list[int], columns: Columns, size: int, *dtypes: torch.dtype
    ) -> Batches:
        if key not in self._batches:
            size = max(size, batch_size(self._device))
            self._batches[key] = Batches(members, columns[self._params], size, *dtypes)
        return self._batches[key]

    def _gather(self, batch: Batch, columns: Columns, k: int) -> list[Tensor]:
        """Fills the batch with its shadows and their parameters, and returns the two."""
        sources = columns.pick(k, batch) + columns.pick(self._params, batch)
        torch._foreach_copy_(batch.views[0] + batch.views[1], sources)
        return batch.flat[:2]

    def _update_exactly(self, columns: Columns, k: int, rate: Rate) -> None:
        """The reference's arithmetic, a batch at a time. It needs nothing from the host."""
        for dtype, members in self._by_dtype.items():
            batches = self._batched(("exact", dtype), members, columns, 0, self._dtype, dtype)
            with batches.memory():
                for batch in batches:
                    for row, column in enumerate((k, self._params)):
                        torch._foreach_copy_(batch.views[row], columns.pick(column, batch))
                    first = batch.parts[0]
                    index = first.member + (first.start or 0) * 0x9E3779B1  # keys its own noise
                    update_pair(batch.flat[0], batch.flat[1], rate, index & WORD, self._copied)
                    torch._foreach_copy_(columns.pick(k, batch), batch.views[0])

    def _update_traced(self, columns: Columns, k: int, rate: Rate) -> None:
        """A compiler fuses the passes and drops the temporaries, but wants one graph a run."""
        shadows, params = columns.pick(k, self.members), columns.pick(self._params, self.members)
        if self._dtype.itemsize == 2:
            for i, shadow, param in zip(self.members, shadows, params, strict=True):
                update_opaque(shadow, param, rate, i, False)
            return
        if list(self._by_dtype) != [self._dtype]:
            params = torch.ops.aten._foreach_copy(shadows, params)  # casts them
        weight, turn = rate.weights[0], _turn(rate)
        if self._dtype == torch.float32 and weight < DITHER_BELOW:
            increments = torch._foreach_sub(params, shadows)
            signs = torch._foreach_sign(increments)  # a constant weight gets no dither
            exponents = torch._foreach_floor(torch._foreach_log2(torch._foreach_abs(shadows)))
            powers = torch._foreach_pow(2.0, exponents)
            torch._foreach_mul_(increments, weight)
            torch._foreach_addcmul_(increments, powers, signs, dither_at(turn) * 2**-23)
            torch._foreach_add_(shadows, increments)
        else:
            torch._foreach_lerp_(shadows, params, weight)
        for i in self._suspects(columns, k, turn % PERIOD):
            heal(columns[k][i], columns[self._params][i])

    def _lerp(self, columns: Columns, k: int, weight: float) -> None:
        for dtype, members in self._by_dtype.items():
            if dtype == self._dtype:
                params = columns.pick(self._params, members)
                torch._foreach_lerp_(columns.pick(k, members), params, weight)
                continue
            size = min(-(-self._size // _CASTS), _MOST_CAST)
            with self._batched(dtype, members, columns, size, self._dtype).memory() as batches:
                for batch in batches:
                    torch._foreach_copy_(batch.views[0], columns.pick(self._params, batch))
                    torch._foreach_lerp_(columns.pick(k, batch), batch.views[0], weight)

    def _lerp_16_bits(self, columns: Columns, k: int, rate: Rate) -> None:
        weight, key, dither = rate.resolve(self._device)
        batches = self._batched("wide", self.members, columns, 0, *[torch.float32] * 2)
        if self._rounder is None:
            self._rounder = Rounder(batches.longest, self._dtype, self._device)
        with batches.memory():
            for number, batch in enumerate(batches):
                for row, column in enumerate((k, self._params)):
                    torch._foreach_copy_(batch.views[row], columns.pick(column, batch))
                shadow, param = batch.flat
                shadow += param.sub_(shadow).mul_(weight).add_(dither_of(shadow, dither))
                self._rounder.round_(shadow, param, scramble(key ^ number))
                torch._foreach_copy_(columns.pick(k, batch), batch.views[0])

    def _mend(self, columns: Columns, k: int, rate: Rate) -> None:
        """One slice of the elements has its turn, by the step, so that a resumed run repeats."""
        lap, turn = divmod(_turn(rate), PERIOD)
        turn = (turn + lap // PERIOD) % PERIOD  # for `every=PERIOD`
        if self._dtype == torch.float32:
            slices = self._slices(columns, k)
            # Under a larger weight, rounding holds an element back by less than its catch-up errs.
            if turn < len(slices) and rate.weights[0] * PERIOD < 1:
                with slices.memory():
                    self._catch_up(slices[turn], columns, k, rate.weights[0], dither_at(lap))
        if suspects := self._suspects(columns, k, turn):
            self._heal(suspects, columns, k)

    def _slices(self, columns: Columns, k: int) -> Batches:
        """At most one fewer than there are turns. The last turn is for a look."""
        if "slices" not in self._batches:
            size = -(-self._size // (PERIOD - 1))
            for batch in self._batched("slices", self.members, columns, size, *[self._dtype] * 3):
                columns.pick(k, batch)  # makes the views of large tensors, once
                columns.pick(self._params, batch)
        return self._batches["slices"]

    @cached_property
    def _middle(self) -> Tensor:
        return torch.full((), _SMALL_ULPS + 0.5, dtype=torch.float32, device=self._device)

    def _catch_up(
        self, batch: Batch, columns: Columns, k: int, weight: float, dither: float
    ) -> None:
        """Adds what `PERIOD` lerps like this one lose to rounding, itself rounded without bias."""
        shadow, param = self._gather(batch, columns, k)
        power = batch.flat[2]  # of two, just below each shadow: 2**23 ulp
        torch.bitwise_and(batch.bits[0], EXPONENT, out=batch.bits[2])
        # The increment in ulps, shifted so that its fraction is a half more than what is lost.
        lost = param.sub_(shadow)
        torch.addcdiv(self._middle, lost, power, value=weight * _ULPS, out=lost)
        lost.nan_to_num_(0.5).clamp_(0.5, 2 * _SMALL_ULPS + 0.5).frac_()
        owed = torch.add(dither - PERIOD / 2, lost, alpha=PERIOD, out=lost).round_()
        shadow.addcmul_(owed, power, value=2**-23)
        torch._foreach_copy_(columns.pick(k, batch), batch.views[0])

    def _suspects(self, columns: Columns, k: int, turn: int) -> list[int]:
        """The members that were not finite at the last look."""
        left = self._until_look[k] = self._until_look.get(k, 0) - 1
        if self._exposed or turn == PERIOD - 1 or left < 0:
            found = [self.members[i] for i in not_finite(columns.pick(k, self.members))]
            if found != self._watched.get(k) and ("watched", k) in self._batches:
                del self._batches["watched", k]
                columns.forget()
            self._watched[k], self._until_look[k] = found, 2 * PERIOD  # for a turn that never comes
        return self._watched[k]

    def _heal(self, watched: list[int], columns: Columns, k: int) -> None:
        size, dtypes = self._size // 16, [self._dtype] * 2
        with self._batched(("watched", k), watched, columns, size, *dtypes).memory() as batches:
            for batch in batches:
                shadow, param = self._gather(batch, columns, k)
                torch.where(shadow.nan_to_num() == shadow, shadow, param, out=shadow)
                torch._foreach_copy_(columns.pick(k, batch), batch.views[0])
