"""Keeps the work that depends on a layout's contents out of compiled graphs, and out of dispatch modes' sight."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

from ..runtime.private import is_traced, unobserved

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def eager(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """As `torch.compiler.disable`, but without importing the compiler for those who never use it."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call


def bookkeeping(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For looking up, checking and planning: `eager`, and hidden from the caller's modes.

    A tracer still sees what is read from the arguments, or it would take this call's verdict for a constant.
    """

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if any(isinstance(arg, torch.Tensor) and is_traced(arg) for arg in args):
            return function(*args, **kwargs)
        with unobserved():
            return function(*args, **kwargs)

    return eager(call)
