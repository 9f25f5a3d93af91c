import configparser
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def test_setup_cfg_lists_every_package():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    found = {".".join(file.parent.relative_to(ROOT).parts) for file in (ROOT / "csr_attention").rglob("*.py")}
    assert set(config["options"]["packages"].split()) == found | {"csr_attention.kernels"}


def test_kernels_is_not_a_package_that_could_shadow_another():
    assert not list((ROOT / "kernels").glob("*.py"))


def test_a_wheel_holds_every_source_and_works_outside_the_checkout(tmp_path):
    pytest.importorskip("setuptools", minversion="70.1")
    source, site = tmp_path / "source", tmp_path / "site"
    for folder in ("csr_attention", "kernels"):
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {str(f.relative_to(source)) for f in source.rglob("*") if f.is_file()}
    for file in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(*source.glob("dist/*.whl")) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(site)
    assert packed == {f"csr_attention/{name}" if name.startswith("kernels/") else name for name in expected}

    use = """
import torch, csr_attention
from csr_attention.runtime.compiler import SOURCES
ones = torch.ones(1, 1, 2, 4)
print(SOURCES)
print(csr_attention.sparse_attention(ones, ones, ones, csr_attention.patterns.causal(2)).sum().item())
"""
    env = {**os.environ, "PYTHONPATH": str(site)}
    done = subprocess.run([sys.executable, "-c", use], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stdout.splitlines() == [str(site.resolve() / "csr_attention" / "kernels"), "8.0"], done.stderr
