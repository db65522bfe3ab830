"""A drop-in that writes a model which an EMA is still reading in the background."""

import threading

import pytest
import torch
from support import assert_same

import tadema
from tadema._core import background
from tadema.schedules import Constant


def by_position(model):
    module = pytest.importorskip("tadema.compat.torch_ema")
    return module.ExponentialMovingAverage(model.parameters(), 0.9).copy_to


def by_name(model):
    return pytest.importorskip("tadema.compat.ema_pytorch").EMA(model).copy_params_from_ema_to_model


@pytest.mark.parametrize("writer", [by_position, by_name])
def test_the_write_comes_after_the_read(writer, monkeypatch):
    launch = background.Twin.launch

    def late(*arguments):
        threading.Event().wait(0.03)
        launch(*arguments)

    monkeypatch.setattr(background.Twin, "launch", late)
    model = torch.nn.Linear(128, 128, bias=False)
    write, optimizer = writer(model), torch.optim.SGD(model.parameters(), lr=1)
    emas = [tadema.EMA(model, Constant(0.5), background=each) for each in (False, True)]
    for ema in emas:
        ema.attach(optimizer)
    model.weight.grad = torch.ones(128, 128)
    for _ in range(3):
        optimizer.step()
    write()
    assert_same(*(ema.shadows["weight"] for ema in emas))
