"""Runs the Python blocks of each page of the manual, top to bottom in one namespace."""

import re
import runpy
import textwrap
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"^[ \t]*```python\n(.*?)^[ \t]*```", re.MULTILINE | re.DOTALL)
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(page.read_text("utf-8"))
]
EXTRAS = ("matplotlib", "scipy", "torch_geometric", "transformers")


def script_of(page):
    """The page's code, with blank lines for the rest, so that a traceback gives the page's line numbers."""
    text, script = page.read_text("utf-8"), ""
    for block in BLOCK.finditer(text):
        script += "\n" * (text.count("\n", 0, block.start(1)) - script.count("\n")) + textwrap.dedent(block[1])
    return script


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(script_of(page), "utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("MPLBACKEND", "Agg")
    try:
        runpy.run_path(str(script), run_name="__main__")
    except ImportError as error:
        missing = getattr(error.__cause__, "name", None) or error.name or ""
        if missing.partition(".")[0] not in EXTRAS:
            raise
        pytest.skip(f"needs {missing}")
    finally:
        torch.compiler.reset()  # what a page compiled would count towards other tests' limits
