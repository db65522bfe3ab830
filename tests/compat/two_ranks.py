"""Trains under FSDP2, and checks each drop-in against float64. Run by test_subclasses.py."""

import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from dropins import ALL, OF_LISTS, OF_MODULES
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import tadema


def full(tensors):
    return {name: tensor.full_tensor().detach().double() for name, tensor in tensors.items()}


def check_load_average(model, drivers, expected):
    """Sharded and whole sources, into averages that FSDP2 or `shard` splits."""
    gathered = {name: tensor.float() for name, tensor in expected.items()}
    replica = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 1))
    for state in (*(driver.ema.state_dict() for driver in drivers), gathered):
        for ema in (tadema.EMA(model), tadema.EMA(replica, shard=True)):
            ema.load_average(state, step=500)
            loaded = {name: t.double() for name, t in ema.averaged_state_dict(full=True).items()}
            torch.testing.assert_close(loaded, expected, rtol=1e-6, atol=1e-6)
    # A frozen weight that differs in one rank's shard alone is taken up by both.
    model[0].requires_grad_(False).zero_grad()
    state = {name: tensor.float() for name, tensor in full(model.state_dict()).items()}
    state["0.weight"][0, 0] += 1
    ema = tadema.EMA(model)
    ema.load_average(state, step=500)
    assert set(ema.shadows) == set(state) - {"0.bias"}
    model[0].requires_grad_(True)


def check(rank, folder):
    dist.init_process_group("gloo", Path(folder, "store").as_uri(), rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 1))  # uneven and empty shards
    drivers = [kind.constant(model, 0.9) for kind in OF_MODULES]
    unsharded = OF_MODULES[0].constant(model, 0.9)
    for module in (model, *(driver.module for driver in drivers)):
        fully_shard(module[0], mesh=mesh)
        fully_shard(module, mesh=mesh)
    drivers += [kind.constant(model, 0.9) for kind in OF_LISTS]
    expected = full(model.state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(5):
        model(torch.randn(3, 4) + rank).square().mean().backward()
        optimizer.step()
        for name, live in full(model.state_dict()).items():
            expected[name] = 0.9 * expected[name] + 0.1 * live
        for driver in drivers:
            if type(driver) in OF_MODULES:
                with torch.no_grad():  # leaves full tensors in the root's slots
                    driver.module(torch.ones(1, 4))
            driver.update()
    for driver in drivers:
        torch.testing.assert_close(full(driver.averages()), expected, rtol=1e-6, atol=1e-6)
    check_load_average(model, drivers, expected)
    drivers[-1].ema.copy_to()
    torch.testing.assert_close(full(model.state_dict()), expected, rtol=1e-6, atol=1e-6)
    with pytest.raises(TypeError, match=r"'0\.weight' in the average .* DTensor"):
        unsharded.update()
    dist.destroy_process_group()
    print("all agree", flush=True)


if __name__ == "__main__":
    for kind in ALL:  # once, before the fork
        import_module(kind.original)
    torch.multiprocessing.start_processes(check, (sys.argv[1],), 2, start_method="fork")
