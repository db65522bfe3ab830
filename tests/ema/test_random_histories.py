"""Random sequences of all that a training script does, against a float64 model of the EMA."""

import copy
import io
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from effort import EFFORT
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from support import FLOATS, assert_same, clones, oracle_tanh, oracle_update, to_numpy, ulp
from torch import nn

import tadema
from tadema.schedules import Constant, Tanh

SCHEDULES = {
    "constant": (Constant(0.75), lambda t: 0.75),
    "slow": (Constant(0.996), lambda t: 0.996),
    "tanh": (Tanh(0.9, tau=3, warmup=2), lambda t: oracle_tanh(t, 0.9, 3, 2)),
}
BUFFERS = ("norm.running_mean", "norm.running_var", "norm.num_batches_tracked")


def network(tied):
    model = nn.ModuleDict(
        {"conv": nn.Conv2d(2, 3, 2), "norm": nn.BatchNorm2d(3), "twin": nn.Conv2d(2, 3, 2)}
    )
    if tied:
        model.twin.weight = model.conv.weight
    return model


@torch.no_grad()
def scramble(model):
    """Far enough that a wrong step shows even in bf16."""
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.copy_(4 * torch.randn(tensor.shape))
    return model


def state(model):
    return clones(model.state_dict())


@dataclass
class Oracle:
    """The average by name, and a bound on each element's rounding error."""

    schedule: str
    start_after: int
    every: int | str
    sync_every: int | None
    buffers: str
    dtype: torch.dtype | None
    frozen: set  # the names that wait to be tracked
    step: int = 0
    kept: float = 1.0  # the product of the decays that wait for a pass
    values: dict = field(default_factory=dict)
    errors: dict = field(default_factory=dict)

    def move(self, live, decay):
        for name, tensor in live.items():
            if (name in BUFFERS and self.buffers == "ignore") or name in self.frozen:
                continue
            copied = name in BUFFERS and (self.buffers == "copy" or "tracked" in name)
            d, new = 0 if copied else decay, to_numpy(tensor)
            old = self.values[name] if d else new
            dtype = self.dtype or torch.float32
            if name in BUFFERS and dtype != torch.float64:
                dtype = torch.float32
            rounding = 4 * ulp(np.maximum(abs(old), abs(new)), dtype)
            self.values[name] = oracle_update(old, new, d)
            self.errors[name] = d * self.errors.get(name, 0) + rounding

    def update(self, live, decay):
        """Returns whether the model is overwritten."""
        self.step += 1
        t = self.step - self.start_after
        syncs = t > 0 and self.sync_every and t % self.sync_every == 0
        self.kept *= 0 if t <= 0 else decay or SCHEDULES[self.schedule][1](t)
        is_due = self.kept <= 0.99 or syncs if self.every == "auto" else t % self.every == 0
        if t <= 0 or is_due:
            self.move(live, self.kept)
            self.kept = 1.0
        return syncs

    def check(self, tensors, others, once=None):
        """`tensors` holds the average, rounded to its dtypes or `once` to that; else `others`."""
        assert tensors.keys() == self.values.keys() | others.keys()
        for name, tensor in tensors.items():
            if name not in self.values:
                assert_same(tensor, others[name])
                continue
            value, bound = self.values[name], 0
            if tensor.is_floating_point():
                bound = self.errors[name] + ulp(abs(value), once or tensor.dtype)
            assert (abs(to_numpy(tensor) - value) <= bound).all(), (name, tensor, value)


outside = precondition(lambda self: not self.blocks)
inside = precondition(lambda self: self.blocks)


class History(RuleBasedStateMachine):
    """`live` is what the model must hold, bit for bit."""

    blocks = ()

    @initialize(
        schedule=st.sampled_from(list(SCHEDULES)),
        start_after=st.sampled_from([0, 1, 4]),
        every=st.sampled_from([1, 1, 3, "auto"]),
        syncs=st.sampled_from([None, 2]),
        buffers=st.sampled_from(["average", "copy", "ignore"]),
        dtype=st.sampled_from([None, None, *FLOATS]),
        kind=st.sampled_from(["plain", "tied", "teacher"]),
        backend=st.sampled_from([None, None, "reference"]),
        frozen=st.booleans(),
        background=st.booleans(),
    )
    def build(
        self, schedule, start_after, every, syncs, buffers, dtype, kind, backend, frozen, background
    ):
        torch.manual_seed(0)
        sync_every = syncs and syncs * (2 if every == "auto" else every)
        timing = {"start_after": start_after, "every": every, "sync_every": sync_every}
        self.options = {"buffers": buffers, "dtype": dtype, "backend": backend}
        self.options["background"] = background and kind != "teacher"
        self.model = scramble(network(kind == "tied"))
        self.model.twin.bias.requires_grad_(not frozen)
        self.teacher = network(False) if kind == "teacher" else None
        self.options |= {"decay": SCHEDULES[schedule][0], **timing}
        self.ema = tadema.EMA(self.model, target=self.teacher, **self.options)
        self.live, self.blocks, self.saved = state(self.model), [], None
        self.oracle = Oracle(
            schedule,
            buffers=buffers,
            dtype=dtype,
            frozen={"twin.bias"} if frozen else set(),
            **timing,
        )
        self.oracle.move(self.live, 0)

    def average(self):
        """Before the start it is the live model, unless a teacher or a block has to hold it."""
        if self.oracle.step < self.oracle.start_after and not (self.teacher or self.blocks):
            self.oracle.move(self.live, 0)
        return self.oracle

    def expect_average_in_model(self, average):
        now = state(self.model)
        average.check(now, self.live)
        self.live = now

    @rule()
    def train(self):
        self.live = state(scramble(self.model))

    @outside
    @rule(
        steps=st.integers(1, 4),
        training=st.booleans(),
        decay=st.sampled_from([None, None, 0.5, 0.997]),
    )
    def update(self, steps, training, decay):
        for _ in range(steps):
            if training or steps > 1:
                self.train()
            self.ema.update(decay=decay)
            if self.oracle.update(self.live, decay):
                self.expect_average_in_model(self.oracle)

    @rule(
        part=st.sampled_from(["", "conv", "norm"]),
        to=st.sampled_from([*FLOATS, torch.channels_last, torch.contiguous_format]),
    )
    def cast(self, part, to):
        key = "dtype" if to in FLOATS else "memory_format"
        self.model.get_submodule(part).to(**{key: to})
        self.live = state(self.model)

    @precondition(lambda self: self.teacher)
    @rule(to=st.sampled_from([{"dtype": torch.float64}, {"memory_format": torch.channels_last}]))
    def convert_the_teacher(self, to):
        self.teacher.to(**to)

    @outside
    @rule(what=st.sampled_from(["parameter", "data", "buffer", "submodule", "all"]))
    def replace(self, what):
        model = self.model
        if what == "parameter":
            model.conv.weight = nn.Parameter(torch.randn_like(model.conv.weight))
        elif what == "data":
            model.conv.bias.data = torch.randn(6)[::2]
        elif what == "buffer":
            model.norm.running_mean = torch.randn(3)
        elif what == "submodule":
            model["norm"] = scramble(nn.BatchNorm2d(3))
        else:
            model.load_state_dict(scramble(network(False)).state_dict(), assign=True)
        self.live = state(model)

    @outside
    @rule(trains=st.booleans())
    def freeze_or_thaw(self, trains):
        self.model.twin.bias.requires_grad_(trains)
        if trains and self.oracle.frozen:
            assert "twin.bias" in self.ema.shadows
            self.join()

    def join(self):
        self.oracle.frozen = set()
        self.oracle.move({"twin.bias": self.live["twin.bias"]}, 0)
        if self.teacher:  # it has the new average from the next update on
            self.ema.copy_to(self.teacher)

    @outside
    @rule()
    def load_into_the_model(self):
        self.model.load_state_dict(scramble(copy.deepcopy(self.model)).state_dict())
        self.live = state(self.model)

    @precondition(lambda self: self.teacher and not self.blocks)
    @rule(assign=st.booleans())
    def load_into_the_teacher(self, assign):
        weights = state(scramble(copy.deepcopy(self.teacher)))
        if self.model.twin.weight is not self.model.conv.weight:
            self.teacher.load_state_dict(clones(weights), assign=assign)
            self.oracle.move(weights, 0)

    @rule(
        setting=st.sampled_from(
            [("schedule", name) for name in SCHEDULES]
            + [("every", 1), ("every", "auto"), ("step", 0), ("step", 7)]
        )
    )
    def assign(self, setting):
        name, value = setting
        self.average()
        setattr(self.ema, name, SCHEDULES[value][0] if name == "schedule" else value)
        setattr(self.oracle, name, value)

    @precondition(lambda self: len(self.blocks) < 2)
    @rule()
    def enter(self):
        average, block = self.average(), self.ema.applied()
        block.__enter__()
        self.blocks.append((block, self.live))
        self.expect_average_in_model(average)

    @inside
    @rule(error=st.sampled_from([None, KeyError, KeyboardInterrupt]))
    def leave(self, error):
        block, before = self.blocks.pop()
        assert not block.__exit__(error, error and error(), None)
        self.expect_back(before)

    def expect_back(self, before):
        kept = self.oracle.frozen  # they are not backed up
        self.live = {n: t if n in kept else before[n].to(t.dtype) for n, t in self.live.items()}

    @precondition(lambda self: len(self.blocks) == 2)
    @rule()
    def leave_the_outer_block_first(self):
        (outer, before), (inner, _) = self.blocks
        self.blocks = []
        for block in (outer, inner):
            block.__exit__(None, None, None)
        self.expect_back(before)

    @inside
    @rule()
    def be_refused_and_leave(self):
        ema, step = self.ema, torch.optim.SGD(self.model.parameters()).step
        loads = [lambda: ema.load_state_dict({}), lambda: self.model.load_state_dict(self.live)]
        for action in (ema.update, ema.reset, ema.copy_to, ema.state_dict, step, *loads):
            with pytest.raises(RuntimeError, match="inside applied"):
                action()
        self.leave(None)

    @precondition(lambda self: not (self.blocks or self.oracle.frozen))
    @rule()
    def be_refused_a_misfit(self):
        bias, self.model.twin.bias = self.model.twin.bias, nn.Parameter(torch.zeros(1))
        may_skip = self.oracle.every != 1 or self.oracle.start_after
        with pytest.raises(ValueError, match=r"twin\.bias"):
            (self.ema.copy_to if may_skip else self.ema.update)()
        self.model.twin.bias = bias

    @outside
    @rule()
    def copy_to_the_model(self):
        average = self.average()
        self.ema.copy_to()
        self.expect_average_in_model(average)

    @rule(dtype=st.sampled_from(FLOATS))
    def copy_to_another(self, dtype):
        other = scramble(network(False)).to(dtype)
        before = state(other)
        self.ema.copy_to(other)
        before |= {name: self.live[name].to(dtype) for name in self.oracle.frozen}
        self.average().check(state(other), before)

    # A rule and not an invariant: a look at the average brings it up to date, which hides faults.
    @rule()
    def export(self):
        exported = self.ema.averaged_state_dict()
        assert [t.dtype for t in exported.values()] == [t.dtype for t in self.live.values()]
        if self.blocks:
            assert_same(dict(exported), self.live)
        else:
            self.average().check(exported, self.live)
        self.average().check(self.ema.shadows, {})

    @outside
    @rule()
    def save(self):
        file = io.BytesIO()
        torch.save(self.ema.state_dict(), file)
        self.saved = file.getvalue(), copy.deepcopy(self.average())

    @precondition(lambda self: self.saved and not self.blocks)
    @rule()
    def load(self):
        self.ema.load_state_dict(torch.load(io.BytesIO(self.saved[0]), weights_only=True))
        had_joined, self.oracle = not self.oracle.frozen, copy.deepcopy(self.saved[1])
        if had_joined and self.oracle.frozen:  # the checkpoint is from before that
            self.join()

    @outside
    @rule(how=st.sampled_from(["checkpoint", "deepcopy"]))
    def resume(self, how):
        if how == "deepcopy":
            self.model, self.teacher, self.ema = copy.deepcopy((self.model, self.teacher, self.ema))
            return
        self.save()
        self.model = scramble(copy.deepcopy(self.model))
        self.model.twin.bias.requires_grad_(not self.oracle.frozen)
        self.teacher = self.teacher and network(False)
        self.ema = tadema.EMA(self.model, target=self.teacher, **self.options)
        self.model.load_state_dict(self.live)
        self.load()

    @outside
    @rule()
    def reset(self):
        self.ema.reset()
        self.oracle.step, self.oracle.kept = 0, 1.0
        self.oracle.move(self.live, 0)

    @invariant()
    def the_model_the_count_and_the_teacher_are_right(self):
        now = self.model.state_dict()
        assert all(torch.equal(now[name], tensor) for name, tensor in self.live.items())
        assert self.ema.step == self.oracle.step
        if self.teacher:
            held = self.teacher.state_dict()
            self.oracle.check({name: held[name] for name in self.oracle.values}, {}, torch.float32)

    def teardown(self):
        while self.blocks:
            self.leave(None)
        if hasattr(self, "oracle"):
            self.the_model_the_count_and_the_teacher_are_right()
            self.export()


TestHistory = History.TestCase
TestHistory.settings = settings(max_examples=50 * EFFORT, stateful_step_count=40)
