"""Each private name of torch that tadema/_torch uses still means what it did.

FSDP2's are tested on real ranks, in tests/distributed.
"""

import pytest
import torch
from support import run_python
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.nn.utils import parametrizations, prune

from tadema._torch import modules, steps


def test_the_dicts_of_a_module():
    model = nn.Sequential(nn.BatchNorm1d(1))
    model[0].register_buffer("cache", torch.ones(1), persistent=False)
    assert list(modules.children_of(model)) == ["0"]
    assert list(modules.parameters_of(model[0])) == ["weight", "bias"]
    assert list(modules.buffers_of(model[0])) == [name for name, _ in model[0].named_buffers()]
    assert modules.unsaved_buffers_of(model[0]) == {"cache"}


@pytest.mark.parametrize("wrap", [nn.DataParallel, torch.compile, checkpoint_wrapper])
def test_the_keys_of_wrappers(wrap):
    wrapped, prefixes = wrap(nn.Sequential(nn.Linear(1, 1))), []
    modules.list_modules(wrapped, "", [], prefixes)
    assert prefixes == ["", "", "0."]
    assert modules.plain_names(wrapped, wrapped.state_dict()) == ["0.weight", "0.bias"]


@pytest.mark.parametrize(
    "apply",
    [
        nn.utils.spectral_norm,
        lambda module: parametrizations.spectral_norm(module).parametrizations.weight[0],
        lambda module: prune.identity(module, "weight"),
    ],
)
def test_the_buffers_that_must_be_copied(apply):
    module = apply(nn.Linear(2, 2))
    assert modules.exact_buffers(module) == [name for name, _ in module.named_buffers()] != []


def test_the_leaves_of_a_nest():
    assert modules.tree_leaves({"a": [1, (2,)]}) == [1, 2]


def test_real_nested_and_dummy_steps():
    class Nested(torch.optim.SGD):
        def step(self, closure=None):
            super().step(closure)

    model, seen = nn.Linear(1, 1), []
    torch.optim.SGD(model.parameters())  # once one exists, the base class runs hooks as well
    optimizer = Nested(model.parameters())
    assert steps.runs_hooks(optimizer)
    optimizer.register_step_post_hook(lambda *_: seen.append(steps.is_real_step(optimizer)))
    optimizer.step()
    get_optimizer_state_dict(model, optimizer)
    assert seen == [False, True, False, False]


def test_leaving_the_compiler():
    seen = []

    def note():
        seen.append(torch.compiler.is_dynamo_compiling())

    torch.compile(lambda x: (note(), steps.outside_compiler(note), x + 1), backend="eager")(
        torch.ones(1)
    )
    assert seen == [True, False]


LOST = """
import torch, torch._compile
del torch._compile._disable_dynamo, torch.nn.utils.parametrizations._SpectralNorm
import tadema
ema = tadema.EMA(torch.nn.BatchNorm1d(1))
ema.update()
print(ema.step)
"""


def test_losing_a_name_costs_only_its_own_feature():
    assert run_python("-c", LOST).split() == ["1"]
