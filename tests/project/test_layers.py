"""Imports point one way."""

import ast
import itertools
import re
from pathlib import Path

import pytest
import torch

PACKAGE = Path(__file__).parents[2] / "csr_attention"

LAYERS = [
    "runtime",
    "pattern",
    "call",
    "engines",
    "dispatch",
    "functional patterns",
    "nn",
    "compat diagnostics distributed integrations",
    "__init__ __main__",
]
"""A module belongs to the longest name that it starts with, and imports from that name and from earlier lines."""

LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names.split()}
MODULES = sorted(PACKAGE.rglob("*.py"))
PRIVATE = re.compile("_[^_]")
TORCH_MEMBERS = {*dir(torch.Tensor), *dir(torch.nn.Module())}


def unit(parts):
    names = (".".join(parts[:length]) for length in range(len(parts), 0, -1))
    return next((name for name in names if name in LEVEL), ".".join(parts))


def imports(path):
    """Each imported name as a list of its parts, from the top-level package on."""
    package = path.relative_to(PACKAGE.parent).parts[:-1]
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            start = package[: len(package) + 1 - node.level] if node.level else ()
            module = node.module.split(".") if node.module else ()
            yield from ([*start, *module, alias.name] for alias in node.names)


def test_every_import_points_down():
    wrong = []
    for path in MODULES:
        own = unit(path.relative_to(PACKAGE).with_suffix("").parts)
        assert own in LEVEL, f"give {own} a place in LAYERS"
        for other in {unit(parts[1:]) for parts in imports(path) if parts[0] == "csr_attention"}:
            is_sibling = LEVEL.get(other) == LEVEL[own] and other.split(".")[0] == own.split(".")[0]
            if not is_sibling and LEVEL.get(other, len(LAYERS)) >= LEVEL[own]:
                wrong.append(f"{path.relative_to(PACKAGE)} imports {other}")
    assert wrong == []


@pytest.mark.parametrize(
    "libraries, home",
    [
        ({"cupy", "cupy_backends", "cuda"}, "runtime"),
        ({"torch_geometric"}, "integrations/pyg"),
        ({"transformers"}, "integrations/transformers"),
    ],
)
def test_an_optional_library_is_imported_in_one_place(libraries, home):
    users = [path for path in MODULES if any(parts[0] in libraries for parts in imports(path))]
    assert [path for path in users if not path.is_relative_to(PACKAGE / home)] == []


def private_names(path):
    """The private names that a module reaches through `torch`, or that belong to torch's tensors and modules."""
    tree = ast.parse(path.read_text("utf-8"))
    from_torch = [parts for parts in imports(path) if parts[0] == "torch"]
    yield from filter(PRIVATE.match, itertools.chain(*from_torch))
    aliases = {"torch", *(parts[-1] for parts in from_torch)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and PRIVATE.match(node.attr):
            owner = ast.unparse(node.value)
            if owner.split(".")[0] in aliases or (node.attr in TORCH_MEMBERS and owner not in ("self", "super()")):
                yield node.attr


def test_the_private_api_of_torch_is_used_in_one_place():
    found = {str(path.relative_to(PACKAGE)): set(private_names(path)) for path in MODULES}
    allowed = set().union(*(found.pop(module) for module in list(found) if module.startswith("runtime/private/")))
    assert allowed >= {"_C", "_version", "_python_dispatch", "_forward_hooks", "_current_level"}
    assert {module: names for module, names in found.items() if names} == {}
