"""The set-up behind quickstart.sh, test.sh and .ci/run."""

import configparser
import os
import subprocess
import sys
from pathlib import Path

import install
import pytest
from install import Package
from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parents[2]
ABSENT = Package("csr-attention-absent", "1.2.3")


@pytest.fixture
def commands(monkeypatch):
    """What would have been run."""
    calls = []
    monkeypatch.setattr(install.subprocess, "call", lambda command, **_: calls.append(command[1:]))
    monkeypatch.setattr(install, "in_environment", lambda: True)
    monkeypatch.setattr(install, "OLDEST_PYTHON", (3,))
    return calls


def test_only_what_is_missing_is_installed_at_its_tested_version(commands):
    present = [Package("pytest", "99", "8"), Package("by-another-name", "1", "1", module="torch")]
    install.provide(present)
    assert commands == []
    install.provide([*present, ABSENT])
    assert commands == [["-m", "pip", "install", "--quiet", "csr-attention-absent==1.2.3"]]


def test_versions_compare_as_numbers(monkeypatch):
    for version, is_lacking in [("2.9.1", True), ("2.11.0+cu130", False), ("2.11", False), ("10.0.0.post1", False)]:
        monkeypatch.setattr(Package, "installed_version", lambda _, version=version: version)
        assert bool(install.lacking([Package("torch", "2.13.0", "2.11")])) == is_lacking


def test_a_users_own_environment_is_never_upgraded(commands, monkeypatch, tmp_path):
    monkeypatch.setattr(install, "VENV", tmp_path)
    with pytest.raises(SystemExit, match="pytest is too old.*pip install pytest==999.0"):
        install.provide([Package("pytest", "999.0", "999")])
    assert commands == []


def test_the_system_python_is_left_alone(commands, monkeypatch):
    monkeypatch.setattr(install, "in_environment", lambda: False)
    monkeypatch.setattr(install, "restart_in_venv", lambda: sys.exit("restarted"))
    with pytest.raises(SystemExit, match="restarted"):
        install.provide([ABSENT])
    assert commands == [["-m", "venv", "--system-site-packages", install.VENV]]


@pytest.mark.parametrize(
    ("job", "cuda", "names"),
    [
        ("run", None, []),
        ("run", "12", ["cupy-cuda12x", "cuda-bindings"]),
        ("test", "13", ["cupy-cuda13x", "cuda-bindings"]),
        ("ci", None, ["cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime"]),
    ],
)
def test_cuda_packages_follow_the_build_of_torch(job, cuda, names):
    assert [package.name for package in install.cuda_packages(job, cuda)] == names


@pytest.mark.parametrize("cuda", ["12", "13"])
def test_tested_versions_satisfy_setup_cfg(cuda):
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    extras = config["options.extras_require"]
    lists = [config["options"]["install_requires"], *(extras[e] for e in extras if not e.startswith("cuda"))]
    declared = {r.name: r for r in map(Requirement, "\n".join([*lists, extras[f"cuda{cuda}"]]).split())}
    packages = [*install.python_packages("ci", has_gpu=True), *install.cuda_packages("ci", cuda)]
    shared = [package for package in packages if package.name in declared]
    assert {"torch", "numpy", f"cupy-cuda{cuda}x"} <= {package.name for package in shared}
    assert [p.name for p in shared if p.tested not in declared[p.name].specifier] == []


@pytest.mark.parametrize(
    ("script", "job", "module"), [("quickstart.sh", "run", "csr_attention"), ("test.sh", "test", "pytest")]
)
def test_commands_set_up_then_pass_on_their_arguments_and_status(script, job, module, tmp_path):
    python = tmp_path / "a python"
    python.write_text('#!/bin/sh\nif [ "$1" = -m ]; then printf "%s\\n" "$@"; exit 7; fi\necho "$2" >&2\necho "$0"\n')
    python.chmod(0o755)
    command, env = [ROOT / "scripts" / script, "-k", "two words"], {**os.environ, "PYTHON": str(python)}
    done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout.splitlines()) == (7, ["-m", module, "-k", "two words"])
    assert done.stderr.splitlines()[-1] == job
