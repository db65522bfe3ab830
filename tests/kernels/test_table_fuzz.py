"""Hostile lists for the table builder: the result is the reference's, or an error that changed
nothing, and no byte beside the written views moves. The sanitizers rerun this.

Everything is built twice, from one seed: once for a kernel, and once for the reference.
"""

import random
import struct
from collections import Counter
from itertools import chain

import pytest
import torch
from effort import EFFORT
from support import FLOATS

from tadema_kernels import Link, Rate, Step, Stepped, Table, rules

INTEGERS = [torch.int16, torch.int64]
FAMILIES = [FLOATS] * 6 + [[torch.complex64, torch.complex128], INTEGERS[:1], INTEGERS[1:]]
# Past a 128-bit pack, a CPU tile and a GPU block.
SHAPES = [(), (0,), (1,), (7,), (33,), (300,), (4101,), (3, 0), (5, 4), (1, 9), (2, 3, 1, 4)]
# A rule, its own settings, and its number of states.
RULES = [
    (rules.sgd, (0, 0, False, 0), 0),
    (rules.sgd, (0.5, 0, False, 0), 1),
    (rules.rmsprop, (0.5, 1, 0.5, False), 2),
    (rules.rmsprop, (0.5, 1, 0.5, True), 3),
]


def span(shape, strides):
    return 1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True)) * (0 not in shape)


class World:
    """Columns of views into buffers of bytes. `risk` is the chance of each kind of oddity."""

    def __init__(self, seed, kind, backend, device):
        draw = self.draw = random.Random(seed)
        self.generator, self.device = torch.Generator().manual_seed(seed), device
        self.risk, self.buffers = draw.choice([0, 0.03, 0.1, 0.25]), []
        self.backend, self.link, self.built_for = backend, Link(self.table), None
        self.loose = draw.random() < 0.5 and kind == "pairs"
        self.averages = {"pairs": 1, "group": draw.choice([2, 3]), "step": draw.randrange(3)}[kind]
        self.rule = draw.choice(RULES) if kind == "step" else None
        self.entries = [self.entry() for _ in range(draw.randint(1, 4))]

    def odd(self):
        return self.draw.random() < self.risk

    def layout(self, shape):
        strides, covered = [0] * len(shape), 2 if self.odd() else 1
        for dim in self.draw.sample(range(len(shape)), len(shape)):
            strides[dim] = self.draw.choice([0, 1, covered + 1]) if self.odd() else covered
            covered = max(covered, strides[dim]) * max(shape[dim], 1)
        return strides

    def view(self, shape, strides, dtype):
        draw = self.draw
        if self.odd() and self.odd():
            shape, dtype = draw.choice(SHAPES), draw.choice(draw.choice(FAMILIES))
            strides = self.layout(shape)
        elif self.odd():
            strides = self.layout(shape)
        offset = draw.choice([0, 0, 1, 3, 8])
        size = (offset + span(shape, strides)) * dtype.itemsize
        roomy = [buffer for buffer in self.buffers if len(buffer) >= size]
        if roomy and self.odd():
            buffer = draw.choice(roomy)
        else:  # often it ends with the view, so that the sanitizers see a read past that
            values = 1 + 8 * torch.rand(
                offset + span(shape, strides) + draw.choice([0, 9]), generator=self.generator
            )
            buffer = values.to(self.device, dtype).view(torch.uint8)
            self.buffers.append(buffer)
        view = buffer[:size].view(dtype).as_strided(shape, strides, offset)
        return torch._neg_view(view) if self.odd() and self.odd() else view

    def entry(self):
        """The shadows, the parameter, and for a step the states and the gradient."""
        draw = self.draw
        family, shape = draw.choice(FAMILIES), draw.choice(SHAPES)
        strides, shadow, param = self.layout(shape), draw.choice(family), draw.choice(family)
        dtypes = [shadow] * self.averages + [param]
        if self.rule:
            state = torch.float32 if param == torch.float16 else param
            dtypes += [state] * self.rule[2] + [param]
        views = [self.view(shape, strides, dtype) for dtype in dtypes]
        if self.rule and draw.random() < 0.2:
            views[: self.averages] = [None] * self.averages
        if self.rule and (draw.random() < 0.2 or family[0] in INTEGERS):
            views[-1] = None
        return views

    def disturb(self):
        """What may happen to tensors between two launches of one link."""
        draw = self.draw
        views = draw.choice(self.entries)
        i = draw.randrange(len(views))
        how, old = draw.randrange(8), views[i]
        if how == 0:
            self.entries[draw.randrange(len(self.entries))] = self.entry()
        elif how == 1:
            draw.shuffle(self.entries)
        elif old is None or how == 2:
            return
        elif how == 3:
            views[i] = self.view(old.shape, old.stride(), old.dtype)
        elif how == 4:
            old.data = self.view(old.shape, old.stride(), old.dtype)
        elif how == 5 and old.dtype in FLOATS:
            old.data = self.view(old.shape, old.stride(), draw.choice(FLOATS))
        elif how == 6 and span(old.shape, old.stride()) >= old.numel():  # only the strides
            old.as_strided_(old.shape, torch.empty(old.shape).stride())
        elif old.dim():  # at the same address, in the same objects
            for view in filter(torch.is_tensor, views if draw.random() < 0.7 else [old]):
                if view.dim():
                    view.as_strided_((view.shape[0] // 2, *view.shape[1:]), view.stride())

    def written(self):
        """For each entry, the views that a launch may write."""
        for views in self.entries:
            stepped = self.rule and views[-1] is not None
            yield list(filter(torch.is_tensor, views[: -1 if stepped else self.averages]))

    def table(self, *loose):
        columns, stepped = tuple(zip(*self.entries, strict=True)), None
        if self.rule:
            states = dict(enumerate(views[self.averages + 1 : -1] for views in self.entries))
            owners = {i: struct.pack("=qq", i % 2, i) for i in states}
            stepped = Stepped(states, owners, list(states), loose)
        options = {"copied": self.copied, "stepped": stepped, "loose": self.loose}
        return Table(
            columns[: self.averages], columns[self.averages], backend=self.backend, **options
        )

    def launch(self, number):
        """Returns the table that was launched, or the error."""
        draw, count = self.draw, len(self.entries)
        columns = tuple(zip(*self.entries, strict=True))
        self.copied = bytes(draw.random() < 0.1 for _ in range(count))
        weights = tuple(draw.choice([0.0, 0.25, 0.25, 0.75, 1.0]) for _ in range(self.averages))
        loose, step = columns if self.loose else (), None
        if self.rule:
            settings = [x for lr in (0.125, 0.25) for x in (lr, 0, False, False, *self.rule[1])]
            loose, step = columns[-1:], Step(self.rule[0], settings, None, None, torch.ones(count))
        # In a model, a guard would notice that a held tensor has been replaced.
        held = [id(view) for column in columns[: len(columns) - len(loose)] for view in column]
        if self.built_for != (held, self.copied):
            self.link.built, self.built_for = None, (held, self.copied)
        try:
            table = self.link.current(loose)
        except (TypeError, ValueError) as error:
            return error
        table.launch(Rate(weights, number, 7), loose, step)
        return table


def blank(world):
    """Zeroes the views that a launch may write, which leaves the bytes that it may not."""
    for view in chain.from_iterable(world.written()):
        shape = [min(n, 1) if s == 0 else n for n, s in zip(view.shape, view.stride(), strict=True)]
        raw = torch.empty(0, dtype=torch.uint8, device=view.device).set_(view.untyped_storage())
        size = view.itemsize
        strides = [s * size for s in view.stride()]
        raw.as_strided([*shape, size], [*strides, 1], view.storage_offset() * size).fill_(0)


def memory(world):
    return torch.cat(world.buffers)


def rewind(world, saved):
    for buffer, part in zip(world.buffers, saved.split([*map(len, world.buffers)]), strict=True):
        buffer.copy_(part)


def compare(ours, reference, number):
    before = memory(ours)
    outcome, expected = ours.launch(number), reference.launch(number)
    after = memory(ours)
    if isinstance(outcome, Exception):
        assert isinstance(expected, Exception), outcome
        assert torch.equal(after, before)
        return "refused"
    assert not isinstance(expected, Exception), expected
    if not torch.equal(after, memory(reference)):
        for views, wanted in zip(ours.written(), reference.written(), strict=True):
            # NaNs may differ in their bits, and torch's square roots are not exactly rounded.
            floats = [v for v in views if v.dtype not in INTEGERS]
            rooted = floats and ours.rule and ours.rule[0] is rules.rmsprop
            is_inexact = rooted or (floats and ours.backend == "foreach")
            slack = 8 * max(torch.finfo(v.dtype).eps for v in floats) if is_inexact else 0
            if rooted and ours.backend == "foreach":  # the root of a variance that nearly cancels
                slack = max(slack, 1e-3)
            torch.testing.assert_close(views, wanted, rtol=slack, atol=slack, equal_nan=True)
    blank(ours)
    beside = memory(ours)
    rewind(ours, before)
    blank(ours)
    assert torch.equal(beside, memory(ours))
    rewind(ours, after)
    rewind(reference, after)
    return "launched" if outcome.launchers or outcome.lists else "left to the reference"


def check_hostile_lists(kernel, kind):
    outcomes = Counter()
    for seed in range((8 if kernel.interpreted else 40) * EFFORT):
        worlds = [World(seed, kind, name, kernel.device) for name in (kernel.backend, "reference")]
        for number in range(4):
            try:
                outcomes[compare(*worlds, number)] += 1
            except Exception as error:
                raise AssertionError(f"seed {seed}, launch {number}") from error
            for world in worlds:
                world.disturb()
    assert outcomes["launched"] > outcomes["refused"] > 0, outcomes


@pytest.mark.parametrize("kind", ["pairs", "group", "step"])
def test_hostile_lists_give_the_reference_or_change_nothing(kernel, kind):
    check_hostile_lists(kernel, kind)


@pytest.mark.parametrize("kind", ["pairs", "group", "step"])
@pytest.mark.parametrize("engine", ["foreach"], indirect=True)
def test_hostile_lists_with_no_kernel(engine, kind):
    check_hostile_lists(engine, kind)


@pytest.mark.parametrize("loose", [False, True])
def test_a_link_sees_a_change_of_strides_alone(kernel, loose):
    shadow, param = kernel.randn(3, 3), kernel.randn(3, 3)
    link = Link(lambda *_: Table([(shadow,)], (param,), backend=kernel.backend, loose=loose))
    pairs = ((shadow,), (param,)) if loose else ()
    for _ in range(2):
        link.current(pairs).launch(Rate((1.0,)), pairs)
        assert torch.equal(shadow, param)
        param.t_()
