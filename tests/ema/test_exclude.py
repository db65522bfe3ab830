"""`exclude`, which is applied after `include`."""

import pytest
from torch import nn

from tadema._model.selection import Selection
from tadema._model.tensors import ModelTensors


def tracked(model, include=None, exclude=None):
    tensors, selection = ModelTensors(model), Selection("ignore", include, None, exclude)
    places = selection.first_choice(tensors)[0]
    names = [tensors.names[i] for i in places]
    assert selection.match(names, tensors, "the model") == (places, [])
    return names


def layers():
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))


@pytest.mark.parametrize(
    ("include", "exclude", "expected"),
    [
        (None, "0", ["1.weight", "1.bias"]),
        (None, ["*.bias", "1"], ["0.weight"]),
        ("1", lambda name: name.endswith("bias"), ["1.weight"]),
        ("1", [], ["1.weight", "1.bias"]),
    ],
)
def test_what_is_left(include, exclude, expected):
    assert tracked(layers(), include, exclude) == expected


def test_any_name_of_a_tied_tensor_excludes_it():
    model = layers()
    model[1].weight = model[0].weight
    assert tracked(model, exclude="1") == ["0.bias"]


@pytest.mark.parametrize(
    ("include", "exclude", "error", "message"),
    [
        (None, ["0", "typo"], ValueError, "exclude pattern 'typo' matches none"),
        ("0", "0.*", ValueError, "leave none"),
        (None, 3, TypeError, "exclude takes name patterns"),
    ],
)
def test_refusals(include, exclude, error, message):
    with pytest.raises(error, match=message):
        tracked(layers(), include, exclude)
