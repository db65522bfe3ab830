"""What a user assigns, loads or replaces takes effect, or is refused with the remedy."""

import copy
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import assert_near, assert_same, clones, fill, small_cnn
from torch import nn

import tadema
from tadema.schedules import Constant, HalfLife, Tanh

pytestmark = pytest.mark.filterwarnings("ignore")
HALF = Constant(0.5)


def test_assigned_settings_take_effect():
    model = fill(nn.Linear(1, 1), 0)
    ema = tadema.EMA(model, Constant(0.9), start_after=50)
    fill(model, 1)
    ema.decay, ema.every, ema.start_after, ema.sync_every, ema.step = 0.5, 2, 4, 4, 6
    fill(model, 5)
    for _ in range(2):
        ema.update()
    assert (ema.decay, ema.schedule, ema.every, ema.step) == (0.5, HALF, 2, 8)
    assert_near(torch.cat([ema.shadows["bias"], model.bias]), 4)


def test_a_group_assigns_to_every_member():
    group = tadema.EMAGroup(nn.Linear(1, 1), [0.5, 0.9])
    group.every, group.step, group[1].decay = 3, 7, 0.8
    assert [(m.every, m.step, m.decay) for m in group] == [(3, 7, 0.5), (3, 7, 0.8)]


@pytest.mark.parametrize("name", ["decy", "buffers", "backend", "shadows", "device", "decay"])
@pytest.mark.parametrize("build", [tadema.EMA, lambda m, d: tadema.EMAGroup(m, [d])])
def test_other_assignments_are_refused(build, name):
    with pytest.raises(AttributeError):
        setattr(build(nn.Linear(1, 1), HalfLife(9)), name, 0.5)


@pytest.mark.parametrize(("name", "value"), [("decay", 2), ("every", 3), ("step", -1)])
def test_a_bad_value_changes_nothing(name, value):
    ema = tadema.EMA(nn.Linear(1, 1), 0.9, sync_every=2)
    with pytest.raises(ValueError, match=name):
        setattr(ema, name, value)
    assert (ema.decay, ema.every, ema.step) == (0.9, 1, 0)


class Annotated(tadema.EMA):
    pass


def test_a_subclass_keeps_attributes_of_its_own():
    ema = Annotated(nn.Linear(1, 1))
    ema.note = 3
    assert copy.deepcopy(ema).note == 3


@pytest.mark.parametrize(
    "form", [{}, {"dtype": torch.bfloat16}, {"memory_format": torch.channels_last}]
)
@pytest.mark.parametrize("assign", [False, True])
def test_a_target_that_is_loaded_is_where_the_average_goes_on_from(form, assign):
    model, teacher = fill(small_cnn(), 0), small_cnn().to(**form)
    ema = tadema.EMA(model, HALF, target=teacher)
    teacher.load_state_dict(fill(small_cnn().to(**form), 8).state_dict(), assign=assign)
    for expected in (4, 2):
        ema.update()
        for name in ("0.weight", "1.running_mean"):
            assert_near(teacher.state_dict()[name], expected)


def test_loading_a_16_bit_target_with_its_own_values_costs_no_precision():
    model, teacher = fill(nn.Linear(1, 1), 1.001), nn.Linear(1, 1).bfloat16()
    ema = tadema.EMA(model, HALF, target=teacher)
    teacher.load_state_dict(clones(teacher.state_dict()))
    assert_near(ema.shadows["bias"], 1.001)


def test_a_target_that_stops_or_starts_sharing_a_layer():
    model, teacher = (
        fill(nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)), 0).bfloat16() for _ in "ab"
    )
    teacher[0] = model[0]
    ema = tadema.EMA(model, HALF, target=teacher)
    model[0] = nn.Linear(1, 1).bfloat16()
    ema.update(fill(model, 1))
    assert_near(teacher[0].weight, 0.5)
    model[0] = teacher[0]
    ema.update(fill(model, 1))
    assert_near(model[0].weight, 1)


@pytest.mark.parametrize("distributed", [False, True])
def test_an_edited_script_wins_and_an_unedited_one_resumes(tmp_path, distributed):
    model = nn.Linear(1, 1)

    def resume(saved, *arguments, **options):
        ema = tadema.EMA(model, *arguments, **options)
        if distributed:
            dcp.save({"ema": saved}, checkpoint_id=tmp_path)
            dcp.load({"ema": ema}, checkpoint_id=tmp_path)
        else:
            torch.save(saved.state_dict(), tmp_path / "ema.pt")
            ema.load_state_dict(torch.load(tmp_path / "ema.pt", weights_only=True))
        return ema

    first = tadema.EMA(model, 0.9, every=2)
    edited = resume(first, 0.5, every=1)
    assert (edited.schedule, edited.every, resume(first).decay) == (Tanh(0.5), 1, 0.9)
    first.decay, first.every = 0.7, 4
    again = resume(resume(first, 0.9, every=2), 0.9, every=2)
    assert (again.decay, again.every) == (0.7, 4)
    edited = resume(again, 0.5, every=2)
    assert (edited.decay, edited.every, resume(edited, 0.5, every=2).every) == (0.5, 4, 4)


@pytest.mark.parametrize(("params", "key"), [({"w": None}, "w"), ([None], 0)])
def test_a_container_whose_tensors_are_rebound(params, key):
    params[key] = torch.zeros(2)
    ema = tadema.EMA(params, HALF)
    for expected in (0.5, 1.25):
        params[key] = params[key] + 1
        ema.update()
        assert_near(ema.shadows[str(key)], expected)


@pytest.fixture
def fully_shard():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield lambda model: fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
    dist.destroy_process_group()


def test_parameters_that_sharding_replaced_are_refused(fully_shard):
    model, other = nn.Linear(2, 2), nn.Linear(2, 2)
    ema, others = tadema.EMA(model.parameters()), tadema.EMA(other.parameters())
    fully_shard(model)
    with pytest.raises(ValueError, match="build the EMA on the module"):
        ema.update()
    others.update()


@torch.no_grad()
def test_copy_to_reaches_the_shards_of_a_root_that_has_been_run(fully_shard):
    model, other = (fully_shard(fill(nn.Linear(2, 2), value)) for value in (1, 0))
    other(torch.ones(2))
    tadema.EMA(model).copy_to(other)
    other.reshard()
    assert_near(other.weight.to_local(), 1)


def test_a_thawed_parameter_joins_an_average_that_is_split_over_ranks(fully_shard):
    model = fill(nn.Linear(2, 2), 0)
    model.bias.requires_grad_(False)
    ema, resumed = (tadema.EMA(model, HALF, shard=True) for _ in range(2))
    ema.update(model.requires_grad_(True))
    ema.update(fill(model, 1))
    model.bias.requires_grad_(False)
    resumed.load_state_dict(ema.state_dict())
    assert_near(resumed.shadows["bias"], 0.5)


CHANGES = {
    "resized": lambda model: model.__setitem__(0, nn.Embedding(5, 2)),
    "fused": lambda model: model.__setitem__(0, nn.Identity()),
    "adapter": lambda model: model[0].add_module("adapter", nn.Linear(2, 2)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
def test_reset_starts_again_on_a_changed_model(change, keep, grouped):
    model = fill(nn.Sequential(nn.Embedding(3, 2), nn.Linear(2, 2)), 0)
    average = tadema.EMAGroup(model, [HALF]) if grouped else tadema.EMA(model, HALF)
    average.update()
    CHANGES[change](model)
    with pytest.raises(ValueError, match=r"reset\(\)"):
        average.update(fill(model, 2))
    average.reset(keep=keep)
    average.update()
    shadows = (average[0] if grouped else average).shadows
    assert (list(shadows), average.step) == (list(model.state_dict()), 1 + keep)
    assert_near(shadows["1.weight"], 1 if keep else 2)
    if change == "resized":
        assert_near(shadows["0.weight"], 2)


def test_a_reset_that_the_target_cannot_follow_changes_nothing():
    model = fill(nn.Sequential(nn.Linear(2, 2)), 3)
    ema = tadema.EMA(model, HALF, target=copy.deepcopy(model))
    model.append(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="the target lacks"):
        ema.reset()
    assert list(ema.shadows) == ["0.weight", "0.bias"]


def test_the_masks_of_torch_aos_pruning_are_copied():
    pruning = pytest.importorskip("torch.ao.pruning")
    model, pruner = nn.Sequential(nn.Linear(8, 8)), pruning.WeightNormSparsifier(0.5)
    pruner.prepare(model, [{"tensor_fqn": "0.weight"}])
    ema = tadema.EMA(model, HALF)
    pruner.step()
    ema.update()
    assert set(ema.shadows["0.parametrizations.weight.0.mask"].flatten().tolist()) == {0, 1}
    assert ema.averaged_state_dict().keys() == model.state_dict().keys()


def test_an_untied_checkpoint_is_refused_by_a_tied_model():
    untied, tied = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    tied[1].weight = tied[0].weight
    ema = tadema.EMA(tied)
    before = clones(ema.shadows)
    with pytest.raises(ValueError, match=r"ties '0.weight', '1.weight'"):
        ema.load_state_dict(tadema.EMA(untied).state_dict())
    assert_same(clones(ema.shadows), before)
    ema.load_state_dict(tadema.EMA(fill(untied, 1)).state_dict())


def test_torchaos_float8_wrapper_around_each_weight():
    float8 = pytest.importorskip("torchao.float8")
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    model = nn.Sequential(nn.Linear(16, 16))
    float8.convert_to_float8_training(fill(model, 0), config=config)
    assert type(model[0].weight).__name__ == "WeightWithDynamicFloat8CastTensor"
    ema = tadema.EMA(model, HALF)
    optimizer = tadema.optim.SGD(model.parameters(), 1, momentum=0.9, ema=ema)
    model[0].weight.grad = torch.full((16, 16), -2.0)
    optimizer.step()
    with ema.applied():
        assert_near(model[0].weight._tensor, 1)
    assert_near(model[0].weight._tensor, 2)
    assert_near(ema.averaged_state_dict()["0.weight"], 1)
    assert optimizer._engine.link.built.parts[0].leftovers is None


def test_replaced_weights_are_not_kept_alive():
    model = nn.Linear(2, 2)
    group = tadema.EMAGroup(model, [0.5, 0.9])
    with group[0].applied():
        old = weakref.ref(model.weight)
    model.load_state_dict(clones(model.state_dict()), assign=True)
    group.update()
    assert old() is None
