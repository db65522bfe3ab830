"""Who may import what."""

import ast
from pathlib import Path

import tadema
import tadema_kernels

PACKAGE = Path(tadema.__file__).parent


def imports():
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and not node.level:
                yield from ((path, node.module, alias.name) for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((path, alias.name, "") for alias in node.names)


def test_tadema_imports_only_what_the_kernels_package_exports():
    source = ast.parse(Path(tadema_kernels.__file__).read_text())
    exported = {a.name for n in source.body if isinstance(n, ast.ImportFrom) for a in n.names}
    used = {(module, name) for _, module, name in imports() if module.startswith("tadema_kernels")}
    assert used
    assert used <= {("tadema_kernels", name) for name in exported}


def test_private_torch_modules_are_imported_in_one_folder():
    private = {
        path.parent.name
        for path, module, name in imports()
        if module.startswith("torch") and "._" in f"{module}.{name}"
    }
    assert private == {"_torch"}
