"""One update for each real step of the outermost optimizer, from the weights that it produced."""

import copy
import sys
import threading
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from support import assert_near, oracle_update, to_numpy, torchrun
from torch import nn

import tadema
from tadema.schedules import Constant

pytest.importorskip("timm")
pytorch_optimizer = pytest.importorskip("pytorch_optimizer")


def timm_lookahead(inner):
    return import_module("timm.optim").Lookahead(inner, k=2)


def accelerated(inner):
    return import_module("accelerate").Accelerator(cpu=True).prepare(inner)


class Clamping:
    """No `Optimizer`, and it changes the weights from its first step on."""

    def __init__(self, inner):
        self.hidden, self.param_groups = [inner], inner.param_groups

    def step(self):
        self.hidden[0].step()
        self.param_groups[0]["params"][0].data.clamp_(-0.1, 0.1)


WRAPPERS = {
    "timm": timm_lookahead,
    "pytorch_optimizer": lambda inner: pytorch_optimizer.Lookahead(inner, k=2),
    "TRAC": pytorch_optimizer.TRAC,
    "nested": lambda inner: pytorch_optimizer.Lookahead(timm_lookahead(inner), k=3),
    "accelerated": lambda inner: accelerated(timm_lookahead(inner)),
    "own": Clamping,
}


def assert_follows(ema, model, step):
    expected = to_numpy(model.weight)
    for count in range(1, 7):
        model.zero_grad()
        model(torch.randn(3, 2)).square().sum().backward()
        step()
        expected = oracle_update(expected, to_numpy(model.weight), 0.5)
        assert ema.step == count
        assert_near(ema.shadows["weight"], expected)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("given_to", ["outer", "inner", "fused"])
def test_a_wrapper(wrapper, given_to):
    model = nn.Linear(2, 2)
    ema = tadema.EMA(model, Constant(0.5))
    if given_to == "fused":
        inner = tadema.optim.SGD(model.parameters(), 0.05, ema=ema)
    else:
        inner = torch.optim.SGD(model.parameters(), 0.05)
    outer = WRAPPERS[wrapper](inner)
    if given_to != "fused":
        ema.attach(outer if given_to == "outer" else inner)
    assert_follows(ema, model, outer.step)
    ema.release()
    outer.step()
    assert (ema.step, "step" in vars(outer)) == (6, False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("wrapper", ["timm", "pytorch_optimizer"])
@pytest.mark.parametrize("scheduler_first", [False, True])
def test_a_scheduler_made_before_or_after(wrapper, scheduler_first):
    model = nn.Linear(2, 2)
    optimizer = WRAPPERS[wrapper](torch.optim.SGD(model.parameters(), 0.05))
    ema = tadema.EMA(model, Constant(0.5))
    if not scheduler_first:
        ema.attach(optimizer)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    if scheduler_first:
        ema.attach(optimizer)
    assert_follows(ema, model, lambda: (optimizer.step(), scheduler.step()))
    assert optimizer.param_groups[0]["lr"] == 0.05 / 64


@pytest.mark.parametrize("name", ["SAM", "WSAM"])
def test_sharpness_aware_steps(name):
    model = nn.Linear(2, 2)
    arguments = (model,) * (name == "WSAM") + (model.parameters(), torch.optim.SGD)
    optimizer = getattr(pytorch_optimizer, name)(*arguments, lr=0.05)
    ema = tadema.EMA(model, Constant(0.5))
    ema.attach(optimizer)

    def step():
        optimizer.first_step(zero_grad=True)
        model(torch.ones(2)).square().sum().backward()
        optimizer.second_step()

    assert_follows(ema, model, step)


def test_a_copy_of_a_wrapper_is_not_attached():
    model = nn.Linear(2, 2)
    optimizer, ema = Clamping(torch.optim.SGD(model.parameters())), tadema.EMA(model)
    ema.attach(optimizer)
    copy.deepcopy(optimizer).step()
    assert ema.step == 0
    with pytest.raises(TypeError, match="expected a torch optimizer"):
        tadema.EMA(model).attach(model)


def test_an_unknown_wrapper_leaves_a_running_profiler_alone():
    model = nn.Linear(2, 2)
    inner, ema = torch.optim.SGD(model.parameters()), tadema.EMA(model)
    ema.attach(inner)
    sys.setprofile(profiler := lambda *_: None)
    try:
        with pytest.raises(RuntimeError, match=r"attach\(\) that wrapper"):
            Clamping(inner).step()
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)


def test_a_scaled_step_without_gradients():
    model, scaler = nn.Linear(2, 2), torch.GradScaler("cpu")
    optimizer, ema = torch.optim.AdamW(model.parameters(), fused=True), tadema.EMA(model)
    ema.attach(optimizer)
    scaler.scale(torch.ones(()))
    scaler.step(optimizer)
    assert ema.step == 1


def test_updates_while_another_thread_compiles():
    model = nn.Linear(2, 2)
    plain, attached, fused = (tadema.EMA(model) for _ in range(3))
    optimizer = tadema.optim.SGD(model.parameters(), ema=fused)
    attached.attach(optimizer)
    compiling, done = threading.Event(), threading.Event()

    def backend(graph, inputs):
        compiling.set()
        done.wait(60)
        return graph

    thread = threading.Thread(
        target=torch.compile(lambda x: x + 1, backend=backend), args=[model.bias]
    )
    thread.start()
    try:
        assert compiling.wait(60)
        plain.update()
        optimizer.step()
    finally:
        done.set()
        thread.join()
    assert (plain.step, attached.step, fused.step) == (1, 1, 1)


def test_optimizers_that_shard_the_step(tmp_path):
    pytest.importorskip("transformers")
    if find_spec("deepspeed") is None:
        pytest.skip("DeepSpeed is not installed")
    script = Path(__file__).with_name("sharded_steps.py")
    output = torchrun(2, script, tmp_path, env={"DS_ACCELERATOR": "cpu"}, cwd=tmp_path)
    assert output.count("all passed") == 2
