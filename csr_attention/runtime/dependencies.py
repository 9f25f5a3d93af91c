"""The optional GPU packages, imported on first use."""

import functools
import importlib
from types import ModuleType

import torch

OLDEST_CUPY = 14
CUDA_EXTRAS = ("cupy", "cuda.bindings.driver", "cuda.bindings.nvrtc", "cuda.pathfinder")


@functools.cache
def require(module: str) -> ModuleType:
    """Imports a module of CuPy or of NVIDIA's bindings, or says what to install."""
    try:
        found = importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"csr_attention needs {module} for its CUDA kernels ({error}); {_remedy()}") from error
    if module == "cupy" and int(found.__version__.split(".")[0]) < OLDEST_CUPY:
        raise ImportError(f"csr_attention needs CuPy {OLDEST_CUPY} or newer, found {found.__version__}; {_remedy()}")
    return found


@functools.cache
def missing_extra() -> str | None:
    """What to install, unless every package that the kernels need can be imported."""
    try:
        for module in CUDA_EXTRAS:
            require(module)
    except ImportError as error:
        return str(error)
    return None


def _remedy() -> str:
    major = (torch.version.cuda or "13").split(".")[0]
    return f'install the extra that brings it: pip install ".[cuda{major}]" in the csr_attention checkout'
