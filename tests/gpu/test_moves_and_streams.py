"""A model that changes device between two steps, and an update that changes stream."""

import pytest
import torch
from gpu_support import ON_BOTH_BACK_ENDS, churn, needing_two_cards
from support import assert_near, fill, oracle_update, to_numpy
from torch import nn

import tadema
from tadema.schedules import Constant

ROUTES = [("cpu", "cuda", "cpu"), needing_two_cards(("cuda:0", "cuda:1", "cuda:0"))]
OPTIONS = {"SGD": {"momentum": 0.9}, "RMSprop": {"momentum": 0.5}, "Adam": {}, "AdamW": {}}


def on_both_back_ends(test):
    for mark in ON_BOTH_BACK_ENDS:
        test = mark(test)
    return test


@pytest.mark.gpu
@pytest.mark.parametrize("route", ROUTES, ids=" to ".join)
@pytest.mark.parametrize("averages", [0, 1, 2])
@pytest.mark.parametrize(
    ("name", "mode"),
    [*((name, "plain") for name in OPTIONS), ("SGD", "scaled"), ("AdamW", "scaled")],
)
@pytest.mark.parametrize("moved", ["all", "one layer"])
def test_the_model_moves_between_two_fused_steps(moved, name, mode, averages, route):
    """The steps equal those of torch's optimizer on a twin that stays on the CPU."""
    model, twin = (fill(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), 1) for _ in range(2))
    model.to(route[0])
    group = tadema.EMAGroup(model, [Constant(0.9), Constant(0.5)])
    ema = [None, tadema.EMA(model, Constant(0.5)), group][averages]
    options = {"lr": 0.01, **OPTIONS[name]}
    theirs = getattr(torch.optim, name)(twin.parameters(), **options)
    options |= {"fused": True} if mode == "scaled" else {}
    ours = getattr(tadema.optim, name)(model.parameters(), ema=ema, **options)
    expected = to_numpy(twin[1].weight)
    for t, device in enumerate([device for device in route for _ in range(2)], 1):
        (model if moved == "all" else model[1]).to(device)
        for param in (*model.parameters(), *twin.parameters()):
            param.grad = torch.full_like(param, 1 / t)
        if mode == "scaled":  # as a GradScaler does
            ours.grad_scale, ours.found_inf = torch.tensor([1.0, 0.0], device=device)
        ours.step()
        theirs.step()
        expected = oracle_update(expected, to_numpy(twin[1].weight), 0.5)
        weight = model[1].weight
        assert_near(weight, to_numpy(twin[1].weight))
        assert {s.device for k, s in ours.state[weight].items() if k != "step"} == {weight.device}
        if ema is not None:
            shadow = (ema if averages == 1 else group[1]).shadows["1.weight"]
            assert (ema.step, shadow.device) == (t, weight.device)
            assert_near(shadow, expected)
        if moved == "all" and name != "SGD":
            assert ours.state[weight]["step"].device in (weight.device, torch.device("cpu"))


@on_both_back_ends
@pytest.mark.parametrize("updater", ["function", "ema", "group", "fused"])
def test_a_second_stream_does_not_depend_on_the_first(kernel, updater):
    """The first stream's upload of the table is still queued when the second stream runs."""

    def build():
        param = nn.Parameter(kernel.full(5000, 0))
        param.grad = kernel.full(5000, 0)
        group = tadema.EMAGroup([param], [Constant(0.5), Constant(0.9)], backend=kernel.backend)
        ema = tadema.EMA([param], Constant(0.5), backend=kernel.backend)
        shadow = (group[0] if updater == "group" else ema).shadows["0"]
        param.data = kernel.full(5000, 1)  # at a new address, so the next update needs a new table
        if updater == "function":
            return lambda: kernel.ema_update_([shadow], [param], 0.5), shadow
        if updater == "fused":
            return tadema.optim.SGD([param], ema=ema).step, shadow
        return (group if updater == "group" else ema).update, shadow

    warm_up = build()  # compiling would outlast the sleep
    warm_up[0]()
    update, shadow = build()
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(first):
        torch.cuda._sleep(200_000_000)
        update()
    with torch.cuda.stream(second):
        update()
    second.synchronize()
    first.synchronize()
    assert_near(shadow, 0.75)


@on_both_back_ends
def test_a_queued_update_keeps_its_table_when_its_owner_is_freed(kernel):
    param, side = kernel.full(5000, 0), torch.cuda.Stream()
    ema = tadema.EMA([param], Constant(0.5), backend=kernel.backend)
    shadow = ema.shadows["0"]
    param.fill_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        ema.update()
        side.synchronize()  # the table has arrived
        torch.cuda._sleep(1_000_000_000)
        ema.update()
    del ema
    churn()  # on the default stream, while the side stream sleeps
    assert_near(shadow, 0.75)
