"""Sharded, offloaded and very large models, and updates that are compiled or captured.

An update talks to no other rank, so one process can play rank 0 of many, on torch's fake group.
"""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from models import build, layers, randomise
from race import race, yardstick
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import tadema
import tadema_kernels as tk


@pytest.fixture
def join():
    yield lambda ranks, rank=0: dist.init_process_group(
        "fake", store=FakeStore(), rank=rank, world_size=ranks
    )
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.mark.parametrize(("count", "inputs", "outputs"), [(300, 768, 4), (24, 1024, 1024)])
def test_fsdp2(benchmark, record, device, join, count, inputs, outputs):
    join(2)
    model = fully_shard(
        layers(count, inputs, 2 * outputs, device), mesh=init_device_mesh(device, (2,))
    )
    plain = layers(count, inputs, outputs, device)
    ema, plain_ema = tadema.EMA(model), tadema.EMA(plain)
    randomise(plain)
    params = [param.detach() for param in model.parameters()]
    shadows = [param.clone() for param in params]
    for param in params:
        param.to_local().normal_()
    rivals = {
        "plain": [plain_ema.update],
        "lerp": [lambda: torch._foreach_lerp_(shadows, params, 0.001)],
    }
    ours, times = race(benchmark, device, ema.update, rivals)
    row = {
        "local shards": f"{count} of {inputs * outputs:,}",
        "FSDP2 µs": round(ours * 1e6),
        "plain µs": round(times["plain"] * 1e6),
        "FSDP2 / plain": round(ours / times["plain"], 2),
        "_foreach_lerp_ µs": round(times["lerp"] * 1e6),
        "lead": round(times["lerp"] / ours, 2),
    }
    record("EMA.update() under FSDP2", row)


@pytest.mark.parametrize("ranks", [2, 8, 64])
def test_sharded_over_ranks(benchmark, record, device, join, ranks):
    model, parts = build("ResNet-50", device), []
    single = tadema.EMA(model)
    for rank in range(ranks):
        join(ranks, rank)
        parts.append(tadema.EMA(model, shard=True))
        dist.destroy_process_group()
    randomise(model)
    total = sum(shadow.nbytes for shadow in single.shadows.values())
    held = [sum(s.nbytes for s in part._average.shadows.values()) for part in parts]
    # Rank 0 has the most tensors, and so the most work on the host.
    ours, times = race(benchmark, device, parts[0].update, {"single": [single.update]})
    row = {
        "ranks": ranks,
        "largest part x ranks": round(max(held) * ranks / total, 3),
        "rank 0 µs": round(ours * 1e6),
        "unsharded µs": round(times["single"] * 1e6),
    }
    record("shard=True, ResNet-50", row)


@pytest.mark.parametrize("name", ["600 tensors of 3,072", "ResNet-50", "15", "30", "60"])
def test_time_and_memory_up_to_a_billion_parameters(benchmark, record, device, name):
    script = Path(__file__).with_name("memory.py")
    memory = float(subprocess.check_output([sys.executable, script, device, name], text=True))
    model = layers(int(name), 4096, 4096, device) if name.isdigit() else build(name, device)
    ema = tadema.EMA(model)
    size = sum(param.numel() for param in randomise(model).parameters())
    traffic = 3 * sum(shadow.nbytes for shadow in ema.shadows.values())
    # The CPU's yardstick is as large as the job, and would double the memory needed.
    limit = yardstick(traffic, device) if device == "cuda" else None
    seconds, times = race(benchmark, device, ema.update, {"limit": [limit[0]]} if limit else {})
    row = {
        "model": f"{name} x Linear(4096, 4096)" if name.isdigit() else name,
        "parameters": size,
        "ms": round(seconds * 1e3, 3 if device == "cuda" else 1),
        "ps a parameter": round(seconds / size * 1e12, 2 if device == "cuda" else None),
        "memory / shadows": round(memory, 4),
    }
    if limit:
        row["% of limit"] = round(100 * traffic / seconds / (limit[1] / times["limit"]))
    record("Time and memory, fp32", row)


@pytest.mark.parametrize("name", ["MobileNetV3-Small", "ResNet-50"])
def test_offload(benchmark, record, device, name):
    """The link's limit is one copy of the same bytes into pinned memory."""
    if device == "cpu":
        pytest.skip("offload needs a GPU")
    model = build(name, device)
    ema = tadema.EMA(model, device="cpu")
    size = sum(tensor.nbytes for tensor in randomise(model).state_dict().values())
    source = torch.empty(size, dtype=torch.uint8, device=device)
    pinned = torch.empty_like(source, device="cpu", pin_memory=source.is_cuda)
    ours, times = race(benchmark, device, ema.update, {"link": [lambda: pinned.copy_(source)]})
    row = {
        "model": name,
        "tadema µs": round(ours * 1e6),
        "transfer µs": round(times["link"] * 1e6),
        "% of link": round(100 * times["link"] / ours),
    }
    record("Offload, fp32", row)


def replay_of(update):
    update()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        update()
    return graph.replay


@pytest.mark.parametrize("name", ["MobileNetV3-Small", "ResNet-50"])
def test_compiled_and_captured(benchmark, record, device, name):
    model = build(name, device)
    params = [param.detach() for param in model.parameters()]
    shadows, decay = [torch.randn_like(p) for p in params], torch.tensor(0.999, device=device)
    ema, captured = tadema.EMA(model), tadema.EMA(model)

    def update():
        tk.ema_update_(shadows, params, decay)

    torch.compiler.reset()
    forms = {"ema_update_": [update], "EMA.update()": [ema.update]}
    if device == "cuda":
        forms["EMA.update() replayed"] = [replay_of(captured.update)]
    randomise(model)
    ours, times = race(benchmark, device, torch.compile(update, fullgraph=True), forms)
    times = {"ema_update_ compiled": ours, **times}
    row = {"model": name, **{f"{form} µs": round(s * 1e6) for form, s in times.items()}}
    record("torch.compile and CUDA graphs, fp32", row)
