"""Runs the Python blocks of each page of the manual, top to bottom in one namespace."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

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
def test_page(page, tmp_path):
    """In a process of its own, since pages register things with other libraries and write files."""
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(script_of(page), "utf-8")
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "MPLBACKEND": "Agg"}
    run = subprocess.run([sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    missing = re.search(r"No module named '(\w+)", run.stderr)
    if run.returncode and missing and missing[1] in EXTRAS:
        pytest.skip(f"needs {missing[1]}")
    assert run.returncode == 0, run.stderr
