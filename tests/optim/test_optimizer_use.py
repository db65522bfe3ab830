"""The optimizers in training code: with an EMA, a scaler, checkpoints and mistakes."""

import copy
import gc
import weakref

import pytest
import torch
from support import assert_near, assert_same, clones, has_leftovers, small_cnn, to_numpy
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import tadema
from tadema.schedules import Constant, Tanh
from tadema_kernels.backends import launchers

pytestmark = pytest.mark.usefixtures("device")
OPTIONS = {
    "SGD": {"lr": 0.05, "momentum": 0.9},
    "RMSprop": {"lr": 0.003, "momentum": 0.5, "centered": True},
    "Adam": {"lr": 0.01, "amsgrad": True},
    "AdamW": {"lr": 0.01},
}
each_optimizer = pytest.mark.parametrize("name", OPTIONS)


def make(name, params, module=tadema.optim, **extra):
    return getattr(module, name)(params, **OPTIONS[name], **extra)


def give_gradients(model, seed):
    torch.manual_seed(seed)
    for param in model.parameters():
        noise = torch.randn(param.shape).to(param)
        param.grad = torch.empty_like(param).copy_(noise) if param.requires_grad else None
    for buffer in model.buffers():
        buffer += 1


EMA_OPTIONS = {
    "default": lambda: {},
    "bf16": lambda: {"dtype": torch.bfloat16},
    "fp64": lambda: {"dtype": torch.float64},
    "copy": lambda: {"buffers": "copy"},
    "ignore": lambda: {"buffers": "ignore", "trainable_only": True},
    "include": lambda: {"include": "4"},
    "timing": lambda: {"start_after": 3, "every": 2, "sync_every": 4},
    "target": lambda: {"target": small_cnn().bfloat16()},
    "reference": lambda: {"backend": "reference"},
    "placed": lambda: {},
}


@each_optimizer
@pytest.mark.parametrize("case", EMA_OPTIONS)
def test_a_step_equals_torchs_followed_by_an_update(name, case):
    def train(module, owned):
        torch.manual_seed(0)
        model = small_cnn()
        model[0].bias.requires_grad_(False)  # in the optimizer, without a gradient
        options = EMA_OPTIONS[case]()
        ema = tadema.EMA(model, Tanh(tau=3), **options)
        if case == "placed":
            ema.to("cpu")
        params = [*model[0].parameters(), *model[4].parameters()]  # BatchNorm's are outside it
        extra = {"ema": ema} if owned else {"backend": options.get("backend")}
        optimizer = make(name, params, module, **(extra if module is tadema.optim else {}))
        for seed in range(12):
            give_gradients(model, seed)
            model[1].weight.data += 0.1
            optimizer.step()
            if not owned:
                ema.update()
        assert ema.step == 12
        target = options.get("target", model)
        return [dict(item) for item in (model.state_dict(), ema.shadows, target.state_dict())]

    fused = train(tadema.optim, True)
    assert_same(fused, train(tadema.optim, False))
    rounded = case in ("bf16", "target")
    torch.testing.assert_close(
        fused, train(torch.optim, False), rtol=2e-2 if rounded else 1e-5, atol=1e-6
    )


@each_optimizer
def test_a_step_is_one_launch(name, monkeypatch, device):
    model = small_cnn()
    model[4].bfloat16()
    optimizer = make(name, model.parameters(), ema=tadema.EMA(model))
    launcher = launchers.CpuLauncher if device == "cpu" else launchers.GpuLauncher
    calls, launch = [], launcher.__call__
    monkeypatch.setattr(launcher, "__call__", lambda *args: calls.append(launch(*args)))
    give_gradients(model, 0)
    optimizer.step()
    assert len(calls) == 1
    assert not has_leftovers(optimizer)


@each_optimizer
@pytest.mark.parametrize("in_kernel", [False, True])
def test_real_training_under_a_scaler_with_an_overflow(name, in_kernel, device):
    images = torch.randn(256, 3, 6, 6)
    labels = (images[:, 0].mean((1, 2)) > 0).long()
    model = small_cnn()
    ema = tadema.EMA(model, 0.9, buffers="copy")
    flag = {"capturable" if name == "RMSprop" else "fused": in_kernel}
    optimizer, scaler = (
        make(name, model.parameters(), ema=ema, **flag),
        torch.amp.GradScaler(device),
    )
    calls = []
    optimizer.register_step_pre_hook(lambda *_: calls.append(None))
    for step in range(100):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        scaler.scale(loss * (torch.inf if step == 50 else 1)).backward()
        if step % 2:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1)
        before = clones([*model.parameters(), *ema.shadows.values()])
        scaler.step(optimizer)
        scaler.update()
        if step == 50:
            assert_same(clones([*model.parameters(), *ema.shadows.values()]), before)
    assert (ema.step, len(calls)) == (99, 100 if in_kernel else 99)
    with ema.applied():
        assert (model.eval()(images).argmax(1) == labels).float().mean() > 0.95


@each_optimizer
@pytest.mark.parametrize("modules", [(torch.optim, tadema.optim), (tadema.optim, torch.optim)])
def test_state_dicts_load_both_ways(name, modules, tmp_path):
    def train(first, second):
        torch.manual_seed(0)
        model = small_cnn()
        optimizer = make(name, model.parameters(), first)
        for seed in range(10):
            if seed == 5:
                torch.save(optimizer.state_dict(), tmp_path / "optimizer.pt")
                model.to(memory_format=torch.channels_last)
                optimizer = getattr(second, name)(model.parameters())
                optimizer.load_state_dict(torch.load(tmp_path / "optimizer.pt", weights_only=True))
            give_gradients(model, seed)
            optimizer.step()
        return model.state_dict()

    torch.testing.assert_close(train(*modules), train(torch.optim, torch.optim))


EDITS = {
    "new group": lambda o, m: o.add_param_group({"params": m[4].parameters(), "lr": 0.002}),
    "state cleared": lambda o, m: o.state.clear(),
    "one state dropped": lambda o, m: o.state.pop(m[0].weight),
    "state replaced": lambda o, m: o.state[m[0].bias].update(
        {key: value * 3 for key, value in o.state[m[0].bias].items()}
    ),
    "state zeroed in place": lambda o, m: [value.zero_() for value in o.state[m[0].bias].values()],
    "parameter swapped": lambda o, m: o.param_groups[0]["params"].__setitem__(1, m[1].bias),
    "tensor lr": lambda o, m: o.param_groups[0].update(lr=torch.tensor(0.004, device="cpu")),
    "channels_last": lambda o, m: m.to(memory_format=torch.channels_last),
}


@each_optimizer
@pytest.mark.parametrize("edit", EDITS)
def test_edits_between_steps_act_as_in_torch(name, edit):
    def train(module):
        torch.manual_seed(0)
        model = small_cnn()
        optimizer = make(name, model[0].parameters(), module, foreach=False)
        for seed in range(6):
            if seed == 3:
                EDITS[edit](optimizer, model)
            give_gradients(model, seed)
            optimizer.step()
        assert module is torch.optim or not has_leftovers(optimizer)
        return model.state_dict()

    torch.testing.assert_close(train(tadema.optim), train(torch.optim))


def test_a_profiler_and_global_hooks_see_the_step():
    param = torch.nn.Parameter(torch.ones(3))
    param.grad, optimizer, seen = torch.ones(3), tadema.optim.SGD([param]), []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        optimizer.step()
    assert "Optimizer.step#SGD.step" in {event.name for event in profile.events()}
    for register in (register_optimizer_step_pre_hook, register_optimizer_step_post_hook):
        with register(lambda stepped, *_: seen.append(stepped)):
            optimizer.step()
    assert seen == [optimizer] * 2


def test_a_hook_that_a_closure_registers_sees_that_step():
    param = torch.nn.Parameter(torch.ones(3))
    optimizer, ema = tadema.optim.SGD([param]), tadema.EMA([param])
    optimizer.step(lambda: ema.attach(optimizer))
    assert ema.step == 1


def test_closures_hooks_and_autograd():
    model = nn.Linear(2, 1)
    ema, seen = tadema.EMA(model), []
    optimizer = tadema.optim.AdamW(model.parameters(), ema=ema)
    optimizer.register_step_pre_hook(lambda *_: seen.append(ema.step))
    optimizer.register_step_post_hook(lambda *_: seen.append(ema.step))
    stale = model.weight.square().sum()

    def closure():
        model(torch.ones(2)).backward()
        return "loss"

    with torch.no_grad():
        assert optimizer.step(closure) == "loss"
    assert seen == [0, 1]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    gradient = weakref.ref(model.weight.grad)
    optimizer.zero_grad()
    assert gradient() is None
    optimizer.step()  # without any gradient, the average still moves
    assert ema.step == 2


def test_parameters_and_gradients_that_share_memory():
    def train(module):
        a, c = nn.Parameter(torch.ones(5)), nn.Parameter(torch.ones(5))
        b = nn.Parameter(a.data)
        a.grad = b.grad = c.grad = torch.ones(1).expand(5)
        ema = tadema.EMA([a, b, c], Constant(0.5))
        if module is torch.optim:
            ema.attach(optimizer := module.SGD([a, b, c], 0.25, foreach=False))
        else:
            optimizer = module.SGD([a, b, c], 0.25, ema=ema)
        optimizer.step()
        return [a, c, *ema.shadows.values()]

    assert_same(train(tadema.optim), train(torch.optim))


def test_one_optimizer_owns_an_ema():
    model = nn.Linear(2, 2)
    ema = tadema.EMA(model)
    first = tadema.optim.SGD(model.parameters(), ema=ema)
    assert ema.attached
    with pytest.raises(RuntimeError, match=r"its SGD.*remove this call to update"):
        ema.update()
    with pytest.raises(RuntimeError, match="count twice"):
        ema.attach(first)
    with pytest.raises(RuntimeError, match=r"ema\.release\(\)"):
        tadema.optim.Adam(model.parameters(), ema=ema)
    first.ema = None
    first.step()
    second = tadema.optim.Adam(model.parameters(), ema=ema)
    second.step()
    ema.release()
    second.step()
    assert (ema.step, second.ema) == (1, None)
    second.ema = ema
    del second
    gc.collect()
    ema.update()
    assert ema.step == 2


def test_a_deep_copy_owns_the_copy_of_the_ema():
    model = nn.Linear(2, 2)
    optimizer = tadema.optim.Adam(model.parameters(), ema=tadema.EMA(model, Constant(0)))
    give_gradients(model, 0)
    optimizer.step()
    model_copy, optimizer_copy = copy.deepcopy((model, optimizer))
    give_gradients(model_copy, 1)
    optimizer_copy.step()
    assert (optimizer.ema.step, optimizer_copy.ema.step) == (1, 2)
    assert optimizer_copy.state[model_copy.bias]["step"] == 2
    assert_near(optimizer_copy.ema.shadows["bias"], to_numpy(model_copy.bias))


def break_shape(model, optimizer):
    optimizer.state[model.bias]["exp_avg"] = torch.zeros(1)


FAULTS = {
    "gradient of .*'bias'.* is a sparse": lambda model, optimizer: setattr(
        model.bias, "grad", model.bias.grad.to_sparse()
    ),
    r"exp_avg of parameter 'bias' has shape \(1,\)": break_shape,
    "listed twice": lambda model, optimizer: optimizer.param_groups[0].update(
        params=[model.bias, model.bias]
    ),
    "has 'extra'": lambda model, optimizer: model.register_buffer("extra", torch.ones(1)),
    "differentiable": lambda model, optimizer: optimizer.param_groups[0].update(
        differentiable=True
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_step_that_raises_changes_nothing(message):
    model = nn.Linear(2, 2)
    ema = tadema.EMA(model)
    optimizer = tadema.optim.Adam(model.named_parameters(), ema=ema)
    give_gradients(model, 0)
    optimizer.step()
    FAULTS[message](model, optimizer)

    def state():
        return [model.weight, ema.shadows["weight"], *optimizer.state[model.weight].values()]

    before = clones(state())
    with pytest.raises((TypeError, ValueError), match=message):
        optimizer.step()
    assert_same(clones(state()), before)
    assert ema.step == 1


def test_refusals():
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="differentiable=True"):
        tadema.optim.SGD(model.parameters(), differentiable=True)
    with pytest.raises(TypeError, match=r"must be a tadema\.EMA"):
        tadema.optim.SGD(model.parameters(), ema=0.999)
    optimizer = tadema.optim.SGD(model.parameters(), ema=tadema.EMA(model))
    with optimizer.ema.applied(), pytest.raises(RuntimeError, match="inside applied"):
        optimizer.step()


@pytest.mark.parametrize("module", [tadema.optim, torch.optim])
def test_the_step_by_which_a_distributed_checkpoint_makes_states_does_not_count(module):
    from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

    model = nn.Linear(2, 2)
    ema, optimizer = tadema.EMA(model), module.AdamW(model.parameters())
    if module is torch.optim:
        ema.attach(optimizer)
    else:
        optimizer.ema = ema
    assert len(get_optimizer_state_dict(model, optimizer)["state"]) == 2
    assert ema.step == 0


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("tuned", [False, True])
def test_lightning_fits_again_with_a_new_owner(tuned, device, tmp_path):
    lightning = pytest.importorskip("lightning")
    from tadema.integrations.lightning import EMACallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.lr = nn.Linear(2, 1), 0.01

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return tadema.optim.AdamW(self.parameters(), self.lr, ema=callback.ema)

    def trainer():
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        return lightning.Trainer(
            accelerator=device,
            devices=1,
            max_epochs=1,
            callbacks=callback,
            default_root_dir=tmp_path,
            **quiet,
        )

    callback, module = EMACallback(), Module()
    loader = torch.utils.data.DataLoader(torch.randn(5, 2))
    if tuned:
        lightning.pytorch.tuner.Tuner(trainer()).lr_find(module, loader, num_training=8)
    else:
        trainer().fit(module, loader)
    trainer().fit(module, loader)
    assert callback.ema.step == (5 if tuned else 10)
