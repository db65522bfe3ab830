"""Bad input gets an error that names the tensor and the cause, and nothing is written."""

import pytest
import torch
from support import assert_near, assert_same
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

import tadema_kernels as tk


def freed(device, offset):
    base = torch.ones(4 + offset, device=device)
    view = base[offset:]
    base.untyped_storage().resize_(0)
    return view


def fake(device):
    with FakeTensorMode():
        return torch.ones(7, device=device)[3:]


BAD = {
    "not a tensor": lambda device: 1.5,
    "not a tensor, but NoneType": lambda device: None,
    r"\(1,\)": lambda device: torch.ones(1, device=device),
    r"\(2, 2\)": lambda device: torch.ones(2, 2, device=device),
    "meta": lambda device: torch.ones(4, device="meta"),
    "lazy": lambda device: torch.nn.UninitializedParameter(),
    "sparse": lambda device: torch.ones(4, device=device).to_sparse(),
    "nested": lambda device: torch.nested.nested_tensor([torch.ones(4)]),
    "no memory": lambda device: freed(device, 0),
    "no memory behind": lambda device: freed(device, 3),
    "has no memory": lambda device: torch._efficientzerotensor(7, device=device)[3:],
    "FakeTensor": fake,
    "TwoTensor": lambda device: TwoTensor(*(torch.ones(7, device=device) for _ in range(2)))[3:],
    "int64": lambda device: torch.ones(4, dtype=torch.int64, device=device),
    "complex64": lambda device: torch.ones(4, dtype=torch.complex64, device=device),
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("cause", BAD)
@pytest.mark.parametrize("side", ["shadows", "params"])
def test_a_bad_tensor(engine, cause, side):
    lists = {
        name: [engine.full(4, v) for _ in range(2)] for name, v in (("shadows", 0), ("params", 1))
    }
    lists[side][1] = BAD[cause](engine.device)
    with pytest.raises((TypeError, ValueError), match=rf"{side}\[1\].*{cause}"):
        engine.ema_update_(lists["shadows"], lists["params"], 0.5)
    assert_same(lists["shadows"][0], engine.full(4, 0))


def test_storage_freed_between_two_calls(engine):
    shadow, param = engine.full(4, 0), engine.full(9, 1)[5:]
    engine.ema_update_([shadow], [param], 0.5)
    param.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"params\[0\] has no memory"):
        engine.ema_update_([shadow], [param], 0.5)


@pytest.mark.parametrize("side", [0, 1])
def test_storage_shrunk_between_two_calls(engine, side):
    pair = [engine.full(400, 0)], [engine.full(400, 1)]
    engine.ema_update_(*pair, 0.5)
    pair[side][0].untyped_storage().resize_(1596)
    with pytest.raises(ValueError, match=r"\[0\] has no memory"):
        engine.ema_update_(*pair, 0.5)


OVERLAPS = {
    "twice": lambda a, b: ([a, a], [b, b]),
    "in part": lambda a, b: ([a[:5], a[4:]], [b[:5], b[4:]]),
    "with its parameter": lambda a, b: ([a[1:]], [a[:-1]]),
    "with another's parameter": lambda a, b: ([a[:4], a[4:]], [a[4:], b[:4]]),
    "inside a longer one": lambda a, b: ([a[6:], b[:8]], [b[:2], a]),
    "expanded": lambda a, b: ([a[:1].expand(8)], [b]),
    "unfolded": lambda a, b: ([a.unfold(0, 4, 2)], [b.unfold(0, 4, 2)]),
}


@pytest.mark.parametrize("case", OVERLAPS)
def test_overlapping_shadows(engine, case):
    a, b = engine.full(8, 0), engine.full(8, 1)
    with pytest.raises(ValueError, match=r"shadows\[\d\].*(shares memory|overlaps)|with shadows"):
        engine.ema_update_(*OVERLAPS[case](a, b), 0.5)
    assert_same([a, b], [engine.full(8, 0), engine.full(8, 1)])


def test_a_strided_view_over_a_dense_shadow_gets_the_reference_result(engine):
    base = engine.full(6, 0)
    engine.ema_update_([base[::2], base], [engine.full(3, 4), engine.full(6, 8)], 0.5)
    assert base.tolist() == [5, 4] * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"decay": -0.1}, r"decay must be in \[0, 1\], not -0.1"),
        ({"decay": 1.5}, "not 1.5"),
        ({"decay": float("nan")}, "not nan"),
        ({"decay": torch.tensor(2.0)}, "not 2.0"),
        ({"decay": torch.ones(2)}, r"one real number.*\(2,\)"),
        ({"decay": "0.9"}, "must be a number"),
        ({"seed": 1.5}, "seed must be an integer"),
        ({"seed": 2**64}, "seed must be"),
        ({"backend": "gpu"}, "'gpu'"),
        ({"params": []}, "1 shadows but 0 params"),
        ({"params": torch.ones(1, 3)}, "params must be a list of tensors"),
        ({"step": 0}, "step must be from 1"),
        ({"step": 1.5}, "step must be an integer"),
        ({"step": 1, "tau": 0}, "tau must be"),
        ({"step": 1, "warmup": -1}, "warmup must be"),
    ],
)
def test_a_bad_argument(arguments, message):
    shadow = torch.zeros(3)
    update = tk.tadema_update_ if "step" in arguments else tk.ema_update_
    with pytest.raises((TypeError, ValueError), match=message):
        update(**{"shadows": [shadow], "params": [torch.ones(3)], "decay": 0.9, **arguments})
    assert not shadow.any()


def test_a_named_back_end_runs_or_raises():
    class Tagged(torch.Tensor):
        pass

    shadow = torch.zeros(4)
    with pytest.raises(RuntimeError, match="'cuda' back end cannot run"):
        tk.ema_update_([shadow], [torch.ones(4)], 0.5, backend="cuda")
    for param in (torch.ones(4).as_subclass(Tagged), torch.ones(4).to(torch.float8_e4m3fn)):
        with pytest.raises(RuntimeError, match=r"'cpu' back end cannot take params\[0\]"):
            tk.ema_update_([shadow], [param], 0.5, backend="cpu")
        tk.ema_update_([shadow], [param], 0.5)
    assert_near(shadow, 0.75)
    with pytest.raises(TypeError, match=r"shadows\[0\] has dtype torch.float8"):
        tk.ema_update_([param], [shadow], 0.5)
