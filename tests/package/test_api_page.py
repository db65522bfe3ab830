"""docs/api.md lists every public name."""

import inspect
import re

import pytest
from support import ROOT
from surface import MODULES, exports, is_inherited, members

PAGE = (ROOT / "docs/api.md").read_text("utf-8")
NAMED = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", PAGE))))


@pytest.mark.parametrize("module", MODULES)
def test_the_page_names_all_that_a_module_exports(module):
    """A member that replaces another library's is described by that library."""
    names = [module]
    for name, thing in exports(module).items():
        own = members(thing) if inspect.isclass(thing) else ()
        names += [name, *(f"{name}.{key}" for key in own if not is_inherited(thing, key))]
    assert [name for name in names if name.rpartition(".")[2] not in NAMED] == []
