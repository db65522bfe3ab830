"""The patterns of `include`."""

import sys
from fnmatch import fnmatchcase

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tadema
from tadema._model.patterns import Patterns


@given(st.lists(st.text("ab.*?[]!", max_size=6)), st.text("ab.[]", max_size=6))
def test_the_index_finds_what_trying_every_pattern_would(patterns, name):
    expected = {p for p in patterns if fnmatchcase(name, p) or f"{name}.".startswith(f"{p}.")}
    assert Patterns(patterns).matching(name) == expected


def calls_to_build(count, form):
    tensors = {f"blocks.{i:04}.weight": torch.zeros(1) for i in range(2 * count)}
    include, calls = [form.format(2 * i) for i in range(count)], []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        ema = tadema.EMA(tensors, include=include)
    finally:
        sys.setprofile(None)
    assert list(ema.shadows) == list(tensors)[::2]
    return len(calls)


@pytest.mark.parametrize("form", ["blocks.{:04}.weight", "blocks.{:04}", "blocks*{:04}.w*"])
def test_the_work_is_linear(form):
    calls_to_build(400, form)  # compiles the globs
    assert calls_to_build(400, form) < 4.4 * calls_to_build(100, form)
