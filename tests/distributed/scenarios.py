"""What each rank runs under torchrun: `scenarios.py DEVICE FOLDER NAME...`.

Every rank sees the same batches, so an unsharded model in the same process is the yardstick.
"""

import copy
import os
import sys
import traceback
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import (
    assert_near,
    assert_same,
    fill,
    has_leftovers,
    oracle_tanh,
    oracle_update,
    to_numpy,
)
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FullyShardedDataParallel, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tadema
import tadema_kernels as tk
from tadema.schedules import Constant, PowerFunction, Tanh
from tadema_kernels import whole

SCHEDULE = Tanh(tau=2)


def build(device="cpu"):
    """Its last layer leaves some ranks an empty shard, and 5 rows split evenly over none."""
    torch.manual_seed(0)
    block = nn.Sequential(nn.Linear(5, 12), nn.ReLU(), nn.Linear(12, 5))
    layers = [nn.Linear(5, 5), nn.BatchNorm1d(5), block, nn.Linear(5, 5), nn.Linear(5, 1)]
    layers[3].weight = layers[0].weight
    return nn.Sequential(*layers).to(device)


def mesh(*shape, names=None):
    return init_device_mesh(DEVICE, shape or (dist.get_world_size(),), mesh_dim_names=names)


def shard(model, on=None, **options):
    on = on or mesh()
    fully_shard(model[2], mesh=on, **options)
    return fully_shard(model, mesh=on, **options)


def batch(seed):
    return torch.randn(8, 5, generator=torch.Generator().manual_seed(seed)).to(DEVICE)


def gathered(tensors):
    return {name: whole(tensor).detach().clone() for name, tensor in tensors.items()}


@contextmanager
def no_collectives():
    group = dist.distributed_c10d._get_default_group()
    before = group._get_sequence_number_for_group()
    yield
    assert group._get_sequence_number_for_group() == before
    dist.all_reduce(torch.zeros(1, device=DEVICE))
    assert group._get_sequence_number_for_group() > before


def train(model, ema, steps=range(1, 5), exact=None, plain_model=None):
    """Returns the float64 average of the weights that the model really had."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1, foreach=False)

    def weights():
        state = gathered((plain_model or model).state_dict())
        return {name: to_numpy(tensor) for name, tensor in state.items()}

    exact = exact or weights()
    for t in steps:
        optimizer.zero_grad()
        model(batch(t)).square().mean().backward()
        optimizer.step()
        live = weights()
        if t % 2:  # leaves temporary full parameters in the slots
            with torch.no_grad():
                model.eval()(batch(0))
            model.train()
        with no_collectives():
            ema.update()
        for name, value in live.items():
            decay = 0 if "num_batches" in name else oracle_tanh(t, tau=2)
            exact[name] = oracle_update(exact[name], value, decay)
    return exact


def assert_average(tensors, exact):
    assert sorted(tensors) == sorted(exact)
    for name, tensor in tensors.items():
        assert_near(whole(tensor), exact[name])


def assert_distance(model, ema, exact):
    distance = ema.distance()
    live = gathered(getattr(model, "module", model).state_dict())
    live = {name: to_numpy(live[name]) for name, _ in build().named_parameters()}
    gap = sum(((value - exact[name]) ** 2).sum() for name, value in live.items())
    assert_near(distance, (gap / sum((value**2).sum() for value in live.values())) ** 0.5, 1e-5)
    assert distance > 1e-3


@torch.no_grad()
def assert_evaluates_as_unsharded(model, ema, exact):
    plain = build(DEVICE).eval()
    exported = ema.averaged_state_dict(full=True, device="cpu")
    assert all(type(tensor) is torch.Tensor and tensor.is_cpu for tensor in exported.values())
    assert_average(exported, exact)
    assert_distance(model, ema, exact)
    plain.load_state_dict(exported)
    live = model.eval()(batch(9))
    for _ in range(2):
        with ema.applied():
            torch.testing.assert_close(model(batch(9)), plain(batch(9)))
        assert_same(model(batch(9)), live)
    assert not torch.allclose(live, plain(batch(9)))
    other = build(DEVICE)
    ema.copy_to(other)
    assert_average(other.state_dict(), exact)
    ema.copy_to()
    torch.testing.assert_close(model(batch(9)), plain(batch(9)))


def fsdp():
    for reshard in (True, False, None):
        model = shard(build(DEVICE), reshard_after_forward=reshard)
        ema = tadema.EMA(model, SCHEDULE)
        exact = train(model, ema)
        (table,) = ema._engine.link.current().parts
        assert (len(table.launchers), table.leftovers) == (1, None)
        assert_evaluates_as_unsharded(model, ema, exact)


def fsdp_built_early_or_late_or_on_a_part():
    model = build(DEVICE)
    early = tadema.EMA(model, SCHEDULE)
    shard(model, reshard_after_forward=False)
    with torch.no_grad():
        model.eval()(batch(0))
    late, part = tadema.EMA(model.train(), SCHEDULE), tadema.EMA(model[4], Constant(1))
    first = gathered(part.shadows)
    for module in (model, model[2]):  # or the optimizer would get the temporary parameters
        module.reshard()
    assert_average(early.shadows, train(model, early))
    assert late.shadows["4.weight"].placements == early.shadows["4.weight"].placements
    with torch.no_grad():
        live = model.eval()(batch(0))
        with part.applied():  # its parameters are sharded by an ancestor
            assert not torch.allclose(model(batch(0)), live)
            assert_same(gathered(model[4].state_dict()), first)


def fsdp_with_wrappers_and_mixed_precision():
    model = build(DEVICE)
    model[2] = checkpoint_wrapper(model[2])
    ema = tadema.EMA(shard(model), SCHEDULE)
    exact = train(model, ema)
    assert sorted(ema.shadows) == sorted(build().state_dict())
    assert_evaluates_as_unsharded(model, ema, exact)
    half = tadema.EMA(shard(build(DEVICE).bfloat16()))
    assert half.shadows["0.weight"].dtype == torch.float32
    assert half.averaged_state_dict()["0.weight"].dtype == torch.bfloat16


@torch.no_grad()
def fsdp_through_lists_of_parameters():
    from tadema.compat.diffusers import EMAModel

    model = shard(build(DEVICE), reshard_after_forward=False).eval()
    drop_in, parameters = EMAModel(model.parameters()), list(model.parameters())
    first = model(batch(0))
    ema = tadema.EMA(model.named_parameters())  # of temporary full parameters
    for parameter in parameters:
        parameter += 1
    for module in (model, model[2]):
        module.reshard()
    live = model(batch(0))
    with ema.applied():
        assert_same(model(batch(0)), first)
    assert_same(model(batch(0)), live)
    drop_in.store(model.parameters())
    drop_in.copy_to(model.parameters())
    assert_same(model(batch(0)), first)
    drop_in.restore(model.parameters())
    assert_same(model(batch(0)), live)
    if dist.get_world_size() > 1:
        sent = [drop_in.state_dict()]
        dist.broadcast_object_list(sent)
        with pytest.raises(ValueError, match="only the shards of the rank that saved it"):
            drop_in.load_state_dict(copy.deepcopy(sent[0]))


def split_block(model, on):
    parallelize_module(model[2], on, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return model


def tensor_parallel():
    model = split_block(build(DEVICE), mesh())
    ema = tadema.EMA(model, SCHEDULE)
    assert_evaluates_as_unsharded(model, ema, train(model, ema))


def two_dimensional_meshes():
    grid = mesh(2, 2, names=("data", "tensor"))
    both = shard(split_block(build(DEVICE), grid["tensor"]), grid["data"])
    partly = shard(build(DEVICE), reshard_after_forward=2)
    for model in (shard(build(DEVICE), grid), both, partly):
        ema = tadema.EMA(model, SCHEDULE)
        exact = train(model, ema)
        ema.load_state_dict({**ema.state_dict(), "shadows": gathered(ema.shadows)})
        assert_evaluates_as_unsharded(model, ema, exact)


def fsdp_teacher_group_and_sync():
    model, teacher = shard(build(DEVICE)), shard(build(DEVICE), reshard_after_forward=False).eval()
    ema = tadema.EMA(model, SCHEDULE, target=teacher)
    group = tadema.EMAGroup(model, [Constant(0.5), SCHEDULE])
    with torch.no_grad():
        teacher(batch(0))

    class Both:
        def update(self):
            ema.update()
            group.update()

    exact = train(model, Both())
    assert not has_leftovers(group)
    assert_average(group[1].shadows, exact)
    with torch.no_grad(), ema.applied():
        torch.testing.assert_close(teacher(batch(9)), model.eval()(batch(9)))
    synced = tadema.EMA(model.train(), SCHEDULE, sync_every=1)
    train(model, synced, [1])
    assert_same(gathered(model.state_dict()), gathered(synced.shadows))


def fused_optimizers():
    for wrap in (shard, lambda model: split_block(model, mesh()), "ddp"):
        results = []
        for module in (tadema.optim, torch.optim):
            model = build(DEVICE)
            if wrap == "ddp":
                model = nn.parallel.DistributedDataParallel(model)
            ema = tadema.EMA(model if wrap == "ddp" else wrap(model), SCHEDULE, shard=wrap == "ddp")
            optimizer = module.AdamW(model.parameters(), 0.01, eps=1e-3, foreach=False)
            if module is torch.optim:
                ema.attach(optimizer)
            else:
                optimizer.ema = ema
            for t in range(3):
                optimizer.zero_grad()
                model(batch(t)).square().mean().backward()
                optimizer.step()
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            results.append([gathered(model.state_dict()), gathered(ema.shadows)])
        torch.testing.assert_close(*results)


def partial_gradients_are_summed():
    param = nn.Parameter(distribute_tensor(torch.zeros(3, device=DEVICE), mesh(), [Replicate()]))
    rows = torch.ones(dist.get_world_size(), 3, device=DEVICE)
    param.grad = distribute_tensor(rows, param.device_mesh, [Shard(0)]).sum(0)
    tadema.optim.SGD([param], 1.0).step()
    assert_near(param.to_local(), -dist.get_world_size())


def functions_take_dtensors():
    on = mesh()
    shadow, param = (distribute_tensor(torch.full((7, 7), v), on, [Shard(0)]) for v in (0.0, 1.0))
    version = shadow._version
    for backend in (None, "reference"):
        tk.ema_update_([shadow], [param], 0.5, backend=backend)
    assert shadow._version > version
    for other in (param.redistribute(placements=[Shard(1)]), param.to_local()):
        for _ in range(2):
            with pytest.raises(ValueError, match=r"shadows\[0\] and params\[0\] are not sharded"):
                tk.ema_update_([shadow], [other], 0.5)
    assert_near(shadow.full_tensor(), 0.75)


def sharded_over_ranks():
    ranks = dist.get_world_size()
    for group in (True, dist.new_group(list(range(ranks)))):
        plain = build(DEVICE)
        model = nn.parallel.DistributedDataParallel(plain)
        ema = tadema.EMA(model, SCHEDULE, shard=group)
        assert_evaluates_as_unsharded(model, ema, train(model, ema, plain_model=plain))

    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(40, 300, 3), nn.Embedding(1, 30_001), nn.Linear(99, 99))
    ema = tadema.EMA(model.to(DEVICE), Constant(0.5), shard=True)
    single = tadema.EMA(model, Constant(0.5))
    own = sum(shadow.nbytes for shadow in ema._average.shadows.values())
    assert own <= 1.05 / ranks * sum(shadow.nbytes for shadow in single.shadows.values())
    for change in (torch.float32, torch.channels_last, torch.bfloat16):
        key = "dtype" if isinstance(change, torch.dtype) else "memory_format"
        for param in model.to(**{key: change}).parameters():
            param.data += 1
        ema.update()
        single.update()
    assert_same(dict(ema.shadows), dict(single.shadows))

    layer = nn.Linear(100, 100, device=DEVICE)
    ema = tadema.EMA(layer, Constant(0.5), shard=True, background=True)
    ema.attach(optimizer := torch.optim.SGD(layer.parameters()))
    for _ in range(3):
        optimizer.step()
    assert ema._average.background.job._launch is not None
    layer.load_state_dict(dict(layer.named_parameters()))
    assert ema._average.background.job._launch is None  # the load has waited for the read

    number = torch.zeros((), device=DEVICE)  # most ranks get nothing
    ema = tadema.EMA([number], Constant(0.5), shard=True, device="cpu")
    number += 1
    ema.update()
    assert ema.shadows["0"] == 0.5


def refusals():
    for options, message in (
        ({"model": shard(build(DEVICE)), "shard": True}, "is a DTensor"),
        ({"shard": True, "sync_every": 2}, "need the whole average"),
        ({"shard": "yes"}, "bool or a process group"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            tadema.EMA(**{"model": build(DEVICE), **options})
    inner = build(DEVICE)
    with pytest.raises(ValueError, match="attach"):
        ZeroRedundancyOptimizer(inner.parameters(), tadema.optim.SGD, ema=tadema.EMA(inner))
    for original in (False, True):
        inner = build(DEVICE)
        early = tadema.EMA(inner)
        place = next(inner.parameters()).device
        model = FullyShardedDataParallel(inner, use_orig_params=original, device_id=place)
        for given in (model, inner[1], model.parameters()):
            with pytest.raises(TypeError, match="FSDP1"):
                tadema.EMA(given)
        with pytest.raises(TypeError, match="FSDP1"):
            early.update()


def variants():
    yield "fsdp", shard(build(DEVICE)), {}
    yield "ranks", build(DEVICE), {"shard": True}


def snapshots():
    from tadema import posthoc

    offloaded = [
        ("on-cpu", shard(build(DEVICE)), {"device": "cpu"}),
        ("ranks-on-cpu", build(DEVICE), {"shard": True, "device": "cpu"}),
    ]
    if DEVICE == "cuda":
        offloaded.append(("offload", shard(build(DEVICE), offload_policy=CPUOffloadPolicy()), {}))
    for name, model, options in (*variants(), *offloaded):
        widths = [PowerFunction(0.05), PowerFunction(0.1)]
        group = tadema.EMAGroup(model, widths, **options)
        folder = FOLDER / f"snapshots-{name}-{dist.get_world_size()}"
        recorder = posthoc.Recorder(group, folder, interval=4)
        for t in range(1, 5):
            train(model, group, [t])
            recorder.record()
        dist.barrier()
        result = posthoc.synthesize(folder, width=0.1, progress=False)
        expected = group[1].averaged_state_dict(full=True, device="cpu")
        torch.testing.assert_close(dict(result.state_dict), dict(expected))


def files_of_one_rank():
    """Each rank resumes from its own file. With rank 0's, all refuse and none changes."""
    rank = dist.get_rank()
    for number, wrap in enumerate((shard, lambda model: split_block(model, mesh()))):
        saved = tadema.EMAGroup(model := wrap(build(DEVICE)), [SCHEDULE, Constant(0.5)])
        train(model, saved, [2])
        torch.save(saved.state_dict(), FOLDER / f"{number}-rank-{rank}.pt")
        dist.barrier()
        group = tadema.EMAGroup(wrap(build(DEVICE)), [SCHEDULE, Constant(0.5)])
        before = gathered(group[1].shadows)
        state = torch.load(FOLDER / f"{number}-rank-0.pt", "cpu")
        member = state["members"]["1"]
        for into, given in ((group, state), (group[1], member)):
            with pytest.raises(ValueError, match="only the shards of the rank that saved it"):
                into.load_state_dict(given)
        assert group.step == 0
        assert_same(gathered(group[1].shadows), before)
        group.load_state_dict(torch.load(FOLDER / f"{number}-rank-{rank}.pt", "cpu"))
        assert_same(gathered(group[1].shadows), gathered(saved[1].shadows))

    sent = [tadema.EMA(build(DEVICE), shard=True)]
    dist.broadcast_object_list(sent)  # pickled on rank 0
    if rank:
        with pytest.raises(RuntimeError, match="only rank 0's part"):
            sent[0].update()


def a_refused_distributed_load():
    for name, model, options in variants():
        ema, path = tadema.EMA(model, SCHEDULE, **options), FOLDER / f"newer-{name}"
        train(model, ema, [2])
        dcp.save({"ema": {**ema.state_dict(), "format_version": 99}}, checkpoint_id=path)
        train(model, ema, [4])
        before = gathered(ema.shadows)
        with pytest.raises(ValueError, match="format version 99"):
            dcp.load({"ema": ema}, checkpoint_id=path)
        assert_same(gathered(ema.shadows), before)


@torch.no_grad()
def writes_wait_for_uploads():
    """Each forward pass is still queued, with its uploads, when the shards are next written."""

    def offloaded(value):
        model = fill(nn.Sequential(nn.Linear(5, 5, bias=False)), value).to(DEVICE)
        return fully_shard(model, mesh=mesh(), offload_policy=CPUOffloadPolicy())

    def queued(model):
        torch.cuda._sleep(100_000_000)
        return model(ones)

    ones, model, teacher = torch.ones(5, device=DEVICE), offloaded(1), offloaded(0)
    ema = tadema.EMA(model, Constant(0.5), target=teacher)
    fill(model, 3)
    outputs = [queued(model)]
    with ema.applied():
        outputs.append(queued(model))
    outputs.append(queued(teacher))
    ema.update()
    outputs.append(queued(model))
    ema.copy_to()
    outputs.append(queued(model))
    assert [output[0].item() / 5 for output in outputs] == [3, 1, 1, 3, 2]


def save():
    for name, model, options in variants():
        ema = tadema.EMA(model, SCHEDULE, **options)
        train(model, ema)
        dcp.save({"ema": ema}, checkpoint_id=FOLDER / name)
        expected = gathered(ema.shadows)
        if dist.get_rank() == 0:
            torch.save(expected, FOLDER / f"{name}.pt")


def load():
    for saved in ("fsdp", "ranks"):
        for _, model, options in variants():
            ema = tadema.EMA(model, **options)
            dcp.load({"ema": ema}, checkpoint_id=FOLDER / saved)
            assert (ema.step, ema.schedule) == (4, SCHEDULE)
            assert_same(gathered(ema.shadows), torch.load(FOLDER / f"{saved}.pt", "cpu"))


if __name__ == "__main__":
    DEVICE, FOLDER = sys.argv[1], Path(sys.argv[2])
    if DEVICE == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
    for scenario in sys.argv[3:]:
        try:
            globals()[scenario]()
        except BaseException:
            traceback.print_exc()
            os._exit(1)  # the other ranks may be waiting in a collective
        dist.barrier()
        if dist.get_rank() == 0:
            print("passed", scenario, flush=True)
    dist.destroy_process_group()
