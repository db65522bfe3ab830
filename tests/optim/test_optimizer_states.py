"""Unusual states and settings give torch's results."""

import copy

import pytest
import torch
from support import assert_same
from torch import nn

import tadema

OPTIONS = {"Adam": {"amsgrad": True}, "RMSprop": {"momentum": 0.5, "centered": True}}
KEYS = {
    "Adam": "exp_avg exp_avg_sq max_exp_avg_sq",
    "RMSprop": "square_avg grad_avg momentum_buffer",
}


@pytest.mark.parametrize(
    ("name", "key"), [(name, key) for name in KEYS for key in ("step", *KEYS[name].split())]
)
@pytest.mark.parametrize("module", [torch.optim, tadema.optim])
def test_an_incomplete_state_is_refused(device, module, name, key):
    param = nn.Parameter(torch.ones(3))
    param.grad, optimizer = torch.ones(3), getattr(module, name)([param], **OPTIONS[name])
    optimizer.step()
    del optimizer.state[param][key]
    before = param.detach().clone()
    with pytest.raises(KeyError, match=key):
        optimizer.step()
    assert_same(param.detach(), before)


@pytest.mark.parametrize("decay", [0.0, 0.25, 0.9])
@pytest.mark.parametrize("name", OPTIONS)
def test_a_small_gradient_after_a_large_one(engine, name, decay):
    def mean(module, **extra):
        param = nn.Parameter(engine.full(3, 1.0))
        own = {"betas": (decay, 0.99)} if name == "Adam" else {"alpha": decay, "centered": True}
        optimizer = getattr(module, name)([param], **own, **extra)
        for value in (1e4, 1e-5):
            param.grad = engine.full(3, value)
            optimizer.step()
        return optimizer.state[param]["exp_avg" if name == "Adam" else "grad_avg"]

    expected = mean(torch.optim)
    torch.testing.assert_close(
        mean(tadema.optim, backend=engine.backend), expected, rtol=1e-6, atol=0
    )


@pytest.mark.parametrize("between", ["load", "deepcopy", "new group"])
def test_sgds_buffer_starts_undamped_after_steps_that_overflowed(device, between):
    def make():
        return tadema.optim.SGD([param], lr=1, momentum=0.5, dampening=0.75, fused=True)

    param, scaler = nn.Parameter(torch.zeros(3)), torch.GradScaler(device)
    optimizer = make()
    scaler.scale(param.sum() * torch.inf).backward()
    scaler.step(optimizer)
    if between == "load":
        saved, optimizer = optimizer.state_dict(), make()
        optimizer.load_state_dict(saved)
    elif between == "deepcopy":
        param, optimizer = copy.deepcopy((param, optimizer))
    else:
        optimizer.add_param_group({"params": [late := nn.Parameter(torch.zeros(1))]})
        late.grad = torch.ones(1)
    param.grad = torch.ones(3)
    optimizer.step()
    assert_same(param.detach(), -torch.ones(3))
    assert_same(optimizer.state_dict()["state"][0]["momentum_buffer"], torch.ones(3))


def stepped_by(module, name, options, edit):
    """A parameter after three steps, with an edit of the optimizer after the first."""
    param = nn.Parameter(torch.zeros(3))
    param.grad, optimizer = torch.ones(3), getattr(module, name)([param], lr=1.0, **options)
    optimizer.step()
    edit(optimizer)
    optimizer.step()
    optimizer.step()
    return param.detach()


EDITS = {
    "a number among the states": ("Adam", {}, lambda o: o.state.update(global_step=3)),
    "a tuple of parameters": (
        "Adam",
        {},
        lambda o: o.param_groups[0].update(params=tuple(o.param_groups[0]["params"])),
    ),
    "momentum switched on": (
        "SGD",
        {"dampening": 0.5},
        lambda o: o.param_groups[0].update(momentum=0.9),
    ),
    "momentum switched off": (
        "SGD",
        {"dampening": 0.5, "momentum": 0.9},
        lambda o: o.param_groups[0].update(momentum=0),
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_between_steps(edit):
    expected = stepped_by(torch.optim, *EDITS[edit])
    torch.testing.assert_close(stepped_by(tadema.optim, *EDITS[edit]), expected)


def test_a_misspelt_back_end_is_refused_at_once():
    with pytest.raises(ValueError, match="backend must be None or one of"):
        tadema.optim.SGD([nn.Parameter(torch.ones(1))], backend="gpu")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("saver", [torch.optim.SGD, tadema.optim.SGD])
def test_a_16_bit_sgd_takes_the_steps_of_a_distributed_checkpoint_if_it_has_any(saver, tmp_path):
    import torch.distributed.checkpoint as dcp

    def after(steps, kind):
        params = [torch.nn.Parameter(torch.ones(2, dtype=torch.bfloat16)) for _ in range(2)]
        optimizer = kind(params, momentum=0.5)
        for _ in range(steps):
            for param in params:
                param.grad = torch.ones_like(param)
            optimizer.step()
        return optimizer

    dcp.save({"optimizer": after(3, saver)}, checkpoint_id=tmp_path)
    optimizer = after(1, tadema.optim.SGD)
    dcp.load({"optimizer": optimizer}, checkpoint_id=tmp_path)
    torch.save(optimizer.state_dict(), tmp_path / "plain.pt")
    states = torch.load(tmp_path / "plain.pt", weights_only=True)["state"].values()
    assert [state["momentum_buffer"].tolist() for state in states] == [[1.75, 1.75]] * 2
    assert [state.get("step") for state in states] == [None if saver is torch.optim.SGD else 3] * 2
