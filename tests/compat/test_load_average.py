"""`EMA.load_average`, on checkpoints that the real libraries write."""

import copy
import io

import pytest
import torch
from support import assert_near, assert_same, clones, oracle_tanh, oracle_update, to_numpy
from torch import nn
from torch.optim import swa_utils

import tadema
from tadema.schedules import Constant, Cosine, HalfLife, Uniform

UPDATES = 80


def network(tied=False):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    if tied:
        model[2].weight = model[0].weight
    return model


def drift(model):
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.requires_grad or not isinstance(tensor, nn.Parameter):
            tensor.data.add_(torch.randn_like(tensor) if tensor.is_floating_point() else 1)


def with_live_buffers(model, parameters):
    averaged = copy.deepcopy(model)
    torch._foreach_copy_([p.data for p in averaged.parameters()], parameters)
    return averaged


# Each gives the library's object, its update, and a module with its average.
def of_torch(model):
    theirs = swa_utils.AveragedModel(model, use_buffers=False)
    return theirs, lambda: theirs.update_parameters(model), lambda: theirs.module


def of_timm(model):
    theirs = pytest.importorskip("timm.utils").ModelEmaV3(model, 0.9)
    return theirs, lambda: theirs.update(model), lambda: theirs.module


def of_diffusers(model):
    theirs = pytest.importorskip("diffusers.training_utils").EMAModel(model.parameters())
    step = lambda: theirs.step(model.parameters())  # noqa: E731
    return theirs, step, lambda: with_live_buffers(model, theirs.shadow_params)


def of_ema_pytorch(model):
    theirs = pytest.importorskip("ema_pytorch").EMA(model, update_after_step=1, update_every=1)
    return theirs, theirs.update, lambda: theirs.ema_model


def of_torch_ema(model):
    theirs = pytest.importorskip("torch_ema").ExponentialMovingAverage(model.parameters(), 0.9)
    return theirs, theirs.update, lambda: with_live_buffers(model, theirs.shadow_params)


LIBRARIES = [of_torch, of_timm, of_diffusers, of_ema_pytorch, of_torch_ema]


def trained(library, model, updates=UPDATES):
    """The library's checkpoint, as read from a file, and the state dict of its average."""
    theirs, update, averaged = library(model)
    for _ in range(updates):
        drift(model)
        update()
    torch.save(theirs.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True), averaged().state_dict()


def assert_holds(ema, expected):
    actual = ema.averaged_state_dict()
    assert list(actual) == list(expected)
    for name in actual:
        assert_same(actual[name], expected[name])


@pytest.mark.filterwarnings("error::UserWarning:test_load_average")
@pytest.mark.parametrize("start_after", [0, UPDATES - 1, 1000])
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("library", LIBRARIES)
def test_it_continues_each_library(library, tied, start_after):
    model = network(tied)
    ema = tadema.EMA(model, start_after=start_after)
    state, expected = trained(library, model)
    live = clones(model.state_dict())
    ema.load_average(state, *[UPDATES] * (library is of_timm))
    assert ema.step == UPDATES
    assert_holds(ema, expected)
    torch.testing.assert_close(model.state_dict(), live, rtol=0, atol=0)
    resumed = tadema.EMA(model, start_after=start_after)  # the same script, run again
    resumed.load_state_dict(ema.state_dict())
    drift(model)
    for each in (ema, resumed):
        each.update()
        for name, tensor in model.named_parameters():
            pair = to_numpy(expected[name]), to_numpy(tensor)
            assert_near(each.shadows[name], oracle_update(*pair, oracle_tanh(UPDATES + 1)), 1e-5)


def test_a_running_mean_goes_on_as_torchs_own_does():
    model = network()
    theirs, update, _ = of_torch(model)
    ema = tadema.EMA(model, Uniform(), start_after=2)
    for t in range(10):
        if t == 5:
            ema.load_average(theirs.state_dict())
        drift(model)
        update()
        ema.update()
    assert_near(ema.shadows["0.weight"], to_numpy(theirs.module[0].weight), 1e-5)


@pytest.mark.parametrize("library", LIBRARIES)
def test_frozen_weights_stay_untracked_unless_they_have_an_average(library):
    model = network()
    model[0].requires_grad_(False)
    state, expected = trained(library, model, 3)
    model[2].bias.requires_grad_(False)  # it has trained, so its average is not itself
    ema = tadema.EMA(model)
    ema.load_average(state, step=500)
    assert set(ema.shadows) == set(expected) - {"0.weight", "0.bias"}
    assert_holds(ema, expected)


@pytest.mark.parametrize("trainable_only", [None, False])
def test_a_list_of_only_the_trainable_parameters(trainable_only):
    model = network()
    model[0].requires_grad_(False)
    state, averaged = trained(of_torch_ema, model[1:])
    ema = tadema.EMA(model, trainable_only=trainable_only)
    ema.load_average(state)
    assert_holds(ema, {**model.state_dict(), **averaged})


@pytest.mark.parametrize("library", LIBRARIES)
def test_what_is_filtered_out_is_passed_over(library):
    model = network()
    state, expected = trained(library, model, 3)
    ema = tadema.EMA(model, include="2", buffers="ignore")
    ema.load_average(state, step=500)
    torch.testing.assert_close(dict(ema.shadows), {n: expected[n] for n in ("2.weight", "2.bias")})


@pytest.mark.parametrize("library", [of_diffusers, of_torch_ema])
def test_an_ema_of_unnamed_tensors(library):
    model = network()
    state, _ = trained(library, model)
    ema = tadema.EMA(model.parameters())
    ema.load_average(state)
    torch.testing.assert_close(list(ema.shadows.values()), state["shadow_params"], rtol=0, atol=0)


@pytest.mark.parametrize(
    "rename",
    [
        "{}".format,
        "module.{}".format,
        "module.module._orig_mod.{}".format,
        "model.network.{}".format,
        lambda name: name.replace("0.", "0._checkpoint_wrapped_module."),
        lambda name: name.replace("2.", "2.module."),
    ],
)
@pytest.mark.parametrize("wrap", [lambda model: model, nn.DataParallel])
def test_a_plain_state_dict_under_wrappers(rename, wrap):
    expected, ema = network().state_dict(), tadema.EMA(wrap(network()))
    ema.load_average({rename(name): tensor for name, tensor in expected.items()}, step=500)
    assert_holds(ema, expected)


@pytest.mark.parametrize("library", [of_torch, of_timm, of_ema_pytorch])
def test_a_model_with_the_names_that_libraries_use(library):
    model = nn.Linear(2, 2)
    model.module = nn.Linear(2, 2)
    for name in ("n_averaged", "step", "initted"):
        model.register_buffer(name, torch.tensor(7.0))
    state, expected = trained(library, model, 3)
    for source in (state, expected):
        ema = tadema.EMA(model)
        ema.load_average(source, step=500)
        assert_holds(ema, expected)


def test_sources_that_lack_buffers_or_a_tied_name():
    model, other = network(tied=True), network(tied=True)
    ema = tadema.EMA(model)
    drift(model)
    ema.load_average(dict(other.named_parameters()), step=500)
    assert_holds(ema, {**other.state_dict(), **dict(model.named_buffers())})


def test_extra_state_is_passed_over():
    class Stateful(nn.Linear):
        def get_extra_state(self):
            return "text"

    ema, state = tadema.EMA(Stateful(2, 2)), Stateful(2, 2).state_dict()
    ema.load_average(state, step=500)
    assert_same(ema.shadows["weight"], state["weight"])


def test_the_file_of_timms_training_script(tmp_path):
    model = network()
    theirs, update, averaged = of_timm(model)
    drift(model)
    update()
    optimizer = torch.optim.SGD(model.parameters())
    kind = pytest.importorskip("timm.utils").CheckpointSaver
    kind(model, optimizer, model_ema=theirs, checkpoint_dir=str(tmp_path)).save_checkpoint(0)
    ema = tadema.EMA(model)
    ema.load_average(torch.load(tmp_path / "last.pth.tar", weights_only=True), step=500)
    assert_holds(ema, averaged().state_dict())


@pytest.mark.parametrize("schedule", [Uniform(), lambda t: 0.5])
def test_our_own_checkpoint_leaves_the_settings(schedule):
    old, ema = tadema.EMA(network(), schedule, every=2), tadema.EMA(network(), Constant(0.9))
    old.step = 7
    ema.load_average(old.state_dict())
    assert (ema.step, ema.schedule, ema.every) == (7, Constant(0.9), 1)
    assert_holds(ema, old.averaged_state_dict())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_target_takes_the_average(dtype, device):
    model, target, expected = network().to(dtype), network().to(dtype), network().cpu().state_dict()
    ema = tadema.EMA(model, Constant(0.9), target=target)
    ema.load_average(expected)
    for name, tensor in target.state_dict().items():
        assert_same(tensor.cpu(), expected[name].to(tensor.dtype))
        assert_same(ema.shadows[name].cpu(), expected[name])
    ema.load_average(target.state_dict())  # the average's own memory
    assert_same(ema.shadows["0.weight"].cpu(), expected["0.weight"].to(dtype).float())


def test_the_count():
    state = network().state_dict()
    for schedule in (0.999, Uniform(), Cosine(0.9, 1, 10), lambda t: 0.9):
        with pytest.raises(ValueError, match="pass step="):
            tadema.EMA(network(), schedule).load_average(state)
    for schedule in (Constant(0.9), HalfLife(9)):
        ema = tadema.EMA(network(), schedule)
        ema.update()
        ema.load_average(state)
        assert ema.step == 1
    ema, (state, _) = tadema.EMA(network()), trained(of_torch, network(), 5)
    with pytest.warns(UserWarning, match="only 5 updates.*larger step=") as caught:
        ema.load_average(state)
    assert (ema.step, caught[0].filename) == (5, __file__)
    ema.load_average(state, step=900)
    assert ema.step == 900


def without(name):
    return lambda state: {key: tensor for key, tensor in state.items() if key != name}


def changed(name, value):
    return lambda state: {**state, name: value}


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (without("2.bias"), "lacks '2.bias'"),
        (without("1.running_var"), "lacks '1.running_var'"),
        (changed("3.bias", torch.ones(3)), "has '3.bias', which the model lacks"),
        (changed("module.2.bias", torch.ones(3)), "'2.bias' twice"),
        (changed("2.bias", torch.ones(4)), r"'2.bias' in the source has shape \(4,\)"),
        (changed("1.running_var", torch.ones(4)), "'1.running_var' .* shape"),
        (changed("2.bias", torch.ones(3, device="meta")), "'2.bias' .* meta"),
        (changed("0.bias", torch.ones(3, device="meta")), "'0.bias' .* meta"),
        (changed("2.bias", [1, 2, 3]), "not a tensor"),
        (changed("2.weight", torch.ones(3, 3)), "ties"),
        (lambda state: {"model": state, "ema": state}, "under 'model', 'ema'; pass"),
        (lambda state: {"shadow_params": [torch.ones(3)] * 2}, "lists 2 tensors"),
        (lambda state: {"shadow_params": [torch.ones(3)] * 5}, "'0.weight' in the source"),
        (lambda state: {"initted": False, "step": 0}, "no averaged tensor"),
        (lambda state: network(), r"state_dict\(\)"),
    ],
)
def test_a_mismatch_changes_nothing(spoil, message):
    model, source = network(tied=True), network(tied=True)
    model[0].bias.requires_grad_(False)
    ema = tadema.EMA(model, start_after=1)
    ema.update()
    drift(source)
    before = copy.deepcopy(ema.state_dict())
    with pytest.raises((TypeError, ValueError), match=message):
        ema.load_average(spoil(source.state_dict()), step=500)
    after = ema.state_dict()
    torch.testing.assert_close(dict(after.pop("shadows")), before.pop("shadows"), rtol=0, atol=0)
    assert after == before


def test_an_iterator_of_parameters():
    ema, source = tadema.EMA(nn.Linear(2, 2), Constant(0.9)), nn.Linear(2, 2)
    ema.load_average(source.parameters())
    assert_same(ema.averaged_state_dict(), source.state_dict())


def test_an_adapter_as_peft_saves_it():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["0", "1"], modules_to_save=["2"], use_dora=True)
    base = nn.Sequential(nn.Embedding(3, 3), nn.Linear(3, 3), nn.Linear(3, 3))
    model = peft.get_peft_model(base, config)
    adapter = {k: torch.randn_like(v) for k, v in peft.get_peft_model_state_dict(model).items()}
    ema = tadema.EMA(model)
    ema.load_average(adapter, step=500)
    with ema.applied():
        assert_same(peft.get_peft_model_state_dict(model), adapter)


def test_a_list_that_fits_two_ways_is_refused():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False))
    ema = tadema.EMA(model, Constant(0.9), include="1")
    with pytest.raises(ValueError, match="fits both"):
        ema.load_average(list(nn.Linear(2, 2).parameters()))


def test_it_is_refused_inside_applied():
    ema = tadema.EMA(network())
    with ema.applied(), pytest.raises(RuntimeError, match="load_average"):
        ema.load_average(network().state_dict(), step=500)
