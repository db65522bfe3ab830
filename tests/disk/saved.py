"""Checkpoints for the tests, and their mean in float64."""

import torch
from support import assert_same, perturb, small_cnn

import tadema


def average(*arguments, **options):
    return tadema.average_checkpoints(*arguments, progress=False, **options)


def trained(model, count=3):
    """Yields the model after each of some steps."""
    for seed in range(count):
        perturb(model, seed)
        yield model


def copy_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def states(count=3, model=None):
    return [copy_of(each) for each in trained(model or small_cnn(), count)]


def saved(folder, contents, name="step-{}.pt", save=torch.save):
    paths = [folder / name.format(500 * (i + 1)) for i in range(len(contents))]
    for each, path in zip(contents, paths, strict=True):
        save(each, path)
    return paths


def assert_mean(actual, inputs, weights=None):
    """Each value is the float64 mean, rounded once to the last input's dtype."""
    weights = weights or [1] * len(inputs)
    assert set(actual) == set(inputs[-1])
    for name, last in inputs[-1].items():
        if not (last.is_floating_point() or last.is_complex()):
            assert_same(actual[name], last)
            continue
        wide = torch.complex128 if last.is_complex() else torch.float64
        terms = (w * each[name].to(wide) for w, each in zip(weights, inputs, strict=True))
        limits = torch.finfo(last.dtype)
        assert actual[name].dtype == last.dtype
        torch.testing.assert_close(
            actual[name].to(wide),
            sum(terms) / sum(weights),
            rtol=0.501 * limits.eps,
            atol=1e-14 + limits.tiny * limits.eps,  # the sum in float64 is rounded too
            msg=lambda text, name=name: f"{name}: {text}",
        )


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
