"""The public names: each public module's `__all__`, and the members of its classes."""

import inspect
from functools import cached_property
from importlib import import_module

import pytest

# Each module, and the library that it needs.
MODULES = {
    "tadema": "torch",
    "tadema.compat.diffusers": "diffusers",
    "tadema.compat.ema_pytorch": "ema_pytorch",
    "tadema.compat.swa_utils": "torch",
    "tadema.compat.timm": "timm",
    "tadema.compat.torch_ema": "torch_ema",
    "tadema.integrations.lightning": "lightning",
    "tadema.integrations.transformers": "transformers",
    "tadema.migrations": "torch",
    "tadema.optim": "torch",
    "tadema.posthoc": "safetensors",
    "tadema.schedules": "torch",
    "tadema_kernels": "torch",
    "tadema_kernels.reference": "torch",
}


def is_ours(thing):
    return str(getattr(thing, "__module__", "")).startswith("tadema")


def exports(module):
    """Our classes and functions in it, by name."""
    pytest.importorskip(MODULES[module])
    loaded = import_module(module)
    return {name: thing for name in loaded.__all__ if is_ours(thing := getattr(loaded, name))}


def members(kind):
    """The public methods and properties that we wrote."""
    found = {}
    for base in reversed(kind.__mro__):
        found |= {name: member if is_ours(base) else None for name, member in vars(base).items()}
    return {
        name: getattr(kind, name)
        for name, member in found.items()
        if not name.startswith("_")
        and (inspect.isroutine(member) or isinstance(member, property | cached_property))
    }


def is_inherited(kind, name):
    """Whether another library's class has a member of this name, which ours then replaces."""
    return any(hasattr(base, name) for base in kind.__mro__ if not is_ours(base))
