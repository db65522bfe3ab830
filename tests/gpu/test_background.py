"""Updates in the background equal blocking ones, however late the stream or the thread runs."""

import copy
import gc
import os
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from support import assert_same, clones, no_sync
from torch import nn

import tadema
from tadema import schedules
from tadema._core import background
from tadema_kernels.backends import staging

PLACES = [
    pytest.param(("cpu", {"background": True}), id="cpu"),
    pytest.param(("cuda", {"background": True}), id="on-device", marks=pytest.mark.gpu),
    pytest.param(("cuda", {"device": "cpu"}), id="offloaded", marks=pytest.mark.gpu),
]
on_device = pytest.mark.parametrize("place", PLACES[1:2], indirect=True)


class Net(nn.Module):
    """Its forward pass writes one buffer and rebinds another."""

    def __init__(self):
        super().__init__()
        self.weights = nn.ParameterList([torch.randn(n) for n in (300, 500, 400)])
        self.temperature = nn.Parameter(torch.ones(()))
        self.register_buffer("written", torch.zeros(200))
        self.register_buffer("rebound", torch.zeros(3))

    def forward(self):
        self.written += 1
        self.rebound = self.rebound + 1
        return sum(w.square().sum() for w in self.weights) * self.temperature * 1e-3


class Run:
    def __init__(self, device, options, optimizer=torch.optim.SGD, kind=tadema.EMA):
        torch.manual_seed(0)
        self.model = Net().to(device)
        decay = schedules.Constant(0.5)
        decay = decay if kind is tadema.EMA else [decay, schedules.Constant(0.9)]
        options = dict(options)
        self.ema = kind(options.pop("of", lambda model: model)(self.model), decay, **options)
        self.optimizer = optimizer(self.model.parameters(), lr=0.5)
        if optimizer is tadema.optim.SGD:
            self.optimizer.ema = self.ema
        elif optimizer is not None:
            self.claim = self.ema.attach(self.optimizer)

    def backward(self):
        self.optimizer.zero_grad()
        self.model().backward()

    def train(self, steps, between=lambda run, t: None):
        for t in range(steps):
            self.backward()
            self.optimizer.step()
            if not self.ema.attached:
                self.ema.update()
            with torch.no_grad():
                between(self, t)
        return self

    @property
    def job(self):
        return self.ema._engine.averages[0].background.job


@pytest.fixture(params=PLACES)
def place(request, monkeypatch):
    """Each pass is held up, so that whatever does not wait for it gets there first."""
    monkeypatch.setattr(staging, "BUFFER_BYTES", 1024)  # more batches than buffers
    monkeypatch.setattr(background, "_SMALL", 10)
    launch = background.Twin.launch

    def late(twin, *arguments):
        if twin.threaded:
            threading.Event().wait(0.01)
        if request.param[0] == "cuda":
            torch.cuda._sleep(20_000_000)
        launch(twin, *arguments)

    monkeypatch.setattr(background.Twin, "launch", late)
    return request.param


def both(place, options=(), **how):
    device, own = place
    own = {**own, **dict(options)}
    return Run(device, own, **how), Run(device, {**own, "background": False}, **how)


def shadows(run):
    members = run.ema if isinstance(run.ema, tadema.EMAGroup) else [run.ema]
    return [clones(member.shadows) for member in members]


@pytest.mark.parametrize(
    ("options", "how"),
    [
        ({}, {}),
        ({"dtype": torch.bfloat16}, {}),
        ({"every": 2}, {"optimizer": tadema.optim.SGD}),
        ({"sync_every": 4}, {}),
        ({}, {"kind": tadema.EMAGroup}),
        ({"backend": "foreach"}, {}),
        ({"dtype": torch.bfloat16}, {"kind": tadema.EMAGroup, "optimizer": tadema.optim.SGD}),
    ],
)
def test_the_values_are_those_of_the_blocking_update(place, options, how):
    blocking, run = (run.train(6) for run in reversed(both(place, options, **how)))
    assert run.job._launch is not None  # the last pass has not been waited for
    assert_same(shadows(run), shadows(blocking))
    assert_same(run.model.state_dict(), blocking.model.state_dict())


def other_average(run, t):
    if t == 0:
        run.other = tadema.EMA(run.model)
    with run.other.applied():
        run.model()


WRITES = {
    "in place": lambda run, t: run.model.weights[2].mul_(0.9),
    "through data": lambda run, t: run.model.weights[2].data.mul_(0.9),
    "a small tensor, late": lambda run, t: t > 2 and run.model.temperature.data.clamp_(max=-9),
    "a load, late": lambda run, t: t > 2 and run.model.load_state_dict(run.start),
    "a move, late": lambda run, t: t > 2 and run.model.double(),
    "into the state dict, late": lambda run, t: (
        t > 2 and run.model.state_dict()["weights.2"].zero_()
    ),
    "another average": other_average,
}


@pytest.mark.parametrize("write", WRITES)
def test_writes_between_steps_come_after_the_read(place, write):
    runs = both(place)
    for run in runs:
        run.start = clones(run.model.state_dict())
        run.train(5, WRITES[write])
    assert_same(*map(shadows, runs))


def test_a_load_cannot_be_seen_coming_through_a_list_of_parameters(place):
    runs = both(place, {"of": nn.Module.named_parameters})
    for run in runs:
        run.start = clones(run.model.state_dict())
        run.train(5, WRITES["a load, late"])
    assert_same(*map(shadows, runs))


def test_a_layer_may_merge_an_adapter_when_it_is_evaluated(place, monkeypatch):
    def train(layer, mode):
        layer[2].data += -1 if mode else 1

    monkeypatch.setattr(nn.ParameterList, "train", train, raising=False)
    runs = [run.train(5, lambda run, t: t > 2 and run.model.eval()) for run in both(place)]
    assert_same(*map(shadows, runs))


def test_small_tensors_are_not_rounded_to_the_dtype_that_they_once_had(place):
    runs = both(place)
    for run in runs:
        run.model.bfloat16()
        run.train(3).model.float()
        run.train(3)
    assert_same(*map(shadows, runs))


@on_device
def test_the_training_stream_waits_although_another_has_read_the_average(place):
    def look(run, t):
        other.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(other):
            run.ema.state_dict()

    other = torch.cuda.Stream()
    with torch.cuda.stream(torch.cuda.Stream()):
        run, blocking = (run.train(2).train(1, look) for run in both(place))
        assert run.job._waiting == {other, torch.cuda.current_stream()}
        assert_same(shadows(run.train(1)), shadows(blocking.train(1)))


@on_device
def test_a_graph_may_replay_straight_after_an_eager_step(place):
    runs = both(place)
    for run in runs:
        run.train(3).ema.averaged_state_dict()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run.optimizer.step()
        for _ in range(3):
            run.optimizer.step()
            run.optimizer.step()
            graph.replay()
        torch.cuda.synchronize()
    assert_same(*map(shadows, runs))


def test_a_compiled_step_waits_too(place):
    runs = both(place)
    for run in runs:
        step = torch.compile(lambda run=run: run.optimizer.step(), backend="eager")
        for _ in range(2):  # the first compilation outlasts any pass
            run.train(3).backward()
            step()
    assert_same(*map(shadows, runs))


def test_training_goes_on_after_the_main_thread_has_ended(monkeypatch):
    (ended := ThreadPoolExecutor(1)).shutdown()  # as Python does to every pool at that moment
    monkeypatch.setattr(background, "_worker", lambda process: ended)
    assert_same(*[shadows(run.train(3)) for run in both(("cpu", {"background": True}))])


def test_an_interrupt_during_the_wait_leaves_the_pass_counted(monkeypatch):
    run, blocking = both(("cpu", {"background": True}))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(background, "_ALL", set())  # other tests' averages may still be alive
        patch.setattr(
            background.Job, "wait_until_read", lambda job: signal.raise_signal(signal.SIGINT)
        )
        run.train(1)
    assert run.ema.step == 1
    assert_same(shadows(run), shadows(blocking.train(1)))


def test_a_step_made_by_hand_cannot_be_seen_coming(place):
    runs = both(place)
    for run in runs:
        run.claim.remove()
        run.train(5, lambda run, t: t > 2 and run.model.weights[2].data.mul_(0.5))
    assert_same(*map(shadows, runs))


def held_shadow(run):
    shadow = run.ema.shadows["weights.2"]
    run.train(1)
    return shadow.clone()


def held_memory(run):
    shadow = run.ema.shadows["weights.2"].detach()
    run.train(2)
    return shadow.clone()


def applied(run):
    with run.ema.applied():
        return run.model.weights[2].detach().clone()


def after(change):
    return lambda run: (change(run), run.ema.shadows["weights.2"].clone())[1]


@pytest.mark.parametrize(
    "read",
    [
        held_shadow,
        held_memory,
        applied,
        lambda run: run.ema.distance(),
        lambda run: run.ema.averaged_state_dict(),
        lambda run: clones(run.ema.state_dict()["shadows"]),
        lambda run: clones(pickle.loads(pickle.dumps(run.ema)).shadows),
        after(lambda run: run.ema.reset()),
        after(lambda run: run.ema.to("cpu")),
        after(lambda run: run.ema.load_state_dict(run.saved)),
    ],
)
def test_every_read_waits_for_the_result(place, read):
    runs = both(place)
    for run in runs:
        run.saved = copy.deepcopy(run.ema.state_dict())
    assert_same(*[read(run.train(3)) for run in runs])


@contextmanager
def held_up(monkeypatch):
    """The CPU kernel of a pass does not run until the block ends."""
    gate, launch = threading.Event(), background.Table.launch

    def gated(table, *arguments):
        if threading.current_thread() is not threading.main_thread() and not table.leftovers:
            assert gate.wait(60)
        launch(table, *arguments)

    monkeypatch.setattr(background.Table, "launch", gated)
    try:
        yield
    finally:
        gate.set()


@pytest.mark.gpu
@pytest.mark.parametrize("attached", [True, False])
def test_the_next_step_does_not_wait_for_the_cpu_kernel(attached, monkeypatch):
    run, blocking = both(("cuda", {"device": "cpu"}), {"every": 2})
    if not attached:
        run.claim.remove()
    run.train(5).ema.distance()
    with held_up(monkeypatch), no_sync():
        run.train(2)
        assert not run.job.done.done()
    assert_same(shadows(run), shadows(blocking.train(7)))


def test_a_closure_runs_before_the_wait(place):
    run, waited = both(place)[0].train(3), []
    for _ in range(2):
        run.optimizer.step(closure=lambda: (run.backward(), waited.append(not run.job._launch)))
    assert waited == [False, False]
    assert_same(shadows(run), shadows(both(place)[1].train(5)))


@pytest.mark.parametrize("call", [lambda run: run.train(1), shadows])
def test_an_error_surfaces_at_the_next_call(call, monkeypatch):
    run = Run("cpu", {"background": True, "every": 2}).train(1)
    monkeypatch.setattr(background.Twin, "launch", lambda *arguments: 1 / 0)
    run.train(1).job.done.exception()
    with pytest.raises(RuntimeError, match=r"failed in the background.*division by zero"):
        call(run)


def test_updates_leave_the_foreground_once_no_shadow_is_held(place):
    run = both(place)[0].train(3)
    state, job = run.ema.state_dict(), run.job
    assert run.train(1).job is job
    del state
    assert run.train(1).job is not job


@pytest.mark.gpu
def test_an_offloaded_pass_takes_the_stated_memory(monkeypatch):
    monkeypatch.setattr(background, "_SMALL", 10)
    monkeypatch.setattr(staging, "BUFFER_BYTES", 1024)
    background._worker(os.getpid()).submit(int).result()  # an earlier test may have left a pass
    buffers, make = [], staging._new_buffer
    monkeypatch.setattr(staging, "_new_buffer", lambda load: buffers.append(0) or make(load))
    used = []
    for blocks in (True, False):
        gc.collect()
        before = torch.cuda.memory_allocated()
        run = Run("cuda", {"device": "cpu", "background": not blocks}).train(3)
        run.ema.distance()
        used.append(torch.cuda.memory_allocated() - before)
        del run
    assert used[1] - used[0] == 1024 + 3 * 512  # copies of the buffers and temperature; a table
    assert len(buffers) == 2 * 4 * staging.BUFFERS  # of the first copy and three passes


def test_a_model_is_copied_without_the_hook_and_loses_it_with_the_average():
    run = Run("cpu", {"background": True}).train(3)
    model, twin = run.model, pickle.loads(pickle.dumps(run.model))
    twin.load_state_dict(model.state_dict())
    assert model._load_state_dict_pre_hooks
    assert b"tadema" not in pickle.dumps(model)
    del run
    gc.collect()
    assert not model._load_state_dict_pre_hooks


def test_a_target_is_refused():
    with pytest.raises(ValueError, match="leave background unset"):
        tadema.EMA(Net(), schedules.Constant(0.5), target=Net(), background=True)
