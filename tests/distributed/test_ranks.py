"""Runs scenarios.py in real processes: gloo on the CPU, and NCCL where there are enough GPUs."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from scenarios import SCHEDULE, build
from support import ROOT, assert_same, torchrun

import tadema
from tadema._core.sharded import partition

EVERYWHERE = [
    "fsdp",
    "fsdp_built_early_or_late_or_on_a_part",
    "fsdp_with_wrappers_and_mixed_precision",
    "fsdp_teacher_group_and_sync",
    "tensor_parallel",
    "fused_optimizers",
    "partial_gradients_are_summed",
    "functions_take_dtensors",
    "sharded_over_ranks",
    "snapshots",
    "refusals",
]
if find_spec("diffusers"):
    EVERYWHERE.append("fsdp_through_lists_of_parameters")
LOADS = ["files_of_one_rank", "a_refused_distributed_load"]
ON_CARDS = [pytest.mark.gpu, pytest.mark.not_simulated("its NCCL has only one rank")]
each_device = pytest.mark.parametrize("kind", ["cpu", pytest.param("cuda", marks=ON_CARDS)])


def run_scenarios(ranks, kind, folder, names):
    if kind == "cuda" and torch.cuda.device_count() < ranks:
        pytest.skip(f"needs {ranks} GPUs")
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if kind == "cpu" else {}
    script = Path(__file__).with_name("scenarios.py")
    output = torchrun(ranks, script, kind, folder, *names, env=hidden, timeout=240)
    assert re.findall(r"passed (\w+)", output) == names


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@each_device
def test_two_ranks_then_three_then_one_plain_process(kind, tmp_path):
    run_scenarios(2, kind, tmp_path, [*EVERYWHERE, *LOADS, "save"])
    with pytest.raises(ValueError, match="only the shards of the rank that saved it"):
        tadema.EMA(build()).load_state_dict(
            torch.load(tmp_path / "0-rank-0.pt", "cpu")["members"]["0"]
        )
    for saved in ("fsdp", "ranks"):
        ema = tadema.EMA(build())
        dcp.load({"ema": ema}, checkpoint_id=tmp_path / saved)
        assert (ema.step, ema.schedule) == (4, SCHEDULE)
        assert_same(dict(ema.shadows), torch.load(tmp_path / f"{saved}.pt", "cpu"))
    run_scenarios(3, kind, tmp_path, [*EVERYWHERE, "load"])


@pytest.mark.slow
@each_device
def test_hybrid_meshes(kind, tmp_path):
    run_scenarios(4, kind, tmp_path, ["two_dimensional_meshes"])


@pytest.mark.gpu
def test_nccl_on_one_card(tmp_path):
    # The two left out expect refusals that take several ranks to bring about.
    names = [name for name in EVERYWHERE if name not in ("functions_take_dtensors", "refusals")]
    run_scenarios(1, "cuda", tmp_path, [*names, "writes_wait_for_uploads", "save", "load"])


shapes = st.lists(st.sampled_from([0, 1, 2, 3, 17, 64]), max_size=3).map(torch.Size)


@given(st.lists(shapes, max_size=12), st.integers(1, 9), st.integers(0, 12))
def test_a_partition_covers_each_element_once_and_is_balanced(others, ranks, place):
    others.insert(place, torch.Size([1, 2, 200_000]))  # its outer dimensions are too coarse to cut
    named = {str(i): shape for i, shape in enumerate(others)}
    counts = {name: torch.zeros(shape) for name, shape in named.items()}
    loads = [0] * ranks
    for piece in partition(named, [4 * shape.numel() for shape in others], ranks):
        loads[piece.rank] += piece.of(counts[piece.name]).add_(1).numel()
    assert all((count == 1).all() for count in counts.values())
    assert max(loads) <= 1.05 * sum(loads) / ranks


def test_sharding_without_a_group_is_refused():
    with pytest.raises(RuntimeError, match="init_process_group"):
        tadema.EMA(build(), shard=True)


@pytest.mark.slow
@pytest.mark.parametrize("trainer", ["lightning", "transformers"])
def test_the_callbacks_under_ddp_and_fsdp2(trainer, tmp_path):
    for package in ("lightning", "transformers", "accelerate"):
        pytest.importorskip(package)
    names = [f"{trainer}_ddp", f"{trainer}_fsdp2"]
    names += ["accelerate_fsdp2"] * (trainer == "transformers")
    script = Path(__file__).with_name("trainers.py")
    output = torchrun(2, script, tmp_path, *names, env={"CUDA_VISIBLE_DEVICES": ""}, timeout=240)
    assert re.findall(r"passed (\w+)", output) == names


@pytest.mark.slow
def test_the_example(tmp_path):
    example = ROOT / "examples/sharded.py"
    output = torchrun(2, example, tmp_path, env={"CUDA_VISIBLE_DEVICES": ""}, timeout=240)
    assert float(re.search(r"averaged loss ([\d.]+)", output)[1]) < 0.1
    assert "resumed at step 100" in output
    assert torch.load(tmp_path / "average.pt", weights_only=True)["0.weight"].shape == (64, 8)
