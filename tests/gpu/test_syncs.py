"""The host does not wait for the device in an optimizer's first step, nor between snapshots."""

import copy
from contextlib import nullcontext

import pytest
import torch
from gpu_support import captured
from support import assert_near, no_sync, to_numpy
from torch import nn

import tadema
from tadema.schedules import PowerFunction

pytestmark = pytest.mark.gpu
ON_DEVICE = [("SGD", "fused"), ("RMSprop", "capturable"), ("Adam", "fused"), ("AdamW", "fused")]
ON_DEVICE += [("Adam", "capturable")]


def parameters(count):
    params = [nn.Parameter(torch.ones(5, device="cuda")) for _ in range(count)]
    for param in params:
        param.grad = torch.ones_like(param)
    return params


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize(("name", "flag"), ON_DEVICE)
def test_no_first_optimizer_step_waits(name, flag, scaled):
    """The first of all, a late parameter's, a new group's, and the first after a load."""
    params, options = parameters(4), {"momentum": 0.5} if name == "SGD" else {}
    late, params[2].grad = params[2].grad, None
    verdict = torch.tensor([1.0, 0.0], device="cuda")
    with no_sync():
        ema = tadema.EMA(params)
        optimizer = getattr(tadema.optim, name)(params[:3], ema=ema, **{flag: True}, **options)
        if scaled:
            optimizer.grad_scale, optimizer.found_inf = verdict
        optimizer.step()
        params[2].grad = late
        optimizer.step()
        optimizer.add_param_group({"params": params[3:]})
        optimizer.step()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    with no_sync():
        optimizer.step()
    assert ema.step == 4
    if name != "SGD":
        steps = [optimizer.state[param]["step"] for param in params]
        assert [(step.item(), step.is_cuda) for step in steps] == [(n, True) for n in (4, 4, 3, 2)]


def test_the_first_step_under_a_real_scaler_does_not_wait():
    params, scaler = parameters(3), torch.GradScaler("cuda")
    ema = tadema.EMA(params)
    optimizer = tadema.optim.AdamW(params, fused=True, ema=ema)
    scaler.scale(sum(param.sum() for param in params)).backward()
    with no_sync():
        scaler.step(optimizer)
    assert ema.step == 1


class Recording:
    """A recorded group, whose optimizer is told of overflows as a GradScaler would tell it."""

    def __init__(self, folder, attached=False, **options):
        self.posthoc = pytest.importorskip("tadema.posthoc", exc_type=ImportError)
        self.folder, self.params = folder, parameters(1)
        self.group = tadema.EMAGroup(
            self.params, [PowerFunction(0.05), PowerFunction(0.1)], **options
        )
        if attached:
            self.optimizer = torch.optim.Adam(self.params, 0.1, fused=True)
            self.group.attach(self.optimizer)
        else:
            self.optimizer = tadema.optim.Adam(self.params, 0.1, fused=True, ema=self.group)
        self.recorder = self.posthoc.Recorder(self.group, folder, interval=4)

    def step(self, overflows=False):
        self.optimizer.grad_scale = torch.ones((), device="cuda")
        self.optimizer.found_inf = torch.full((), float(overflows), device="cuda")
        self.optimizer.step()

    def advance(self, steps):
        for _ in range(steps):
            self.step()
            self.recorder.record()

    def snapshots(self):
        return sorted(int(path.stem.rpartition("-")[2]) for path in self.folder.iterdir())


@pytest.mark.parametrize("attached", [False, True])
@pytest.mark.parametrize(("start", "snapshots"), [(0, [0, 4, 8]), (2, [2, 4, 8])])
def test_posthoc_recording_under_a_scaler_waits_only_if_a_snapshot_may_be_due(
    tmp_path, attached, start, snapshots
):
    run = Recording(tmp_path, attached, start_after=start)
    step = most = 0  # `most` is what the step would be with no overflow since the last look
    for attempt in range(14):
        overflows = attempt in (0, 4, 5, 8)  # the first, two just before a snapshot, and another
        step, most = step + (not overflows), most + 1
        may_be_due = any(step - (not overflows) < due <= most for due in snapshots)
        with nullcontext() if may_be_due else no_sync():
            run.step(overflows)
            run.recorder.record()
            run.recorder.record()
        most = step if may_be_due else most
        assert run.snapshots() == [due for due in snapshots if due <= step]
    run.recorder.save()
    result = run.posthoc.synthesize(tmp_path, width=0.1, progress=False)
    assert result.step == run.group.step == 10
    assert_near(result.state_dict["0"], to_numpy(run.group[1].shadows["0"]))


MISTAKES = {
    "from step 5 to 7 unseen": lambda run, saved: (run.step(), run.step()),
    "from step 5 to 1 unseen": lambda run, saved: run.group.load_state_dict(saved),
    "from step 5 to 0 unseen": lambda run, saved: run.group.reset(),
    "was changed": lambda run, saved: setattr(run.group[1], "schedule", 0.9),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_posthoc_recording_under_a_scaler_refuses_at_once(tmp_path, message):
    run = Recording(tmp_path)
    run.advance(1)
    saved = copy.deepcopy(run.group.state_dict())
    run.advance(4)
    MISTAKES[message](run, saved)
    with pytest.raises(RuntimeError, match=message):
        run.recorder.record()


def test_posthoc_recording_under_a_scaler_needs_its_own_checkpoint(tmp_path):
    run = Recording(tmp_path)
    run.advance(5)
    with pytest.raises(RuntimeError, match="not which of them led to step 5"):
        run.posthoc.Recorder(run.group, tmp_path, interval=1000).record()
    saved = copy.deepcopy(run.recorder.state_dict())
    run.advance(1)
    run.recorder.load_state_dict(saved)
    with no_sync():
        run.advance(2)
    run.advance(1)
    assert run.snapshots() == [0, 4, 8]


def test_posthoc_recording_need_not_follow_a_step_that_the_scaler_skipped(tmp_path):
    run = Recording(tmp_path)
    for _ in range(5):
        run.step(overflows=True)
        run.advance(1)
    assert run.snapshots() == [0, 4]


def test_posthoc_recording_sees_replays(tmp_path):
    run = Recording(tmp_path)
    run.advance(1)
    graph = captured(run.optimizer.step)
    for _ in range(4):
        graph.replay()
        run.recorder.record()
    assert run.snapshots() == [0, 4]
    graph.replay()
    graph.replay()
    with pytest.raises(RuntimeError, match="from step 5 to 7 unseen"):
        run.recorder.record()


def test_posthoc_recording_sees_the_last_replay_before_a_release(tmp_path):
    run = Recording(tmp_path)
    run.advance(2)
    graph = captured(run.optimizer.step)
    graph.replay()
    run.recorder.record()
    graph.replay()
    run.group.release()
    run.recorder.record()
    assert run.snapshots() == [0, 4]
