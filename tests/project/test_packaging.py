"""The sdist, and the wheel that is built from it."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
FOLDERS = ("csr_attention", "kernels", "docs", "scripts", "tests")
FILES = ("MANIFEST.in", "README.md", "pyproject.toml", "setup.cfg")


def files_in(root, *folders):
    return {
        path.relative_to(root).as_posix() for name in folders for path in (root / name).rglob("*") if path.is_file()
    }


def build(kind, source):
    code = f"from setuptools import build_meta; build_meta.build_{kind}('dist')"
    subprocess.run([sys.executable, "-c", code], cwd=source, check=True, capture_output=True)
    (built,) = source.glob("dist/*")
    return built


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    pytest.importorskip("setuptools", minversion="70.1")
    source = tmp_path_factory.mktemp("source")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in FILES:
        shutil.copy(ROOT / file, source)
    return source


@pytest.fixture(scope="module")
def sdist(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    shutil.unpack_archive(build("sdist", source), folder, filter="data")
    (unpacked,) = folder.iterdir()
    return unpacked


def test_kernels_is_not_a_package_that_could_shadow_another():
    assert not list((ROOT / "kernels").glob("*.py"))


def test_the_sdist_holds_all_that_the_tests_need(source, sdist):
    assert files_in(sdist, *FOLDERS) == files_in(source, *FOLDERS)
    assert all((sdist / file).exists() for file in FILES)


def test_a_wheel_holds_every_source_and_works_outside_the_checkout(source, sdist, tmp_path):
    site = tmp_path / "site"
    with zipfile.ZipFile(build("wheel", sdist)) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
        wheel.extractall(site)
    kernels = {f"csr_attention/{name}" for name in files_in(source, "kernels")}
    assert packed == files_in(source, "csr_attention") | kernels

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
