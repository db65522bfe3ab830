"""What a GPU update costs the host. Run it on the simulator, where kernels then take no time:

    SIM_MODE=null tests/simulator/run.sh pytest benchmarks/test_host_time.py --device cuda

The times leave out the driver, which on a card adds microseconds to every launch and copy.
"""

import os

import pytest
import torch
from models import build
from race import micros, race, race_in_loop

import tadema

pytestmark = pytest.mark.skipif(os.environ.get("SIM_MODE") != "null", reason="needs SIM_MODE=null")
TABLE = "Host time on the simulator, ResNet-50 (not a GPU's time)"


def row(name, ours, theirs):
    times = {"tadema µs": micros(ours), "torch µs": micros(theirs)}
    return {"call": name, **times, "lead": round(theirs / ours, 2)}


def bare_lerp(tensors):
    live = [tensor.detach() for tensor in tensors if tensor.is_floating_point()]
    shadows = [tensor.clone() for tensor in live]
    return lambda: torch._foreach_lerp_(shadows, live, 0.001)


@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_update(benchmark, record, backend):
    model = build("ResNet-50", "cuda")
    rivals = {"lerp": [bare_lerp(model.state_dict().values())]}
    ours, times = race(benchmark, "cpu", tadema.EMA(model, backend=backend).update, rivals)
    record(TABLE, row(f"EMA.update(), {backend}", ours, times["lerp"]))


@pytest.mark.parametrize("backend", ["cuda", "triton"])
def test_fused_step_with_gradients_that_move(benchmark, record, backend):
    model = build("ResNet-50", "cuda")
    params = list(model.parameters())
    ours = tadema.optim.AdamW(params, ema=tadema.EMA(model, backend=backend))
    theirs, lerp = torch.optim.AdamW(params, fused=True), bare_lerp(params)
    # Three sets, so that each contender finds other addresses than at its last step.
    places = [[torch.empty_like(param) for param in params] for _ in range(3)]

    def move_gradients():
        places.append(places.pop(0))
        for param, grad in zip(params, places[0], strict=True):
            param.grad = grad.detach()

    rivals = [lambda: (theirs.step(), lerp())]
    times = race_in_loop(benchmark, "cpu", move_gradients, ours.step, rivals)
    record(TABLE, row(f"AdamW with its average, {backend}", *times))
