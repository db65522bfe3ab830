"""An average whose update a CUDA graph has captured: what stays right, and what is refused."""

import copy
from importlib import import_module

import pytest
import torch
from gpu_support import ON_BOTH_BACK_ENDS, captured, churn, make_default, needing_two_cards
from support import assert_near, assert_same, clones, fill, oracle_tanh
from torch import nn

import tadema
import tadema_kernels as tk
from tadema.schedules import Constant, Tanh

pytestmark = [*ON_BOTH_BACK_ENDS, pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")]
SCHEDULE = Tanh(tau=2)
REMEDY = r"[Dd]rop the graph and call ema\.release\(\)"
UPDATERS = ["ema", "group", "fused", "fused group", "attached", "attached group"]
OTHER_DEVICES = ["cpu", needing_two_cards("cuda:1")]


@pytest.fixture(autouse=True)
def default_back_end(kernel, monkeypatch):
    make_default(kernel.backend, monkeypatch)


class Run:
    """An average that starts at 0, of weights that stay at 1. It has had one update."""

    def __init__(self, updater):
        self.model = fill(nn.Linear(40, 40, device="cuda"), 0)
        if "group" in updater:
            self.average = tadema.EMAGroup(self.model, [0.5, SCHEDULE])
        else:
            self.average = tadema.EMA(self.model, SCHEDULE)
        self.ema = self.average[1] if "group" in updater else self.average
        fill(self.model, 1)
        for param in self.model.parameters():
            param.grad = torch.zeros_like(param)
        self.update = self.average.update
        if "fused" in updater:
            optimizer = tadema.optim.Adam(
                self.model.parameters(), capturable=True, ema=self.average
            )
            self.update = optimizer.step
        elif "attached" in updater:
            optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
            self.average.attach(optimizer)
            self.update = optimizer.step
        self.update()

    def assert_at(self, step):
        remaining = 1.0
        for t in range(1, step + 1):
            remaining *= oracle_tanh(t, tau=2)
        assert self.average.step == self.ema.step == step
        assert_near(self.ema.shadows["weight"], 1 - remaining)

    def checkpoint(self, **changes):
        """Of the whole average, with `changes` to the settings of `ema`."""
        state = copy.deepcopy(self.average.state_dict())
        state.get("members", {"1": state})["1"].update(changes)
        return state


def replay(graph, times):
    churn()
    for _ in range(times):
        graph.replay()


@pytest.mark.parametrize("updater", UPDATERS)
def test_changes_that_replays_would_miss_are_refused_until_release(updater):
    run = Run(updater)
    settings = [{"start_after": 1}, {"every": 2}, {"sync_every": 9}]
    rescheduled = Run(updater)
    rescheduled.ema.schedule = Constant(0.5)
    checkpoints = [*(run.checkpoint(**change) for change in settings), rescheduled.checkpoint()]
    changes = [lambda state=state: run.average.load_state_dict(state) for state in checkpoints]
    changes += [lambda: setattr(run.ema, "schedule", Constant(0.25)), lambda: run.ema.to("cpu")]
    if torch.cuda.device_count() > 1:
        changes.append(lambda: run.ema.to("cuda:1"))

    graph = captured(run.update)
    for replays, change in enumerate(changes):  # the first comes before any replay
        with pytest.raises(RuntimeError, match=REMEDY):
            change()
        replay(graph, 1)
        run.assert_at(2 + replays)
    assert run.ema.schedule == SCHEDULE

    del graph
    run.average.release()
    for change in changes:
        change()
    run.ema.to(None)
    run.average.update()
    graph = captured(run.average.update)
    replay(graph, 1)
    assert run.average.step == 3
    assert_near(run.ema.shadows["weight"], 1 - oracle_tanh(1, tau=2) * 0.25**2)
    with pytest.raises(RuntimeError, match=REMEDY):
        run.ema.schedule = SCHEDULE


@pytest.mark.parametrize("updater", UPDATERS)
def test_replays_go_on_from_a_load_or_a_reset(updater):
    run = Run(updater)
    first = run.checkpoint()
    run.update()  # so that the checkpoint is from before the count that the graph starts at
    graph = captured(run.update)
    replay(graph, 2)
    fourth = run.checkpoint()
    for state, step in ((first, 1), (fourth, 4)):
        run.average.load_state_dict(state)
        run.assert_at(step)
        replay(graph, 2)
        run.assert_at(step + 2)
    fill(run.model, 0)
    run.average.reset()
    fill(run.model, 1)
    run.assert_at(0)
    replay(graph, 2)
    run.assert_at(2)


@pytest.mark.parametrize("updater", ["ema", "fused group"])
def test_calls_that_change_nothing_for_a_graph_are_allowed(updater):
    run = Run(updater)
    graph = captured(run.update)
    run.ema.schedule = Tanh(tau=2)
    run.ema.to("cuda").to(0).to(None)
    with run.ema.applied(backup_device="cpu"):
        run.ema.averaged_state_dict(device="cpu")
    duplicate = copy.deepcopy(run.ema)
    duplicate.schedule = 0.5
    assert duplicate.to("cpu").shadows["weight"].is_cpu
    replay(graph, 2)
    run.assert_at(3)


@pytest.mark.parametrize("form", [torch.float64, "cpu"])
def test_captured_shadows_do_not_follow_another_model(form):
    run = Run("ema")
    graph = captured(run.update)
    with pytest.raises(RuntimeError, match=REMEDY):
        run.ema.update(copy.deepcopy(run.model).to(form))
    run.ema.update(copy.deepcopy(run.model))
    replay(graph, 1)
    run.assert_at(3)


@pytest.mark.parametrize("updater", ["ema", "group", "fused"])
@pytest.mark.parametrize("form", [torch.float64, *OTHER_DEVICES])
def test_the_average_follows_a_captured_model_that_is_moved_or_cast(updater, form):
    run = Run(updater)
    captured(run.update).replay()
    run.model.to(form)
    run.update()
    shadow, weight = run.ema.shadows["weight"], run.model.weight
    assert (shadow.device, shadow.dtype) == (weight.device, weight.dtype)
    run.ema.to(weight.device)
    run.assert_at(3)


@pytest.mark.parametrize("updater", UPDATERS)
def test_one_update_captured_in_two_graphs(updater):
    """Neither graph may depend on the other's upload of the table, nor on its memory."""
    run = Run(updater)
    first, second = captured(run.update), captured(run.update)
    for graph in (second, first, second):
        replay(graph, 1)
    run.assert_at(4)
    del first, graph
    torch.cuda.empty_cache()
    run.update()
    replay(second, 1)
    run.assert_at(6)


def test_one_call_of_a_function_captured_in_two_graphs(kernel):
    shadow, param = kernel.full(5000, 0), kernel.full(5000, 1)

    def update():
        kernel.ema_update_([shadow], [param], 0.5)

    update()
    first, second = captured(update), captured(update)
    replay(second, 1)
    replay(first, 1)
    del first
    torch.cuda.empty_cache()
    replay(second, 1)
    assert_near(shadow, 1 - 0.5**4)


def split_model(place, device):
    """Layer `place` is on `device`, and the other on the first card."""
    model = fill(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).cuda(), 0)
    model[place].to(device)
    return model


def ema_of(model, **options):
    ema = tadema.EMA(model, Constant(0.5), **options)
    return ema.update, ema


def group_of(model):
    group = tadema.EMAGroup(model, [Constant(0.5), Constant(0.9)])
    return group.update, group[0]


def fused_step_of(model, averaged=slice(None)):
    ema = tadema.EMA(list(model.named_parameters())[averaged], Constant(0.5))
    for param in model.parameters():
        param.grad = torch.zeros_like(param)
    return tadema.optim.Adam(model.named_parameters(), capturable=True, ema=ema).step, ema


def on_first_card(model):
    return copy.deepcopy(model).to("cuda:0")


SPLIT = {
    "the model": ema_of,
    "the model alone": lambda model: ema_of(model, device="cuda:0"),
    "the target": lambda model: ema_of(on_first_card(model), target=model),
    "a group": group_of,
    "a fused step": fused_step_of,
}


@pytest.mark.parametrize("device", OTHER_DEVICES)
@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("split", SPLIT)
def test_capturing_a_tensor_on_another_device_is_refused_by_name(split, place, device):
    model = split_model(place, device)
    update, ema = SPLIT[split](model)
    update()
    before = clones(ema.shadows)
    if split != "the target":
        fill(model, 1)
    with pytest.raises(RuntimeError, match=rf"'{place}\.weight'.* is on (the CPU|cuda:1)"):
        captured(update)
    assert_same(clones(ema.shadows), before)
    ema.schedule = Constant(0.25)  # no graph was made
    update()
    assert ema.step == 2


@pytest.mark.parametrize("device", OTHER_DEVICES)
def test_capturing_a_step_names_a_parameter_that_is_not_averaged(device):
    step, ema = fused_step_of(split_model(1, device), averaged=slice(2))
    step()
    with pytest.raises(RuntimeError, match=r"'1\.weight'.* is on (the CPU|cuda:1)"):
        captured(step)
    assert ema.step == 1


@pytest.mark.parametrize("device", OTHER_DEVICES)
@pytest.mark.parametrize("apart", [["shadows"], ["params"], ["shadows", "params"]], ids="+".join)
def test_capturing_a_function_names_a_tensor_on_another_device(kernel, apart, device):
    lists = {"shadows": [kernel.full(9, 0) for _ in "ab"], "params": [kernel.full(9, 1)] * 2}
    for name in apart:
        lists[name][1] = lists[name][1].to(device)
    tk.ema_update_(**lists, decay=0.5)
    with pytest.raises(RuntimeError, match=rf"({'|'.join(apart)})\[1\] is on (the CPU|cuda:1)"):
        captured(lambda: tk.ema_update_(**lists, decay=0.5))
    for shadow in lists["shadows"]:
        assert_near(shadow, 0.5)


@pytest.mark.parametrize(
    ("function", "name"), [("ema_update_", "decay"), ("tadema_update_", "step")]
)
def test_capturing_a_scalar_in_a_cpu_tensor_is_refused_by_name(kernel, function, name):
    arguments = [kernel.full(9, 0)], [kernel.full(9, 1)], torch.tensor(1.0)
    getattr(kernel, function)(*arguments)
    with pytest.raises(RuntimeError, match=f"{name} is on the CPU"):
        captured(lambda: getattr(kernel, function)(*arguments))


@pytest.mark.parametrize("offloaded", [False, True])
def test_capturing_a_drop_in_names_a_tensor_on_the_cpu(offloaded):
    pytest.importorskip("timm")
    model = split_model(1, "cuda" if offloaded else "cpu")
    ema = import_module("tadema.compat.timm").ModelEmaV3(model, device="cpu" if offloaded else None)
    ema.update(model)
    with pytest.raises(RuntimeError, match=rf"'{int(not offloaded)}\.weight'.* is on the CPU"):
        captured(lambda: ema.update(model))
