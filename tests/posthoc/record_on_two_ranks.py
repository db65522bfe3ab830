"""Two ranks record one run: one writes and both see its errors, or one records alone."""

import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import tadema
from tadema import posthoc
from tadema.posthoc import ranks
from tadema.posthoc.capture import capture


def member(tensor):
    return SimpleNamespace(shadows={"w": tensor}, averaged_state_dict=lambda: {"w": tensor})


def record_alone(records, folder):
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    group = tadema.EMAGroup(model, [0.9, 0.99])
    group.attach(optimizer)
    recorder = posthoc.Recorder(group, folder, 2) if records else None
    for _ in range(5):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        if records:
            recorder.record()
    if records:
        recorder.load_state_dict(recorder.state_dict())
        recorder.save()
    dist.barrier()
    result = posthoc.synthesize(folder, 0.99, progress=False)
    torch.testing.assert_close(dict(result.state_dict), dict(group[1].averaged_state_dict()))


def main(rank, root):
    dist.init_process_group("gloo", f"file://{root}/store", rank=rank, world_size=2)
    wholes = [torch.arange(5.0), torch.ones(5)]
    mesh = init_device_mesh("cpu", (2,))
    members = [member(distribute_tensor(whole, mesh, [Shard(0)])) for whole in wholes]
    contents = capture(members, rank == 0)
    torch.testing.assert_close(contents.tensors["w"], [] if rank else wholes)

    group = tadema.EMAGroup([torch.zeros(2)], [0.9, 0.99])
    recorder = posthoc.Recorder(group, root / "snapshots", 1)
    group.update()
    assert recorder.save().exists()
    assert len(list(recorder.folder.iterdir())) == 2
    with pytest.raises(NotADirectoryError):
        posthoc.Recorder(group, recorder.save() / "inside a file")
    paths = [None, None]
    dist.all_gather_object(paths, (recorder.save(), recorder.state_dict()["snapshots"]))
    assert paths[0] == paths[1]

    ranks._PATIENCE = timedelta(seconds=0.2)
    for alone in (0, 1):
        record_alone(rank == alone, root / f"alone-{alone}")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(main, (Path(sys.argv[1]),), 2, start_method="fork")
    print("both agree")
