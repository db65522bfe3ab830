"""What keeps an update cheap: few Python calls, no rebuilds, and small shadows in a slab."""

import copy
import gc
import pickle
import pickletools
import sys
import weakref
from collections import Counter
from pathlib import Path

import pytest
import torch
from support import assert_near, assert_same, clones, fill, oracle_tanh, perturb, small_cnn
from torch import nn

import tadema
import tadema_kernels as tk
from tadema.schedules import Adaptive, Constant, HalfLife, InversePower, Tanh, Uniform

PACKAGES = tuple(str(Path(package.__file__).parent) for package in (tadema, tk))


def product_calls(action):
    """The names of the product's Python functions that run in a steady call."""
    for _ in range(3):
        action()
    calls = []

    def note(frame, event, argument):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGES):
            calls.append(frame.f_code.co_name)

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return calls


def stepping(model, ema):
    """Each step has new gradients, at other addresses than the last."""
    optimizer, old = tadema.optim.AdamW(model.parameters(), ema=ema), []

    def step():
        old[:] = [param.grad for param in model.parameters()]
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        optimizer.step()

    return step


@pytest.mark.parametrize(
    "schedule", [Tanh(), Adaptive(), Constant(), InversePower(), HalfLife(9), Uniform()]
)
def test_an_update_makes_at_most_10_calls(schedule, device):
    assert 0 < len(product_calls(tadema.EMA(small_cnn(), schedule).update)) <= 10


def test_a_group_a_target_and_a_fused_step_make_few_calls(device):
    model = small_cnn()
    assert len(product_calls(tadema.EMAGroup(model, [0.9] * 4).update)) <= 16
    assert len(product_calls(tadema.EMA(model, Tanh(), target=small_cnn()).update)) <= 16
    assert len(product_calls(stepping(model, tadema.EMA(model)))) <= 30


def test_new_buffers_and_gradients_cause_no_rebuild(device, monkeypatch):
    model = fill(small_cnn(), 0)
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    ema = tadema.EMA(model, Constant(0.5))
    step = stepping(model, ema)
    step()
    monkeypatch.setattr(tk.Table, "__init__", None)
    for size in range(1, 4):
        model[1].running_mean, model.cache = torch.ones(4), torch.zeros(size)
        step()
    assert_near(ema.shadows["1.running_mean"], 1 - 0.5**3)


def test_a_rebound_buffer_of_a_target_is_written_and_autograd_sees_it():
    model, target = fill(nn.BatchNorm1d(2), 3), nn.BatchNorm1d(2)
    ema = tadema.EMA(model, Constant(0.5), target=target)
    ema.update()
    target.running_mean = torch.zeros(2)
    ema.update()
    assert (target.running_mean.tolist(), target.running_mean._version) == ([3, 3], 1)


def test_a_tie_of_buffers_that_is_broken_by_rebinding():
    model = nn.Sequential(nn.BatchNorm1d(1), nn.BatchNorm1d(1))
    model[1].running_mean = model[0].running_mean
    ema = tadema.EMA(model, Constant(0.5))
    model[1].running_mean = torch.ones(1)
    ema.update()
    assert [ema.shadows[f"{i}.running_mean"].item() for i in range(2)] == [0, 0.5]


def test_saving_one_small_shadow_saves_no_other():
    ema = tadema.EMA(nn.ModuleList(nn.Linear(30, 30) for _ in range(50)))
    assert all(s.untyped_storage().nbytes() == s.nbytes for s in ema.shadows.values())
    assert len(pickle.dumps(ema.state_dict())) < 1.5 * sum(s.nbytes for s in ema.shadows.values())


def test_a_shadow_is_the_average_itself_and_autograd_sees_its_update():
    model = fill(nn.Linear(2, 2), 1)
    ema = tadema.EMA(model, Constant(0.5))
    shadow = ema.shadows["bias"].zero_()
    loss = (shadow * model.bias).sum()
    ema.update()
    assert_near(shadow, 0.5)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("move", ["share_memory_", "assign"])
def test_a_shadow_that_is_given_other_memory_is_followed(move):
    ema = tadema.EMA(fill(nn.Linear(2, 2), 1), Constant(0.5))
    shadow = ema.shadows["bias"]
    if move == "assign":
        shadow.data = torch.zeros(2)
    else:
        shadow.share_memory_().zero_()
    for expected in (0.5, 0.75):
        ema.update()
        assert_near(torch.cat([shadow, ema.shadows["bias"]]), expected)


def test_a_shadow_that_is_moved_long_after_it_was_lent_is_followed():
    model = fill(nn.Linear(2, 2), 0)
    ema = tadema.EMA(model, Constant(0.5))
    stale = ema.shadows["bias"]
    ema.update(fill(model, 1))
    stale.share_memory_()
    ema.update()
    assert_near(torch.cat([stale, ema.shadows["bias"]]), 0.75)


def test_shadows_are_looked_at_only_while_the_user_holds_one():
    ema = tadema.EMA(small_cnn())
    for lend in (lambda: dict(ema.shadows), ema.state_dict, lambda: ema.shadows["0.bias"]):
        held = lend()
        assert "take_back" in product_calls(ema.update)
        del held
        assert "take_back" not in product_calls(ema.update)


@pytest.mark.parametrize("how", ["deleted", "moved"])
def test_memory_is_freed_without_a_garbage_collection(how):
    model = nn.Linear(300, 300)
    ema = tadema.EMA(model)
    optimizer = tadema.optim.SGD(model.parameters(), ema=ema)
    optimizer.step()
    with ema.applied():
        shadow = weakref.ref(ema.shadows["weight"])
    gc.disable()
    try:
        if how == "deleted":
            del ema, optimizer
        else:
            model.double()
            ema.to(None)
        assert shadow() is None
    finally:
        gc.enable()


def test_copy_to_keeps_no_other_model_alive():
    ema, other = tadema.EMA(small_cnn()), small_cnn()
    ema.copy_to(other)
    weight = weakref.ref(other[0].weight)
    del other
    assert weight() is None


@pytest.mark.parametrize("every", [1, 3])
def test_a_count_on_the_device_outlasts_its_window_of_decays(device, counting, monkeypatch, every):
    monkeypatch.setattr("tadema._core.clock._WINDOW", 4)
    model = fill(nn.Linear(1, 1), 0)
    optimizer, ema = torch.optim.SGD(model.parameters(), fused=True), tadema.EMA(model, every=every)
    ema.load_state_dict({**ema.state_dict(), "step": 300})
    ema.attach(optimizer)
    fill(model, 1)
    for attempt in range(16):
        optimizer.found_inf = torch.tensor(2.0 * (attempt % 4 == 1))  # summed over two devices
        optimizer.step()
    remaining = 1.0
    for t in range(301, 313):
        remaining *= oracle_tanh(t)
    assert ema.step == 312
    assert_near(ema.shadows["bias"], 1 - remaining)


def names_in(data):
    """The modules of tadema that a pickle refers to."""
    strings = (argument for _, argument, _ in pickletools.genops(data) if isinstance(argument, str))
    return Counter(s.split()[0] for s in strings if s.startswith("tadema"))


def test_objects_pickle_as_public_names():
    from tadema.compat import swa_utils

    model = small_cnn()
    group = tadema.EMAGroup(model, [0.5, 0.9], trainable_only=True, include="0")
    averaged = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_tadema_multi_avg_fn())
    objects = [tadema.EMA(model, Tanh(), target=small_cnn()), averaged]
    objects.append(tadema.optim.AdamW(model.parameters(), ema=group))
    for step in (objects[0].update, lambda: averaged.update_parameters(model), objects[2].step):
        step()
    public = ["ema", "group", "schedules", "optim.classes", "compat.swa_utils"]
    assert set(names_in(pickle.dumps(objects, 2))) == {f"tadema.{name}" for name in public}


@pytest.mark.parametrize("root", ["model", "ema"])
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_model_that_holds_its_ema_is_duplicated(root, duplicate):
    model = small_cnn()
    model.ema = tadema.EMA(model, Constant(0.5))
    twin = duplicate(model) if root == "model" else duplicate([model.ema, model])[1]
    for each in (model, twin):
        perturb(each, 0)
        each.ema.update()
    assert_same(clones(twin.ema.shadows), clones(model.ema.shadows))
