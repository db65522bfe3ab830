"""The dicts in which modules keep their tensors and submodules, and what is special in them."""

from collections.abc import Callable, Iterable, Iterator
from operator import attrgetter
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm

parameters_of, buffers_of, children_of = map(attrgetter, ("_parameters", "_buffers", "_modules"))
load_hooks_of = attrgetter("_load_state_dict_pre_hooks")
export_hooks_of = attrgetter("_state_dict_pre_hooks")
unsaved_buffers_of = attrgetter("_non_persistent_buffers_set")
_WRAPPER_KEYS = frozenset({"module", "_orig_mod", "_checkpoint_wrapped_module"})
_PRUNERS = frozenset({"FakeSparsity", "FakeStructuredSparsity"})
_SPECTRAL_PARAMETRIZATION = getattr(parametrizations, "_SpectralNorm", ())


def _leads_to_wrapped(module: nn.Module | None, key: str) -> bool:
    if key == "module":
        return isinstance(module, DistributedDataParallel | nn.DataParallel)
    return key in _WRAPPER_KEYS


def list_modules(module: Any, prefix: str, modules: list[nn.Module], prefixes: list[str]) -> None:
    """Appends a module and its descendants, once for each way to them. Wrappers add no name."""
    modules.append(module)
    prefixes.append(prefix)
    for key, child in module._modules.items():
        if child is not None:
            unnamed = key in _WRAPPER_KEYS and _leads_to_wrapped(module, key)
            list_modules(child, prefix if unnamed else f"{prefix}{key}.", modules, prefixes)


def plain_names(model: nn.Module, names: Iterable[str]) -> list[str]:
    """State-dict keys as they would be without DDP, compile and checkpoint wrappers."""
    return [_plain_name(model, n) if "module" in n or "_orig_mod" in n else n for n in names]


def _plain_name(model: nn.Module, name: str) -> str:
    module: nn.Module | None = model
    kept = []
    for key in name.split("."):
        if not _leads_to_wrapped(module, key):
            kept.append(key)
        module = module._modules[key] if module is not None and key in module._modules else None
    return ".".join(kept)


def without_wrappers(name: str) -> str:
    """A saved name without any key that a wrapper may have added, where no model tells which."""
    *path, last = name.split(".")
    return ".".join([*(key for key in path if key not in _WRAPPER_KEYS), last])


def tree_leaves(tree: Any) -> list[Any]:
    from torch.utils import _pytree

    return _pytree.tree_leaves(tree)


def walk_as_dict(kind: type) -> None:
    """Has torch's `tree_map` go into a subclass of dict, which it would take for a leaf."""
    from torch.utils import _pytree

    _pytree.register_pytree_node(
        kind,
        lambda mapping: (list(mapping.values()), list(mapping)),
        lambda values, keys: dict(zip(keys, values, strict=True)),
    )


def exact_buffers(module: nn.Module) -> list[str]:
    """Spectral norm's vectors must keep length 1, and a pruning mask must stay 0 or 1."""
    keys = ["_u", "_v"] if isinstance(module, _SPECTRAL_PARAMETRIZATION) else []
    if type(module).__name__ in _PRUNERS:  # by name, as torch.ao is moving to torchao
        keys.append("mask")
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, SpectralNorm):
            keys += [f"{hook.name}_u", f"{hook.name}_v"]
        elif isinstance(hook, BasePruningMethod):
            keys.append(f"{hook._tensor_name}_mask")
    return keys


def parameter_slots(modules: Iterable[nn.Module]) -> Iterator[tuple[Any, str]]:
    """The dict and key of every parameter and buffer."""
    owners = (owner for module in modules for owner in (module._parameters, module._buffers))
    return ((owner, key) for owner in owners for key, _ in owner.items())


def while_unmerged(modules: list[nn.Module], action: Callable[[], None]) -> None:
    """Runs `action` with the modules in training mode.

    A layer's own `train(False)` may merge its adapter into its weight, and `train(True)` subtract
    it again. That is right only if the adapter is not replaced in between.
    """
    resting = [module for module in modules if not module.training]
    modes = [(member, member.training) for module in resting for member in module.modules()]
    try:
        for module in resting:
            module.train(True)
        action()
    finally:
        for module in resting:
            module.train(False)
        for member, mode in modes:
            member.training = mode


def is_batch_norm(module: nn.Module) -> bool:
    """Whether it is a BatchNorm layer of any kind that keeps running statistics."""
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is not None


class TemporaryHook:
    """A module's hook that calls `action`, and is left out of a copy or a pickle of the module."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def __call__(self, *arguments: Any) -> None:
        self._action()

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, ("", "format")  # takes any arguments, does nothing, and needs no import
