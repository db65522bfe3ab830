"""No sequence of calls loses the live weights, or trains on the average."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Barrier

import pytest
import torch
from support import assert_near, assert_same, clones, fill, small_cnn
from torch import nn

import tadema
from tadema.compat.swa_utils import AveragedModel
from tadema.schedules import Constant


def started(model=None):
    """The averages are 0 and 4, and the live weights 8."""
    model = fill(model or nn.Sequential(*(nn.Linear(2, 2) for _ in range(3))), 0)
    first = tadema.EMA(model, Constant(0.5))
    second = tadema.EMA(fill(model, 4), Constant(0.5))
    return fill(model, 8), first, second


def assert_all(model, value):
    assert {x for param in model.parameters() for x in param.flatten().tolist()} == {value}


@pytest.mark.parametrize("same", [True, False])
def test_generators_that_overlap(same):
    model, first, second = started()

    def evaluate(ema):
        with ema.applied():
            yield

    generators = evaluate(first), evaluate(first if same else second)
    for generator in generators:
        next(generator)
    next(generators[0], None)
    assert_all(model, 0 if same else 4)
    next(generators[1], None)
    assert_all(model, 8)
    first.update()


@pytest.mark.parametrize("same", [True, False])
def test_threads_that_overlap(same):
    model, first, second = started()
    barrier = Barrier(2, timeout=20)

    def late():
        barrier.wait()
        try:
            with (first if same else second).applied():
                barrier.wait(), barrier.wait()
                return model[0].bias[0].item()
        except RuntimeError as error:
            barrier.wait(), barrier.wait()
            return str(error)

    with ThreadPoolExecutor(1) as pool:
        seen = pool.submit(late)
        with first.applied():
            barrier.wait(), barrier.wait()
        barrier.wait()
    assert seen.result() == 0 if same else "another thread" in seen.result()
    assert_all(model, 8)


REFUSED = {
    "another EMA's update": lambda model, other: other.update,
    "another EMA's reset": lambda model, other: other.reset,
    "another EMA's copy_to": lambda model, other: other.copy_to,
    "another EMA's checkpoint": lambda model, other: other.state_dict,
    "a pickle": lambda model, other: lambda: pickle.dumps(other),
    "an EMA of a part": lambda model, other: tadema.EMA(model[1].state_dict()).update,
    "a drop-in": lambda model, other: lambda: AveragedModel(model).update_parameters(model),
    "torch's step": lambda model, other: torch.optim.SGD(model[2].parameters()).step,
    "our step": lambda model, other: tadema.optim.SGD(model.parameters()).step,
    "a load": lambda model, other: lambda: model.load_state_dict(model.state_dict()),
    "a part's load": lambda model, other: lambda: model[1].load_state_dict(model[0].state_dict()),
}


@pytest.mark.parametrize("what", REFUSED)
def test_what_would_use_the_average_or_vanish_is_refused(what):
    model, ema, other = started()
    action = REFUSED[what](model, other)
    with ema.applied(), pytest.raises(RuntimeError, match=r"inside applied\(\) is refused"):
        action()
    assert_all(model, 8)
    assert_near(other.shadows["0.weight"], 4)
    action()


def test_other_models_and_copies_go_on_as_usual():
    model, ema, _ = started()
    critic, critics_ema, _ = started()
    with ema.applied():
        torch.optim.SGD(critic.parameters()).step()
        critics_ema.update()
        data = pickle.dumps(model)
        for twin in (copy.deepcopy(model), pickle.loads(data)):
            twin.load_state_dict(critic.state_dict())
            assert_all(twin, 8)
    assert b"tadema" not in data


def test_accelerates_save_state_is_refused(tmp_path):
    accelerator = pytest.importorskip("accelerate").Accelerator(cpu=True)
    model, ema, _ = started()
    accelerator.prepare(model)
    accelerator.register_for_checkpointing(ema)
    with ema.applied(), pytest.raises(RuntimeError, match="inside applied"):
        accelerator.save_state(tmp_path)


def test_rwkv_trains_on_as_without_an_average():
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "hidden_size": 8, "num_hidden_layers": 3, "rescale_every": 1}
    model, ids = transformers.RwkvModel(transformers.RwkvConfig(**sizes)), torch.tensor([[1, 2]])
    ema, live = tadema.EMA(fill(model, 0.5)), clones(model.state_dict())
    for _ in range(2):
        with ema.applied():
            model.eval()(ids)
        model.train()(ids)
    assert_same(clones(model.state_dict()), live)


class Merging(nn.Module):
    """Adds its adapter to its frozen weight for evaluation."""

    def __init__(self):
        super().__init__()
        self.adapter = nn.Parameter(torch.zeros(1))
        self.weight = nn.Parameter(torch.zeros(1), requires_grad=False)

    def train(self, mode=True):
        self.weight.data += (self.training - mode) * self.adapter.data
        return super().train(mode)


@pytest.mark.parametrize("evaluating_before", [False, True])
def test_a_layer_that_merges_its_adapter(evaluating_before):
    model = Merging()
    ema = tadema.EMA(fill(model, 1))
    model.adapter.data.fill_(5)
    model.train(not evaluating_before)
    with ema.applied():
        assert model.eval().weight.item() == 2
    assert (model.training, model.weight.item(), model.train().weight.item()) == (False, 6, 1)


def test_a_harmless_write_and_a_flag_stop_nothing():
    class Counting(nn.Embedding):
        evaluated = False

    model, ema, _ = started(nn.Sequential(nn.Embedding(2, 2, max_norm=1e-9), Counting(1, 1)))
    model[1].evaluated = False
    with ema.applied():
        model[0].weight.data.add_(1)
        model[0](torch.tensor(0))
        model[1].evaluated = True
    assert_all(model, 8)
    assert model[1].evaluated


def make_integers(model):
    model[1].weight.requires_grad_(False).data = torch.zeros(2, 2, dtype=torch.int8)


DAMAGE = {
    "tied": lambda model: setattr(model[2], "weight", model[0].weight),
    "tied through data": lambda model: setattr(model[2].weight, "data", model[0].weight.data),
    "integers in place": make_integers,
    "replaced by integers": lambda model: setattr(
        model[1], "weight", nn.Parameter(torch.zeros(2, 2, dtype=torch.int8), False)
    ),
    "freed": lambda model: model[1].weight.untyped_storage().resize_(0),
    "on meta": lambda model: model[1].to("meta"),
    "set to None": lambda model: setattr(model[1], "bias", None),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_every_live_tensor_comes_back_or_is_handed_over(damage):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    ema, live, handed = tadema.EMA(model), clones(model.state_dict()), {}
    try:
        with ema.applied():
            DAMAGE[damage](model)
    except RuntimeError as error:
        handed = error.live_values
    assert list(handed) == ["1.bias"] * (damage == "set to None")
    assert_same({**clones(model.state_dict()), **handed}, live)


def test_the_export_has_the_statistics_of_update_bn():
    model = small_cnn()
    ema = tadema.EMA(model)
    with ema.applied():
        torch.optim.swa_utils.update_bn([torch.randn(9, 3, 6, 6) + 5], model)
        assert_same(dict(ema.averaged_state_dict()), clones(model.state_dict()))
        assert model[1].running_mean.any()


class NoArguments(nn.Linear):
    def state_dict(self):
        return super().state_dict()


@pytest.mark.parametrize("kind", [nn.Linear, NoArguments])
def test_an_export_never_writes_the_model(kind):
    model, ema, _ = started(kind(2, 2))
    if kind is nn.Linear:
        model.register_state_dict_post_hook(lambda _, state, *__: state.__delitem__("bias"))
    loss = model.weight.square().sum()
    assert_near(ema.averaged_state_dict()["weight"], 0)
    loss.backward()  # which would raise after a write
    assert_all(model, 8)


@pytest.mark.parametrize("library", ["torch_ema", "diffusers"])
def test_a_drop_in_that_stores_twice_keeps_the_live_weights(library):
    compat = pytest.importorskip(f"tadema.compat.{library}", exc_type=ImportError)
    model = fill(nn.Linear(2, 2), 0)
    ema = getattr(compat, compat.__all__[0])(model.parameters(), decay=0.5)
    for live in (8, 9):
        fill(model, live)
        for _ in range(2):
            ema.store(model.parameters())
            ema.copy_to(model.parameters())
        ema.restore(model.parameters())
        with suppress(RuntimeError):  # diffusers has dropped its copy
            ema.restore(model.parameters())
        assert_all(model, live)
