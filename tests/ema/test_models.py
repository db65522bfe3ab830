"""Models on which averaging commonly goes wrong.

"One step" starts from an average of 0 and live weights of 1, with a decay of 0.9, and gives 0.1.
"""

import copy
import threading
from collections import OrderedDict

import pytest
import torch
from support import (
    HALVES,
    assert_near,
    assert_same,
    clones,
    fill,
    oracle_tanh,
    oracle_update,
    perturb,
    small_cnn,
    to_numpy,
)
from torch import distributed, nn
from torch.nn.utils import parametrizations, prune

import tadema
from tadema.schedules import Constant

pytestmark = pytest.mark.usefixtures("device")


def start(model, **options):
    return tadema.EMA(fill(model, 0), Constant(0.9), **options)


def assert_one_step(ema, model, given=None):
    fill(model, 1)
    ema.update(given)
    averages = [shadow for shadow in ema.shadows.values() if shadow.is_floating_point()]
    assert averages
    for shadow in averages:
        assert_near(shadow, 0.1)


def named(*names):
    return nn.Sequential(OrderedDict((name, nn.Linear(2, 2)) for name in names))


@pytest.mark.parametrize("backend", [None, "reference", "triton"])
def test_a_long_run_follows_float64(backend, device):
    if backend == "triton" and device == "cpu" and torch.cuda.is_available():
        pytest.skip("Triton is compiled for the GPU here")
    model = small_cnn()
    ema = tadema.EMA(model, backend=backend)
    exact = {name: to_numpy(tensor) for name, tensor in model.state_dict().items()}
    for t in range(1, 11 if backend == "triton" else 301):
        perturb(model, t)
        ema.update()
        for name, tensor in model.state_dict().items():
            decay = oracle_tanh(t) if tensor.is_floating_point() else 0
            exact[name] = oracle_update(exact[name], to_numpy(tensor), decay)
    assert ema.step == t
    for name, tensor in ema.averaged_state_dict().items():
        assert_near(tensor, exact[name], 3e-6)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("narrow_shadow", [False, True])
def test_a_16_bit_model_does_not_freeze(dtype, narrow_shadow):
    model = fill(nn.Linear(128, 128, dtype=dtype), 1)
    ema = tadema.EMA(model, Constant(0.9999), dtype=dtype if narrow_shadow else None)
    fill(model, 2)
    for _ in range(1000):
        ema.update()
    shadow = ema.shadows["weight"]
    assert shadow.dtype == (dtype if narrow_shadow else torch.float32)
    assert to_numpy(shadow).mean() == pytest.approx(1.09517, abs=1e-3 if narrow_shadow else 1e-5)
    assert to_numpy(shadow).std() < 0.04


def test_tied_weights_are_averaged_once_even_when_the_tie_changes():
    model = named("a", "b")
    model.b.weight = model.a.weight
    ema = start(model)
    assert_one_step(ema, model)
    assert ema.shadows["a.weight"] is ema.shadows["b.weight"]
    model.b.weight = nn.Parameter(torch.full((2, 2), 2.0))
    ema.update()
    assert_near(ema.shadows["a.weight"], 0.19)
    assert_near(ema.shadows["b.weight"], 0.29)
    model.b.weight = model.a.weight
    ema.update()
    assert_near(ema.shadows["b.weight"], 0.271)


def test_parameters_that_share_memory_or_repeat_it():
    model = named("a", "b")
    model.b.weight.data = model.a.weight.data
    model.register_buffer("repeated", torch.zeros(1).expand(3))
    ema = start(model)
    assert_one_step(ema, model)
    with ema.applied():
        assert_near(torch.cat([model.b.weight.view(-1), model.repeated]), 0.1)
    assert_near(torch.cat([model.b.weight.view(-1), model.repeated]), 1)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_buffers_that_averaging_must_not_alter(dtype):
    model = nn.BatchNorm1d(2)
    model.register_buffer("positions", torch.arange(4096))
    model.register_buffer("float_positions", torch.arange(4096.0))
    model.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
    model.register_buffer("flags", torch.tensor([True, False]))
    ema = tadema.EMA(model, 0.9, dtype=dtype)
    for _ in range(50):
        model(torch.randn(4, 2))
        ema.update()
    averaged = ema.averaged_state_dict()
    for name in ("positions", "float_positions", "mask", "flags", "num_batches_tracked"):
        assert_same(averaged[name], getattr(model, name))


def test_sparse_and_non_persistent_buffers_stay_live():
    model = nn.Linear(2, 2)
    model.register_buffer("graph", torch.eye(2).to_sparse())
    model.register_buffer("cache", torch.zeros(1), persistent=False)
    ema = tadema.EMA(model)
    model.cache = torch.zeros(5)
    ema.update()
    with ema.applied():
        assert list(ema.shadows) == ["weight", "bias"]
    assert_same(ema.averaged_state_dict()["graph"].to_dense(), torch.eye(2))


@pytest.mark.parametrize("normalise", [nn.utils.spectral_norm, parametrizations.spectral_norm])
def test_spectral_norm_vectors_keep_length_one(normalise):
    model = normalise(nn.Linear(8, 8))
    ema = tadema.EMA(model, Constant(0.5))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.normal_()
    model(torch.randn(8))
    ema.update()
    vectors = [ema.shadows[name] for name, _ in model.named_buffers()]
    assert_near(torch.stack(vectors).norm(dim=1), [1, 1])


def test_a_pruning_mask_stays_binary():
    model = prune.random_unstructured(nn.Linear(8, 8), "weight", 0.25)
    ema = tadema.EMA(model, Constant(0.5))
    prune.random_unstructured(model, "weight", 0.5)
    ema.update()
    assert_same(ema.shadows["weight_mask"], model.weight_mask)


def replace_by_assignment(model):
    model.load_state_dict(clones(model.state_dict()), assign=True)


CHANGES = {
    "rebound buffer": lambda model: setattr(model[1], "running_var", model[1].running_var + 0),
    "assigned": replace_by_assignment,
    "swapped submodule": lambda model: model.__setitem__(4, nn.Linear(64, 2)),
    "half": lambda model: model.half(),
    "bfloat16": lambda model: model.bfloat16(),
    "double": lambda model: model.double(),
    "channels_last": lambda model: model.to(memory_format=torch.channels_last),
    "moved": lambda model: model.cpu(),
    "flattened": lambda model: nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(model.parameters()), model.parameters()
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("backend", [None, "reference"])
def test_a_model_changed_after_the_ema_was_built(change, backend):
    model = small_cnn()
    ema = start(model, backend=backend)
    ema.update()
    CHANGES[change](model)
    assert_one_step(ema, model)
    shadow, weight = ema.shadows["0.weight"], model[0].weight
    assert shadow.dtype == (torch.float64 if change == "double" else torch.float32)
    assert (shadow.stride(), shadow.device) == (weight.stride(), weight.device)


def test_a_swap_for_a_module_that_compares_equal_is_noticed():
    class Equal(nn.Linear):
        __hash__ = nn.Linear.__hash__

        def __eq__(self, other):
            return True

    model = nn.Sequential(Equal(2, 2))
    ema = start(model)
    model[0] = Equal(2, 2)
    assert_one_step(ema, model)


@pytest.fixture
def process_group(tmp_path):
    distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


WRAPPERS = {
    "ddp": nn.parallel.DistributedDataParallel,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "both": lambda model: WRAPPERS["compiled"](WRAPPERS["ddp"](model)),
    "inner": lambda model: nn.Sequential(
        OrderedDict(module=WRAPPERS["compiled"](model.module), b=model.b)
    ),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("built_on_wrapper", [False, True])
def test_wrappers_leave_no_trace(process_group, wrapper, built_on_wrapper):
    model = named("module", "b")  # a user's own "module" is no wrapper
    wrapped = WRAPPERS[wrapper](model)
    first, second = (wrapped, model) if built_on_wrapper else (model, wrapped)
    ema = start(first)
    assert_one_step(ema, model, second)
    names = list(model.state_dict())
    assert list(ema.state_dict()["shadows"]) == list(ema.averaged_state_dict()) == names


def test_modules_are_paired_by_name():
    ema, other = start(named("a", "b")), named("b", "a")
    fill(other.a, 1)
    fill(other.b, 2)
    ema.update(other)
    assert_near(ema.shadows["a.weight"], 0.1)
    assert_near(ema.shadows["b.weight"], 0.2)
    ema.copy_to(other)
    assert_near(other.b.bias, 0.2)
    ema.update()  # its own model again, which is still 0
    assert_near(ema.shadows["b.weight"], 0.18)


MISMATCHES = {
    "has 'c.weight'": lambda model: model.add_module("c", nn.Linear(2, 2)),
    "has 'b.gain'": lambda model: setattr(model.b, "gain", nn.Parameter(torch.ones(1))),
    "has 'a.scale'": lambda model: model.a.register_buffer("scale", torch.ones(1)),
    "lacks 'b.weight'": lambda model: delattr(model, "b"),
    "lacks 'b.bias'": lambda model: setattr(model.b, "bias", None),
    r"'b.bias'.*\(2,\).*\(1,\)": lambda model: setattr(model.b.bias, "data", torch.ones(1)),
    "'b.weight'.*meta": lambda model: model.b.to("meta"),
}


@pytest.mark.parametrize("message", MISMATCHES)
def test_a_mismatch_is_named_and_changes_nothing(message):
    model = named("a", "b")
    ema = start(model)
    MISMATCHES[message](fill(model, 1))
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            ema.update()
    assert ema.step == 0
    assert not any(shadow.any() for shadow in ema.shadows.values())


def test_a_slot_that_was_none_is_watched():
    model = nn.Linear(2, 2, bias=False)
    ema = start(model)
    model.bias = nn.Parameter(torch.ones(2))
    with pytest.raises(ValueError, match="has 'bias'"):
        ema.update()


def test_a_parameter_frozen_at_first_is_tracked():
    model = named("a", "b").requires_grad_(False)
    ema = start(model)
    assert_one_step(ema, model.requires_grad_(True))
    assert len(ema.shadows) == 4


def test_lazy_and_meta_parameters_say_what_to_do():
    with pytest.raises(ValueError, match=r"'weight'.*run one forward pass"):
        tadema.EMA(nn.LazyLinear(2))
    with pytest.raises(ValueError, match=r"'weight'.*load or initialise it first"):
        tadema.EMA(nn.Linear(2, 2, device="meta"))


def test_a_model_that_cannot_be_deep_copied():
    model = nn.Linear(2, 2)
    model.lock = threading.Lock()
    with pytest.raises(TypeError):
        copy.deepcopy(model)
    assert_one_step(start(model), model)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="torch 2.16 has no TorchScript")
def test_a_scripted_model():
    model = torch.jit.script(small_cnn())
    ema = start(model)
    assert_one_step(ema, model)
    with ema.applied():
        assert_near(next(model.parameters()), 0.1)


def test_parameter_subclasses_complex_and_float8():
    class Tagged(nn.Parameter):
        pass

    live = [Tagged(torch.zeros(3)), torch.zeros(3, dtype=torch.complex64)]
    live.append(torch.zeros(3).to(torch.float8_e4m3fn))
    ema = tadema.EMA(live, Constant(0.75))
    for tensor in live:
        tensor.data.fill_(1)
    ema.update()
    assert [shadow.tolist() for shadow in ema.shadows.values()] == [[0.25] * 3] * 3
    ema.copy_to()
    assert [tensor.tolist() for tensor in live] == [[0.25] * 3] * 3


@pytest.mark.parametrize("tensors", [nn.Module.parameters, nn.Module.named_parameters])
def test_an_iterable_of_tensors(tensors):
    model = fill(nn.Linear(2, 2), 0)
    ema = tadema.EMA(tensors(model), Constant(0.9))
    assert_one_step(ema, model, tensors(model))
    ema.update()
    assert_near(next(iter(ema.averaged_state_dict().values())), 0.19)


def test_an_ema_built_in_inference_mode_works_outside_it():
    model = nn.Linear(2, 2)
    with torch.inference_mode():
        ema = start(model)
        ema.update()
    assert_one_step(ema, model)
    assert not ema.shadows["weight"].is_inference()


def test_a_parameter_that_becomes_a_conjugate_view_of_itself(device):
    param = nn.Parameter(torch.full((3,), 1j))
    ema = tadema.EMA([param], Constant(0.75))
    ema.update()
    param.data = param.data.conj()
    ema.update()
    assert ema.shadows["0"].tolist() == [0.5j] * 3


@pytest.mark.parametrize("saved", [nn.Parameter(torch.ones(2)), nn.Buffer(torch.ones(2))])
def test_an_unsaved_buffer_that_becomes_a_saved_tensor_is_noticed(saved):
    model = nn.Linear(2, 2)
    model.register_buffer("position", torch.ones(2), persistent=False)
    ema = tadema.EMA(model)
    model.position = saved
    with pytest.raises(ValueError, match="has 'position', which the EMA does not track"):
        ema.update()


def test_a_parameter_whose_storage_was_shrunk_is_refused():
    model = nn.Linear(8, 8)
    model.weight.untyped_storage().resize_(16)
    with pytest.raises(ValueError, match="'weight' in the model has no memory"):
        tadema.EMA(model)


def test_a_parameter_whose_storage_is_shrunk_later_is_refused():
    model = nn.Linear(8, 8)
    ema = tadema.EMA(model)
    model.weight.untyped_storage().resize_(16)
    with pytest.raises(ValueError, match="'weight' in the model has no memory"):
        ema.update()
