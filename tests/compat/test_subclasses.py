"""Sharded tensors, other subclasses, and counters that are not on the CPU."""

import pytest
import torch
from dropins import ALL, EmaPytorch, Swa, assert_all
from gpu_support import captured
from support import ROOT, assert_same, fill, perturb, run_python, small_cnn
from torch import nn

from tadema.compat import swa_utils
from tadema.schedules import Tanh


class Remote(torch.Tensor):
    """A counter that claims to be on an accelerator, and logs each read by the host."""

    is_cpu = False
    reads = 0

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.reads += func.__name__ in ("item", "tolist", "__bool__", "__int__", "__float__")
        return super().__torch_function__(func, types, args, kwargs)


@pytest.mark.parametrize("kind", [Swa, EmaPytorch])
@pytest.mark.parametrize("schedule", [None, Tanh()])
def test_a_counter_on_a_device_is_read_only_after_a_load(kind, schedule):
    model = small_cnn()
    options = {"update_after_step": 2, "update_every": 2} if kind is EmaPytorch else {}
    remote, plain = (kind(model, schedule=schedule, **options) for _ in range(2))
    for name, buffer in list(remote.ema.named_buffers(recurse=False)):
        setattr(remote.ema, name, buffer.as_subclass(Remote))
    early = {name: tensor.clone() for name, tensor in plain.ema.state_dict().items()}
    for _ in range(2):
        for step in range(12):
            reads = Remote.reads
            perturb(model, step)
            remote.update()
            plain.update()
            assert (Remote.reads > reads) == (step == 0)
        assert_same(remote.averages(), plain.averages())
        remote.ema.load_state_dict(early)
        plain.ema.load_state_dict(early)


@pytest.mark.parametrize(
    "make",
    [
        swa_utils.get_ema_multi_avg_fn,
        swa_utils.get_swa_multi_avg_fn,
        swa_utils.get_tadema_multi_avg_fn,
    ],
)
def test_the_averaging_functions_leave_a_count_on_its_device(make, monkeypatch):
    monkeypatch.setattr(Remote, "is_cuda", True)  # other devices may lack float64
    live = torch.randn(100).bfloat16()
    ours, expected, reads = torch.zeros_like(live), torch.zeros_like(live), Remote.reads
    make()([ours], [live], torch.tensor(50).as_subclass(Remote))
    make()([expected], [live], 50)
    assert Remote.reads == reads
    assert_same(ours, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ALL)
def test_no_sync_on_a_gpu(kind):
    model = fill(nn.Linear(4, 4).cuda(), 0)
    driver = kind.constant(model, 0.9)
    if isinstance(driver.ema, nn.Module):
        driver.ema.cuda()
    driver.update()
    fill(model, 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        driver.update()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_all(driver.averages(), 0.1)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("kind", ALL)
def test_a_count_that_a_graph_would_freeze_is_refused(kind):
    driver = kind(nn.Linear(4, 4).cuda())
    driver.update()
    with pytest.raises(RuntimeError, match="freeze the count"):
        captured(driver.update)


@pytest.mark.parametrize("kind", ALL)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrapper_subclass_is_averaged_through_its_operators(kind, dtype):
    two = pytest.importorskip("torch.testing._internal.two_tensor").TwoTensor
    model = nn.Linear(2, 2, dtype=dtype)
    model.weight = nn.Parameter(two(torch.ones(2, 2, dtype=dtype), torch.ones(2, 2, dtype=dtype)))
    driver = kind.constant(fill(model, 1), 0.998)
    fill(model, 2)
    for _ in range(150):
        driver.update()
    tolerance = 1e-5 if dtype == torch.float32 else 0.13  # 3 sigma; a frozen one is 0.26 off
    average = driver.averages()
    for tensor in (average["weight"].a, average["weight"].b, average["bias"]):
        assert tensor.double().mean().item() == pytest.approx(2 - 0.998**150, abs=tolerance)


def test_fsdp2_on_two_ranks(tmp_path):
    for kind in ALL:
        pytest.importorskip(kind.original)
    output = run_python(ROOT / "tests/compat/two_ranks.py", tmp_path)
    assert output.count("all agree") == 2
