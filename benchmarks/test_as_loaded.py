"""Weights as files leave them on the CPU: at any byte offset, or in fp16."""

import copy

import peers
import pytest
import torch
from models import build
from race import micros, race

import tadema
import tadema_kernels as tk

TURNS = 5


@pytest.fixture(scope="module", autouse=True)
def on_the_cpu(pytestconfig):
    if pytestconfig.getoption("--device") != "cpu":
        pytest.skip("only the CPU maps weights from a file")


def shifted(tensor, offset):
    memory = torch.empty(tensor.nbytes + offset, dtype=torch.uint8).numpy()
    flat = torch.frombuffer(memory, dtype=tensor.dtype, offset=offset)
    return flat.view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize(
    ("shadow", "param", "offset"),
    [
        ("float32", "float32", 3),
        ("float32", "float32", 4),
        ("float16", "float16", 0),
        ("float16", "float16", 3),
        ("float16", "float32", 0),
        ("float32", "float16", 0),
    ],
)
def test_resnet50(benchmark, record, shadow, param, offset):
    """`_foreach_lerp_` needs one dtype, so it gets the wider one, and freezes fp16 shadows."""
    weights = [weight.detach() / 50 for weight in build("ResNet-50", "cpu").parameters()]

    def lists(shadow, param):
        shadows = [(0.9 * weight).to(getattr(torch, shadow)) for weight in weights]
        return shadows, [shifted(weight.to(getattr(torch, param)), offset) for weight in weights]

    ours, theirs = lists(shadow, param), lists(*[max(shadow, param)] * 2)
    rivals = {"lerp": [lambda: torch._foreach_lerp_(*theirs, 1 - peers.DECAY)]}
    seconds, times = race(benchmark, "cpu", lambda: tk.ema_update_(*ours, peers.DECAY), rivals)
    row = {"shadows": shadow, "parameters": param, "offset, bytes": offset}
    row |= {"tadema µs": micros(seconds), "_foreach_lerp_ µs": micros(times["lerp"])}
    record("ResNet-50, unaligned or in fp16", {**row, "lead": round(times["lerp"] / seconds, 2)})


def gpt2():
    transformers = pytest.importorskip("transformers")
    return transformers.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")


def resnet50():
    return pytest.importorskip("timm").create_model("resnet50.a1_in1k", pretrained=True)


@pytest.fixture(scope="module", params=[gpt2, resnet50])
def pretrained(request):
    """A model as its library loads it, and a copy in freshly allocated memory."""
    try:
        model = request.param()
    except OSError as error:
        pytest.skip(f"the weights could not be downloaded: {error}")
    return request.param.__name__, model, copy.deepcopy(model)


def update(model):
    return tadema.EMA(model).update


def copy_to(model):
    ema = tadema.EMA(model)
    return lambda: ema.copy_to(model)


def adamw_step(model):
    for param in model.parameters():
        param.grad = torch.full_like(param, 1e-3)
    return tadema.optim.AdamW(model.parameters(), lr=1e-6, ema=tadema.EMA(model)).step


@pytest.mark.parametrize("job", [update, copy_to, adamw_step])
def test_pretrained(benchmark, record, pretrained, job):
    name, loaded, fresh = pretrained
    seconds, times = race(benchmark, "cpu", job(loaded), {"fresh": [job(fresh)]}, TURNS)
    unaligned = sum(param.data_ptr() % 64 != 0 for param in loaded.parameters())
    row = {"model": name, "unaligned tensors": unaligned, "job": job.__name__}
    row |= {"as loaded µs": micros(seconds), "fresh µs": micros(times["fresh"])}
    record("Pretrained, as loaded", {**row, "speed": round(times["fresh"] / seconds, 2)})
