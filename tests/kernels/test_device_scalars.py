"""A decay or step that the kernel reads itself.

The public functions read a CPU tensor on the host, so these tests hand the rate to a table.
"""

import pytest
import torch
from support import assert_near, assert_same, clones, oracle_tanh

from tadema_kernels import Rate, Table, TanhSettings

TANH = TanhSettings(0.999, 100.0, 9.0)


def lists(engine):
    dtypes = (torch.float64, torch.bfloat16, torch.int32)
    return (
        [*(engine.full(70, value, dtype) for dtype in dtypes), engine.full(1, value, dtypes[1])[0]]
        for value in (0, 1)
    )


def update(engine, shadows, params, **rate):
    Table([tuple(shadows)], tuple(params), backend=engine.backend).launch(Rate((), **rate))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [0.0, 0.3, 0.9])
def test_a_device_decay_acts_as_the_same_number(engine, dtype, value):
    decay = torch.tensor(value, dtype=dtype, device=engine.device)
    shadows, params = lists(engine)
    expected, public = clones(shadows), clones(shadows)
    update(engine, shadows, params, decay=decay)
    engine.ema_update_(expected, params, decay.item(), seed=0)
    engine.ema_update_(public, params, decay, seed=0)
    assert_same(shadows, expected)
    assert_same(public, expected)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.float32, torch.float64])
@pytest.mark.parametrize("step", [1, 77, 5000, 10**9])
def test_the_kernel_evaluates_the_tanh(engine, dtype, step):
    device_step = torch.tensor(step, dtype=dtype, device=engine.device)
    shadows, params = lists(engine)
    public = clones(shadows)
    update(engine, shadows, params, device_step=device_step, tanh=TANH)
    assert_near(shadows[0], 1 - oracle_tanh(step), 1e-15)
    expected, _ = lists(engine)
    engine.tadema_update_(expected, params, step, seed=0)
    engine.tadema_update_(public, params, device_step, seed=0)
    assert_same(shadows[1:], expected[1:])
    assert_same(public[1:], expected[1:])


@pytest.mark.parametrize(
    ("name", "value"),
    [("decay", value) for value in (1.0, 1.5, -0.5, -1e-30, float("nan"))]
    + [("device_step", value) for value in (0, -3, float("nan"), float("inf"))],
)
def test_a_bad_or_skipping_device_value_writes_nothing(engine, name, value):
    shadows, params = lists(engine)
    shadows[0][0] = float("nan")  # an update would replace it with the parameter
    before = clones(shadows)
    scalar = torch.tensor(value, device=engine.device)
    update(engine, shadows, params, tanh=TANH if name == "device_step" else None, **{name: scalar})
    assert_same(shadows, before)
