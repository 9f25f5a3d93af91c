"""Programs written against the release keep working. New names, and new optional parameters, are free."""

import json
import pkgutil
import zipfile
from pathlib import Path

import pytest
from stored import ARCHIVE
from surface import parameters, parser_of

ROOT = Path(__file__).parents[2]
SIGNATURES, COMMANDS = (json.loads(zipfile.Path(ARCHIVE, f"{n}.json").read_text()) for n in ("signatures", "commands"))
EXTRAS = {"pyg": "torch_geometric", "transformers": "transformers", "smollm": "transformers"}


def skip_without_extras(name):
    for word, library in EXTRAS.items():
        if word in name:
            pytest.importorskip(library)


def breaks(old, new):
    """The parameters for which a call that suits `old` would fail, or mean something else, under `new`."""
    is_open = any(kind.startswith("VAR") for _, kind, _ in old)  # it passed on arguments, which `new` may spell out
    old, new = ([p for p in each if not p[1].startswith("VAR")] for each in (old, new))
    now = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in now:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = now.pop(name)
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or (kind != "KEYWORD_ONLY" and new_place != place):
            yield f"{name} moved"
        if default not in (None, new_default):
            yield f"{name} defaults to {new_default}, not {default}"
    yield from (f"{name} is new and required" for name, (*_, default) in now.items() if not (default or is_open))


@pytest.mark.parametrize(
    "new, count",
    [
        (lambda a, b=1, d=0, *, c=2, e=0: 0, 0),
        (lambda a=0, b=1, c=2: 0, 0),
        (lambda a, *, b=1, c=2: 0, 1),
        (lambda a, d=0, b=1, *, c=2: 0, 1),
        (lambda a, b=1, *, c=3: 0, 1),
        (lambda a, b=1, *, d: 0, 2),
    ],
)
def test_only_additions_are_free(new, count):
    assert len(list(breaks(parameters(lambda a, b=1, *, c=2: 0), parameters(new)))) == count


@pytest.mark.parametrize("module", sorted({name.split(":")[0] for name in SIGNATURES}))
def test_names_and_signatures(module):
    skip_without_extras(module)
    values = {name: pkgutil.resolve_name(name) for name in SIGNATURES if name.startswith(f"{module}:")}
    called = (name for name in values if SIGNATURES[name] is not None)
    assert [(name, fault) for name in called for fault in breaks(SIGNATURES[name], parameters(values[name]))] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_command_lines(command):
    skip_without_extras(command)
    for line in COMMANDS[command]:
        assert parser_of(ROOT, command, line)


@pytest.mark.parametrize("script", ["quickstart.sh", "test.sh"])
def test_shell_scripts_pass_on_their_arguments(script):
    assert '"$@"' in (ROOT / "scripts" / script).read_text("utf-8")
