"""The API reference names everything public, with true signatures, and the manual's links lead somewhere."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

from csr_attention import Pattern

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "api.md").read_text("utf-8")
SECTIONS = dict(section.split("\n", 1) for section in PAGE.split("\n## ")[1:])
MODULES = ["", ".patterns", ".nn", ".distributed", ".integrations.pyg", ".integrations.transformers"]


def signature(function):
    """As the page writes it: no annotations, no `self`, double quotes."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters])).replace("'", '"')


def check_listed(name, value, section):
    """Where the section spells out a signature in full, it must be the real one."""
    text = " ".join(section.split())
    spelled = re.findall(rf"[` ]{name}(\(.*?\))", text)
    assert spelled or f"`{name}`" in text, f"{name} is missing"
    for found in spelled:
        assert "..." in found or found == signature(value), name


@pytest.mark.parametrize("suffix", MODULES)
def test_every_public_name_is_listed(suffix):
    extra = {".integrations.pyg": "torch_geometric", ".integrations.transformers": "transformers"}.get(suffix)
    if extra:
        pytest.importorskip(extra)
    module = importlib.import_module(f"csr_attention{suffix}")
    for name in module.__all__:
        if inspect.ismodule(value := getattr(module, name)):
            assert f"`{value.__name__}`" in SECTIONS
        else:
            check_listed(name, value, SECTIONS[f"`{module.__name__}`"])


def test_every_member_of_pattern_is_listed():
    for name in dir(Pattern):
        if not name.startswith("_"):
            check_listed(name, getattr(Pattern, name), SECTIONS["`csr_attention`"].partition("### ")[2])


@pytest.mark.parametrize("library", ["flex", "paddle", "deepspeed", "triton", "xformers"])
def test_every_compatible_name_is_listed(library):
    (row,) = re.findall(rf"^\| `{library}` \|(.*)", SECTIONS["`csr_attention.compat`"], re.MULTILINE)
    assert set(re.findall(r"`(\w+)`", row)) == set(importlib.import_module(f"csr_attention.compat.{library}").__all__)


def test_every_script_is_listed():
    paths = [*ROOT.glob("scripts/*.sh"), *ROOT.glob("scripts/*.py"), *ROOT.glob("scripts/examples/*.py")]
    listed = re.findall(r"scripts/(?:examples/)?([\w.]+)", SECTIONS["Commands"])
    assert set(listed) == {path.name for path in paths} - {"__init__.py"}


@pytest.mark.parametrize("page", sorted(ROOT.glob("docs/*.md")), ids=lambda page: page.name)
def test_links_to_headings_resolve(page):
    for file, anchor in re.findall(r"\]\(([\w./]*)#([\w-]+)\)", page.read_text("utf-8")):
        headings = re.findall(r"^#+ (.*)", (page.parent / file if file else page).read_text("utf-8"), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
