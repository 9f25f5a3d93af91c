"""Installs what a job lacks, at tested versions, and prints the path of the Python to run the job with.

Packages go into the active virtual or conda environment. Without one they go into `.venv`, which also sees the
system's packages. When nothing is missing, nothing is written or downloaded. Only the standard library is used here.
"""

import argparse
import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

VENV = Path(__file__).resolve().parents[1] / ".venv"
VENV_PYTHON = VENV / "bin" / "python"
JOBS = ("run", "test", "ci")
OLDEST_PYTHON = (3, 11)


class Package(NamedTuple):
    name: str
    tested: str
    oldest: str = "0"
    module: str | None = None  # where other distributions, such as conda's, supply the same module

    def installed_version(self) -> str | None:
        try:
            return importlib.metadata.version(self.name)
        except importlib.metadata.PackageNotFoundError:
            return self.tested if self.module and importlib.util.find_spec(self.module) else None


def python_packages(job: str, *, has_gpu: bool) -> list[Package]:
    """Each job needs what the one before it does, and more."""
    added = {
        "run": [
            Package("torch", "2.11.0" if has_gpu else "2.13.0", "2.8"),
            Package("numpy", "2.4.6", "1.26"),
            Package("scipy", "1.17.1", "1.15"),
            Package("matplotlib", "3.11.2", "3.8"),
        ],
        "test": [
            Package("pytest", "9.0.3", "8"),
            Package("pytest-xdist", "3.9.0"),
            Package("torch-geometric", "2.8.1", "2.8"),
            Package("transformers", "5.17.0", "5.17"),
        ],
        "ci": [Package("ruff", "0.17.8", "0.17"), Package("mypy", "2.5.0", "2.5")],
    }
    return [package for earlier in JOBS[: JOBS.index(job) + 1] for package in added[earlier]]


def cuda_packages(job: str, cuda: str | None) -> list[Package]:
    """For the major version of CUDA on which torch reaches a GPU, if any. Such a torch brings NVIDIA's libraries."""
    bindings = Package("cuda-bindings", "12.9.11" if cuda == "12" else "13.0.3", "12.8")
    if cuda is not None:
        return [Package(f"cupy-cuda{cuda}x", "14.2.0", "14.2", module="cupy"), bindings]
    if job == "ci":  # the kernels are compiled even where they cannot run
        return [bindings, Package("nvidia-cuda-nvrtc", "13.0.88"), Package("nvidia-cuda-runtime", "13.0.96")]
    return []


def lacking(packages: list[Package]) -> list[Package]:
    """Those that are absent or too old."""

    def numbers(version: str) -> list[int]:
        return [int(part) for part in re.findall(r"\d+", version)]

    return [p for p in packages if (found := p.installed_version()) is None or numbers(found) < numbers(p.oldest)]


def provide(packages: list[Package]) -> None:
    missing = lacking(packages)
    if not missing:
        return
    if sys.version_info < OLDEST_PYTHON:
        sys.exit("error: the tested packages need Python 3.11 or newer; name one with PYTHON=python3.11")
    if not in_environment():
        if subprocess.call([sys.executable, "-m", "venv", "--system-site-packages", VENV], stdout=sys.stderr):
            shutil.rmtree(VENV, ignore_errors=True)
            sys.exit(f"error: could not create {VENV}; on Debian and Ubuntu, install python3-venv")
        restart_in_venv()
    pins = [f"{package.name}=={package.tested}" for package in missing]
    too_old = [package.name for package in missing if package.installed_version()]
    if too_old and Path(sys.prefix).resolve() != VENV.resolve():
        sys.exit(
            f"error: your environment's {', '.join(too_old)} is too old. Either leave the environment and run this "
            f"again, or upgrade: {sys.executable} -m pip install {' '.join(pins)}"
        )
    print(f"Installing {', '.join(pins)} into {sys.prefix}", file=sys.stderr)
    if subprocess.call([sys.executable, "-m", "pip", "install", "--quiet", *pins], stdout=sys.stderr):
        sys.exit(f"error: pip could not install {', '.join(pins)}; see its message above")


def in_environment() -> bool:
    return sys.prefix != sys.base_prefix or Path(sys.prefix, "conda-meta").is_dir()


def restart_in_venv() -> None:
    os.execv(VENV_PYTHON, [str(VENV_PYTHON), *sys.argv])


def machine_has_gpu() -> bool:
    return bool(shutil.which("nvidia-smi")) and not subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode


def usable_cuda() -> str | None:
    """Asks a new process, since torch may have been installed a moment ago."""
    question = "import torch; print(torch.version.cuda if torch.cuda.is_available() else '')"
    answer = subprocess.run([sys.executable, "-c", question], stdout=subprocess.PIPE, text=True).stdout.strip()
    if not answer:
        print("This torch cannot use the GPU, so the CPU will run. Install a build for your driver.", file=sys.stderr)
    return answer.split(".")[0] or None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=JOBS)
    job = parser.parse_args().job
    if not in_environment() and VENV_PYTHON.exists():
        restart_in_venv()
    has_gpu = machine_has_gpu()
    provide(python_packages(job, has_gpu=has_gpu))
    provide(cuda_packages(job, usable_cuda() if has_gpu else None))
    print(sys.executable)


if __name__ == "__main__":
    main()
