"""Everything besides the update, beside the fastest library that can do the same job."""

import copy
import io
from functools import partial
from importlib import import_module

import peers
import pytest
import torch
from architectures import trainable
from race import micros, race
from torch.optim.swa_utils import AveragedModel

pytest.importorskip("diffusers")
pytest.importorskip("torch_ema")
# The libraries that keep a list. The others start with a deep copy, and cannot swap weights.
ORIGINALS = {"diffusers": "diffusers.training_utils", "torch_ema": "torch_ema"}
CLASSES = {"diffusers": "EMAModel", "torch_ema": "ExponentialMovingAverage"}


def save(average):
    torch.save(average.state_dict(), io.BytesIO())


def loader(average):
    return partial(average.load_state_dict, copy.deepcopy(average.state_dict()))


def list_operations(library, module, model, other):
    """Each operation of an original or its drop-in, on the trainable parameters."""
    kind, params = getattr(import_module(module), CLASSES[library]), trainable(model)
    average = kind(params, peers.DECAY)

    def swap():
        if library == "torch_ema":
            with average.average_parameters():
                return
        average.store(params)
        average.copy_to(params)
        average.restore(params)

    return {
        "construct": lambda: kind(trainable(model), peers.DECAY),
        "applied": swap,
        "copy_to": partial(average.copy_to, params),
        "copy_to(other)": lambda: average.copy_to(trainable(other)),
        "save": partial(save, average),
        "load": loader(average),
    }


def module_operations(model):
    average = AveragedModel(model)
    return {
        "export": lambda: {
            key: value.clone() for key, value in average.module.state_dict().items()
        },
        "save": partial(save, average),
        "load": loader(average),
    }


@pytest.fixture(scope="module")
def other(subject):
    return copy.deepcopy(subject.model)


@pytest.fixture(scope="module")
def originals(subject, other):
    return {
        name: list_operations(name, module, subject.model, other)
        for name, module in ORIGINALS.items()
    }


@pytest.fixture(scope="module")
def rivals(subject, originals):
    return [*originals.values(), module_operations(subject.model)]


def compare(benchmark, subject, operation, ours, rivals):
    calls = [rival[operation] for rival in rivals if operation in rival]
    seconds, best = race(benchmark, subject.device, ours, {"peer": calls}, turns=5)
    row = {"model": subject.name, "operation": operation, "tadema µs": micros(seconds)}
    return {**row, "lead": round(best["peer"] / seconds, 2)}


@pytest.mark.parametrize(
    "operation", ["construct", "applied", "copy_to", "copy_to(other)", "export", "save", "load"]
)
def test_ema(benchmark, record, subject, other, rivals, operation):
    ema = subject.ema()

    def applied():
        with ema.applied():
            pass

    ours = {
        "construct": subject.ema,
        "applied": applied,
        "copy_to": ema.copy_to,
        "copy_to(other)": partial(ema.copy_to, other),
        "export": ema.averaged_state_dict,
        "save": partial(save, ema),
    }
    call = ours.get(operation) or loader(ema)
    record("Operations of EMA", compare(benchmark, subject, operation, call, rivals))


@pytest.mark.parametrize("operation", ["applied", "copy_to", "load"])  # the rest are inherited
@pytest.mark.parametrize("library", ORIGINALS)
def test_drop_in(benchmark, record, subject, other, originals, library, operation):
    ours = list_operations(library, f"tadema.compat.{library}", subject.model, other)[operation]
    row = compare(benchmark, subject, operation, ours, [originals[library]])
    record(f"Operations of the {library.replace('_', '-')} drop-in", row)
