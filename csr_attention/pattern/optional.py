"""Imports the libraries that only some conversions need."""

import importlib
from types import ModuleType


def require(module: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        package = module.partition(".")[0]
        raise ImportError(f"{purpose} needs {package}; run: pip install {package}") from error
