"""What `help()` and an editor show of the public classes and functions."""

import ast
import inspect
import pickle
import pkgutil
from importlib import import_module

import pytest
from surface import MODULES, exports, is_inherited, is_ours, members

import tadema

CALLBACKS = ["tadema.integrations.lightning", "tadema.integrations.transformers"]


def parameters(function):
    return inspect.signature(function).parameters


def faults(name, thing):
    doc = thing.__doc__ if inspect.isclass(thing) else inspect.getdoc(thing)
    if not doc or doc.startswith(f"{name}("):  # that is what a dataclass makes up
        yield f"{name} has no docstring"
    for parameter in parameters(thing).values() if callable(thing) else ():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            yield f"{name} hides parameters behind {parameter}"


@pytest.mark.parametrize("module", MODULES)
def test_everything_has_a_docstring_and_real_parameters(module):
    found = []
    for name, thing in exports(module).items():
        found += faults(name, thing)
        for key, member in members(thing).items() if inspect.isclass(thing) else ():
            if not (module in CALLBACKS and is_inherited(thing, key)):  # a trainer calls its hooks
                found += faults(f"{name}.{key}", member)
    assert exports(module)
    assert found == []


def test_no_public_module_is_left_out():
    """The others in the package only define what one of these exports."""
    listed = {name for name in MODULES if name.startswith("tadema.")}
    found = {f"tadema.{name}" for name in tadema.__all__ if inspect.ismodule(getattr(tadema, name))}
    for package in ("tadema.compat", "tadema.integrations"):
        inside = pkgutil.iter_modules(import_module(package).__path__)
        found |= {f"{package}.{each.name}" for each in inside if not each.name.startswith("_")}
    assert found <= listed


def described(function, skip=()):
    return [
        (p.name, p.kind, p.default) for p in parameters(function).values() if p.name not in skip
    ]


@pytest.mark.parametrize("module", [m for m in MODULES if ".compat." in m] + ["tadema.optim"])
def test_a_replacement_takes_its_originals_arguments(module):
    for name, kind in exports(module).items():
        if inspect.isclass(kind):
            original = next(b for b in kind.__mro__ if b.__name__ == name and not is_ours(b))
            added = ["ema", "backend"] if module == "tadema.optim" else ["schedule"]
            assert list(parameters(kind))[-len(added) :] == added
            assert described(kind, added) == described(original.__init__, ["self", "kwargs"])


@pytest.mark.parametrize("module", ["diffusers", "ema_pytorch", "timm"])
def test_editors_are_shown_the_parameters_that_help_shows(module):
    """The declarations under TYPE_CHECKING, which are those of the newest originals."""
    classes = exports(f"tadema.compat.{module}")
    tree = ast.parse(inspect.getsource(import_module(f"tadema.compat.{module}")))
    declared = [
        (getattr(classes[kind.name], method.name), method.args)
        for kind in tree.body
        if isinstance(kind, ast.ClassDef)
        for branch in kind.body
        if isinstance(branch, ast.If)
        for method in branch.body
    ]
    assert declared
    for method, arguments in declared:
        real = {k: p.default for k, p in parameters(method).items() if k != "self"}
        assert [each.arg for each in arguments.args[1:] + arguments.kwonlyargs] == list(real)
        for each, default in zip(arguments.args[::-1], arguments.defaults[::-1], strict=False):
            assert eval(ast.unparse(default)) in (real[each.arg], ...)


def test_the_migration_takes_what_pickle_takes():
    assert described(tadema.migrations.load) == described(pickle.load)


def options_of(kind):
    return {p.name: p.default for p in parameters(kind).values() if p.kind == p.KEYWORD_ONLY}


def test_a_group_has_the_options_of_an_ema():
    wanted = options_of(tadema.EMA)
    del wanted["target"], wanted["sync_every"]  # they need a single average
    assert wanted.items() <= options_of(tadema.EMAGroup).items() <= options_of(tadema.EMA).items()


@pytest.mark.parametrize("module", CALLBACKS)
def test_a_callback_has_the_options_of_an_ema(module):
    assert options_of(tadema.EMA).items() <= options_of(exports(module)["EMACallback"]).items()
