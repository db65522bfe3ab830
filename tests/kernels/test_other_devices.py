"""Devices with no addresses and no float64, for which torch's lazy tensors stand, and AMD's."""

import copy

import pytest
import torch
import torch._lazy.ts_backend
from support import assert_near, assert_same, fill, to_numpy
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import tadema
import tadema_kernels as tk
from tadema.compat import swa_utils
from tadema.schedules import Constant
from tadema_kernels.backends import choice


class NoFloat64(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def __torch_function__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        self.calls += any(isinstance(leaf, torch.Tensor) for leaf in tree_leaves(result))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_cpu:
                assert tensor.dtype != torch.float64, operator
        return result


@pytest.fixture(scope="session")
def lazy_backend():
    torch._lazy.ts_backend.init()


@pytest.fixture
def lazy(lazy_backend):
    with NoFloat64() as mode:
        yield mode


def lazy_model(value, dtype=torch.float32):
    model = fill(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)), value)
    model.register_buffer("mask", torch.tensor([0, -float("inf")]))
    return model.to("lazy", dtype)


@torch.no_grad()
def set_parameters(model, value):
    for param in model.parameters():
        param.fill_(value)
    model[1].num_batches_tracked.add_(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("backend", [None, "reference"])
def test_an_average_of_lazy_tensors(lazy, backend, dtype):
    model = lazy_model(0, dtype)
    ema = tadema.EMA(model, Constant(0.75), backend=backend)
    assert ema.backend == (backend or "foreach")
    set_parameters(model, 1)
    ema.update()
    assert_near(ema.shadows["0.weight"], 0.25)
    assert ema.shadows["1.num_batches_tracked"].item() == 1
    assert ema.shadows["mask"].tolist() == [0, -float("inf")]
    with ema.applied():
        assert_near(model[0].weight, 0.25)
    assert_near(model[0].weight, 1)
    assert_near(ema.averaged_state_dict(device="cpu")["0.bias"], 0.25)
    resumed = tadema.EMA(model, Constant(0.75), backend=backend)
    resumed.load_state_dict(ema.state_dict())
    resumed.update()
    resumed.copy_to()
    assert_near(model[0].weight, 1 - 0.75**2)


def test_lazy_tensors_get_few_operators_and_keep_small_increments(lazy):
    params = [torch.ones(2, device="lazy") for _ in range(40)]
    ema = tadema.EMA(params, Constant(0.9999))
    ema.update()
    before = lazy.calls
    ema.update()
    assert 0 < lazy.calls - before <= 30
    param = torch.ones(64, device="lazy")
    ema = tadema.EMA([param], Constant(0.9999))
    param.copy_(live := torch.linspace(1.0003, 1.0005, 64))
    for _ in range(100):
        ema.update()
        torch._lazy.mark_step()
    moved = to_numpy(ema.shadows["0"]).mean() - 1
    assert moved == pytest.approx((live.mean().item() - 1) * (1 - 0.9999**100), rel=0.1)


def test_the_functions_on_lazy_tensors_and_their_scalars(lazy):
    base, param = torch.zeros(8, device="lazy"), torch.ones(4, device="lazy")
    for backend in (None, "reference"):
        decay = torch.tensor(0.5, device="lazy")
        tk.ema_update_([base[:4], base[4:]], [param, param], decay, backend=backend)
        tk.tadema_update_([param], [base[:4]], torch.tensor(0, device="lazy"), backend=backend)
    assert_near(base, 0.75)
    assert_near(param, 1)  # a step of 0 writes nothing
    with pytest.raises(ValueError, match="shares memory"):
        tk.ema_update_([param, param], [base[:4], base[4:]], 0.5)


def test_a_drop_in_a_target_and_an_offloaded_average_on_lazy_tensors(lazy):
    model, target = lazy_model(0), lazy_model(0)
    function = swa_utils.get_ema_multi_avg_fn(0.75)
    averaged = swa_utils.AveragedModel(model, device="lazy", multi_avg_fn=function)
    emas = [tadema.EMA(model, Constant(0.75), **o) for o in ({"target": target}, {"device": "cpu"})]
    for value in (0, 1):
        set_parameters(model, value)
        averaged.update_parameters(model)
        for ema in emas:
            ema.update()
    for weight in (averaged.module[0].weight, target[0].weight, emas[1].shadows["0.weight"]):
        assert_near(weight, 0.25)


@pytest.mark.parametrize("options", [{}, {"capturable": True}])
def test_a_fused_step_on_lazy_tensors(lazy, options):
    expected = nn.Linear(3, 3)
    model = copy.deepcopy(expected).to("lazy")
    ema = tadema.EMA(model, Constant(0.0))
    ours = tadema.optim.AdamW(model.parameters(), ema=ema, **options)
    for each, optimizer in ((model, ours), (expected, torch.optim.AdamW(expected.parameters()))):
        for _ in range(2):
            for param in each.parameters():
                param.grad = torch.ones_like(param)
            optimizer.step()
    assert_near(model.weight, to_numpy(expected.weight))
    assert_same(ema.shadows["weight"].cpu(), model.weight.detach().cpu())


def test_a_rocm_build_gets_triton_and_never_the_cuda_extension(monkeypatch):
    triton = pytest.importorskip("tadema_kernels.backends.triton")
    monkeypatch.setattr(triton, "INTERPRETED", False)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(choice, "_module_or_reason", choice._module_or_reason.__wrapped__)
    card = torch.device("cuda", 0)
    assert choice.choose(None, card) == "triton"
    with pytest.raises(choice.BackendUnavailableError, match="AMD"):
        choice.choose("cuda", card)
