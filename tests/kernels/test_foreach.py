"""The back end for wherever no kernel runs. Tests of every `engine` cover it as well."""

import copy
import pickle
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from support import (
    CATCH_UP_ULPS,
    FLOATS,
    assert_near,
    assert_same,
    clones,
    fill,
    has_leftovers,
    oracle_update,
    perturb,
    small_cnn,
    to_numpy,
    ulp,
)
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import tadema
import tadema_kernels as tk
from tadema.compat import swa_utils
from tadema.schedules import Constant, Uniform
from tadema_kernels import link, places
from tadema_kernels.backends import choice
from tadema_kernels.backends.foreach import average, layouts, lists, step
from tadema_kernels.backends.foreach.average import PERIOD

INF, NAN = float("inf"), float("nan")


@pytest.fixture(autouse=True)
def no_extension(monkeypatch):
    """As on a machine with no compiler."""
    monkeypatch.setattr(link, "native_module", lambda: None)
    monkeypatch.setattr(choice, "table_builder", lambda name: None)
    monkeypatch.setattr(choice, "_module_or_reason", lambda name, device: "it was not built")
    monkeypatch.setattr(choice, "_warn_once", lambda reason: None)
    tk.functional._idle_links.cache_clear()
    yield
    tk.functional._idle_links.cache_clear()


@pytest.fixture
def small_batches(monkeypatch):
    """A tiny model then has as many batches, and as many tensors cut in parts, as a large one."""
    for module in (average, step):
        monkeypatch.setattr(module, "batch_size", lambda device: 8)


@contextmanager
def operators():
    calls = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            calls.append(str(operator))
            return operator(*args, **kwargs or {})

    with Counting():
        yield calls


def masked(model):
    model.register_buffer("mask", torch.full((3, 3), -INF).triu(1))
    return model


def layers(count):
    pairs = ((nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in range(count))
    return nn.Sequential(nn.Linear(4, 300), *[layer for pair in pairs for layer in pair])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("count", [1, 40])
def test_an_update_makes_at_most_30_operator_calls(small_batches, count, dtype):
    ema = tadema.EMA(masked(layers(count)).to(dtype), Constant(0.9999))
    assert ema.backend == "foreach"
    ema.update()
    for _ in range(PERIOD + 1):
        with operators() as calls:
            ema.update()
        assert 0 < len(calls) <= 30, calls


def test_copies_groups_drop_ins_and_steps_make_no_call_for_each_tensor():
    def counts(model):
        group, averaged = tadema.EMAGroup(model, [0.9, 0.99]), swa_utils.AveragedModel(model)
        ema = tadema.EMA(model)
        optimizer = tadema.optim.AdamW(model.parameters(), ema=ema)
        for param in model.parameters():
            param.grad = torch.ones_like(param)
        actions = [group.update, optimizer.step, ema.copy_to]
        for action in [*actions, lambda: averaged.update_parameters(model)]:
            action()
            action()
            with operators() as calls:
                action()
            yield len(calls)

    assert list(counts(layers(1))) == list(counts(layers(9)))
    assert max(counts(layers(1))) <= 30


@pytest.mark.parametrize(
    ("shadow", "live", "share"), [(FLOATS[1], FLOATS[1], 16), (FLOATS[1], FLOATS[2], 3)]
)
def test_temporaries_are_a_small_share_of_the_model(shadow, live, share):
    shadows, params = [torch.zeros(1 << 22, dtype=shadow)], [torch.ones(1 << 22, dtype=live)]
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profile:
        tk.ema_update_(shadows, params, 0.999, seed=0)
    allocated = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert 0 < allocated < shadows[0].nbytes / share
    assert_near(shadows[0][::1001], 0.001, 1e-8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("every", [1, 10])
def test_every_element_follows_float64_in_steps_below_an_ulp(small_batches, every, dtype):
    shapes = [(400,), (), (2, 5, 4, 4), (7,), (3, 3)]
    params = [torch.randn(shape).to(dtype) for shape in shapes]
    params[2] = params[2].contiguous(memory_format=torch.channels_last)
    ema = tadema.EMA(params, Constant(0.9999), every=every)
    for shadow in ema.shadows.values():
        shadow.mul_(1 + 1e-3 / every * torch.randn(shadow.shape))
    start = clones(ema.shadows.values())
    for _ in range(10 * PERIOD * every):
        ema.update()
    for shadow, old, param in zip(ema.shadows.values(), start, params, strict=True):
        exact = oracle_update(to_numpy(old), to_numpy(param), 0.9999 ** (10 * PERIOD * every))
        # Rounding to nearest would be up to 305 ulp off. An error may change sign within a period.
        assert (
            np.abs(to_numpy(shadow) - exact) <= 2 * CATCH_UP_ULPS * ulp(np.abs(exact), FLOATS[1])
        ).all()


@pytest.mark.parametrize(
    ("schedule", "live", "decay"),
    [(Constant(0.9999), 1.0005, 0.9999**3000), (Uniform(), 1.05, 10**6 / (10**6 + 3000))],
)
def test_a_late_average_moves_and_repeats_when_resumed(small_batches, schedule, live, decay):
    param = torch.ones(500)
    ema, resumed = (tadema.EMA([param], schedule) for _ in range(2))
    ema.step = 10**6
    param.fill_(live)
    for t in range(3000):
        if t == 2900:
            resumed.load_state_dict(ema.state_dict())
        ema.update()
    for _ in range(100):
        resumed.update()
    assert_same(resumed.shadows["0"], ema.shadows["0"])
    moved = to_numpy(ema.shadows["0"]).mean() - 1
    assert moved == pytest.approx((live - 1) * (1 - decay), rel=0.02)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_batches_have_noise_of_their_own(small_batches, dtype):
    shadow, param = torch.ones(800, dtype=dtype), torch.full((800,), 1 + torch.finfo(dtype).eps)
    tk.ema_update_([shadow], [param], 0.5, seed=0)
    assert len(shadow.view(-1, 8).float().unique(dim=0)) > 60
    assert (shadow == 1).float().mean() == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("start", [1.0, -1.0, 2.0**-20, 0.0])  # the last two are fp16 subnormals
def test_an_ema_rounds_16_bits_without_bias(dtype, start):
    param = torch.full((1 << 17,), start, dtype=dtype)
    ema = tadema.EMA([param], Constant(0.75), dtype=dtype)
    param.copy_(param.nextafter(param + 1))
    ema.update()
    up = (ema.shadows["0"] == param).numpy()
    assert (up | (to_numpy(ema.shadows["0"]) == start)).all()
    assert abs(up.mean() - 0.25) < 0.01
    for lag in (1, 2, 16, 4096, 1 << 16):
        assert abs(np.corrcoef(up[lag:], up[:-lag])[0, 1]) < 0.05


@pytest.mark.parametrize(
    ("dtype", "length", "steps", "decay", "live"),
    [(torch.bfloat16, 4096, 1000, 0.9999, 2), (torch.float16, 1 << 18, 100, 1 - 1e-6, 1.04)],
)
def test_a_slow_16_bit_ema_moves_and_its_constants_stay(dtype, length, steps, decay, live):
    constant = torch.cat([2.0 ** torch.arange(-24, 16), torch.tensor([0, -INF, -1.7, 65504])])
    param = torch.ones(length)
    ema = tadema.EMA([param, constant := constant.to(dtype)], Constant(decay), dtype=dtype)
    held = ema.shadows["1"]
    param.fill_(live)
    for _ in range(steps):
        ema.update()
    assert_same(held, constant)
    moved = to_numpy(ema.shadows["0"]).mean() - 1
    assert moved == pytest.approx((live - 1) * (1 - decay**steps), rel=0.03 if live == 2 else 0.15)


def test_a_mask_is_exact_after_each_update_where_no_read_can_be_seen(small_batches):
    model = masked(layers(2))
    averaged = swa_utils.AveragedModel(
        model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(), use_buffers=True
    )
    ema = tadema.EMA(model, Constant(0.999))
    held = ema.shadows["mask"]
    for _ in range(PERIOD + 2):
        averaged.update_parameters(model)
        ema.update()
        assert_same([averaged.module.mask, held], [model.mask] * 2)


def applied_bias(ema, model):
    with ema.applied():
        return model.bias.detach().clone()


READS = {
    "shadows": lambda ema, model: ema.shadows["bias"],
    "state_dict": lambda ema, model: ema.state_dict()["shadows"]["bias"],
    "export": lambda ema, model: ema.averaged_state_dict()["bias"],
    "applied": applied_bias,
    "pickle": lambda ema, model: pickle.loads(pickle.dumps(ema)).shadows["bias"],
    "target": lambda ema, model: ema._average.target.model.model.bias,
    "sync_every": lambda ema, model: model.bias,
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("bad", [NAN, INF])
def test_a_passing_nan_is_healed_before_any_read(read, bad):
    model = fill(nn.Linear(2, 2), 1)
    options = {"target": {"target": copy.deepcopy(model)}, "sync_every": {"sync_every": 3}}
    ema = tadema.EMA(model, Constant(0.5), **options.get(read, {}))
    for value in (1, bad, 3):
        assert ema.shadows["bias"][1] == 1
        model.bias.data[0] = value
        ema.update()
    assert READS[read](ema, model).tolist() == [3, 1]


def test_a_passing_nan_is_healed_within_a_period_with_no_read(small_batches):
    model = fill(layers(2), 1)
    averaged = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn())
    for value in (1, 1, NAN, *[2] * PERIOD):
        averaged.update_parameters(fill(model, value))
    assert all((param == 2).all() for param in averaged.module.parameters())


def test_the_functions_heal_at_every_call():
    shadow = torch.ones(2)
    for value in (1, NAN, 3, -INF, -INF):
        tk.ema_update_([shadow], [param := torch.tensor([value, 1.0])], 0.9)
        assert_same(shadow, param)


def rebind(model):
    model[1].running_mean = model[1].running_mean + 1


def transpose(model):
    model[1].square.data = model[1].square.data.T


CHANGES = {
    "a rebound buffer": rebind,
    "new data": lambda model: setattr(model[4].bias, "data", torch.randn(2)),
    "other strides at one address": transpose,
    "a negated view": lambda model: setattr(model[1], "square", torch._neg_view(model[1].square)),
    "a new parameter": lambda model: setattr(model[4], "bias", nn.Parameter(torch.randn(2))),
    "a new module": lambda model: model.__setitem__(4, nn.Linear(64, 2)),
    "swapped parameters": lambda model: model[1]._parameters.update(
        weight=model[1].bias, bias=model[1].weight
    ),
    "a cast": lambda model: model.bfloat16(),
    "channels_last": lambda model: model.to(memory_format=torch.channels_last),
}


@pytest.fixture(params=["with torch's private helpers", "without"])
def helpers(request, monkeypatch):
    if request.param == "without":
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
        monkeypatch.setattr(lists, "UNRECORDED", torch.inference_mode)
    else:
        assert lists.UNRECORDED is not torch.inference_mode
    assert (layouts.compiled_check([torch.ones(1)]) is None) == (request.param == "without")


@pytest.mark.parametrize("change", CHANGES)
def test_the_check_in_python_follows(small_batches, helpers, change):
    model = small_cnn()
    model[1].register_buffer("square", torch.randn(9, 9))
    if change == "other strides at one address":
        model.bfloat16()  # so that the buffer is widened in parts, which go by its memory
    emas = [tadema.EMA(model, Constant(0.9), backend=name) for name in (None, "reference")]
    for t in range(4):
        perturb(model, t)
        if t == 2:
            CHANGES[change](model)
        for ema in emas:
            ema.update()
    torch.testing.assert_close(*[dict(ema.shadows) for ema in emas])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: setattr(m[4].bias, "data", m[4].bias.data[:1]), "4.bias.*shape"),
        (lambda m: m[4].bias.untyped_storage().resize_(4), "4.bias.*no memory"),
        (lambda m: setattr(m[1], "running_var", None), "1.running_var"),
        (lambda m: m[2].register_buffer("new", torch.ones(1)), "2.new"),
        (lambda m: m._modules.update({"5": m._modules.pop("4")}), "[45].weight"),
    ],
)
def test_the_check_in_python_refuses(helpers, change, message):
    model = fill(small_cnn(), 0)
    ema = tadema.EMA(model, Constant(0.5))
    ema.update()
    change(fill(model, 1))
    with pytest.raises(ValueError, match=message):
        ema.update()
    assert not ema.shadows["0.weight"].any()


def test_shadows_that_come_to_overlap_are_refused():
    base, other, params = torch.zeros(8), torch.zeros(4), [torch.ones(4)] * 2
    tk.ema_update_([base[:4], other], params, 0.5)
    with pytest.raises(ValueError, match="shares memory"):
        tk.ema_update_([base[:4], base[3:7]], params, 0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("name", "options"),
    [("AdamW", {}), ("RMSprop", {}), ("SGD", {"momentum": 0.9}), ("SGD", {"weight_decay": 0.1})],
)
def test_steps_with_missing_and_transposed_gradients(small_batches, name, options, dtype):
    results = []
    for package in (tadema.optim, torch.optim):
        torch.manual_seed(0)
        params = [nn.Parameter(torch.randn(5, 5, dtype=dtype)) for _ in range(3)]
        optimizer = getattr(package, name)(params, lr=0.01, **options)
        for t in range(5):
            for i, param in enumerate(params):
                grad = torch.randn_like(param)
                param.grad = None if t == i + 1 else grad.T if t == i + 2 else grad
            optimizer.step()
        results.append(params)
    torch.testing.assert_close(*results)


def test_a_freed_gradient_is_refused_after_good_ones():
    param = nn.Parameter(torch.zeros(4))
    optimizer = tadema.optim.SGD([param], lr=1)
    param.grad = torch.ones(4)
    optimizer.step()
    param.grad.untyped_storage().resize_(8)
    with pytest.raises(ValueError, match=r"gradient.*no memory"):
        optimizer.step()
    assert_near(param, -1)


def test_handles_in_place_of_addresses_give_no_false_overlap(monkeypatch):
    """On MPS `data_ptr()` is the address of a small object that stands for the buffer."""
    handles = {}

    def data_ptr(tensor):
        handle = handles.setdefault(tensor.untyped_storage().data_ptr(), 64 * len(handles) + 64)
        return handle + tensor.storage_offset() * tensor.itemsize

    monkeypatch.setattr(torch.Tensor, "data_ptr", data_ptr)
    monkeypatch.setattr(places, "_ADDRESSED", frozenset())
    base, params = torch.zeros(200), [torch.ones(100) for _ in range(3)]
    for backend in ("foreach", "reference"):
        tk.ema_update_([base[:100], base[100:], torch.zeros(100)], params, 0.5, backend=backend)
        with pytest.raises(ValueError, match="shares memory"):
            tk.ema_update_([base[:100], base[99:-1]], params[:2], 0.5, backend=backend)
    assert_near(base, 0.75)


def test_no_tensor_of_a_model_is_left_to_the_reference():
    ema = tadema.EMA(masked(small_cnn()).to(memory_format=torch.channels_last))
    assert not has_leftovers(ema)
