"""Tells when a function must trace as it did before, which takes far less time than tracing it.

That is certain only of a plain function that names nothing but numbers, tensors and torch's elementwise functions, and
that leaves its tensors' values to the kernels.
"""

import dis
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from types import CodeType, FunctionType, NoneType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .program import PROGRAMS_KEPT
from .recorder import Value
from .vocabulary import WORDS

_MODULES = (torch, functional, math)
_ATTRIBUTES = {*WORDS, *[name for name in dir(math) if not name.startswith("_")], "nn", "functional", "dtype"}
_FIXED = {id(each) for home in _MODULES for each in (home, *[vars(home).get(name, home) for name in _ATTRIBUTES])}
_EFFECTS = ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR", "DELETE", "IMPORT", "MAKE_FUNCTION", "PRINT")
_DESCRIPTIONS = (Tensor.dim, Tensor.numel, *[getattr(Tensor, name).__get__ for name in ("dtype", "is_cpu")])


def captures_of(function: Any) -> tuple[Hashable, list[Tensor]] | None:
    """All that a plain function's steps depend on, unless it reads its tensors itself; and those tensors."""
    if type(function) is not FunctionType or function.__kwdefaults__ or (names := _globals(function.__code__)) is None:
        return None
    values = [*map(function.__globals__.get, names, names), *(function.__defaults__ or ())]  # a builtin gives its name
    try:
        for cell in function.__closure__ or ():
            values.append(cell.cell_contents)
    except ValueError:  # a variable that is not bound yet
        return None
    facts: list[Any] = [function.__code__]
    tensors = []
    for value in values:
        kind = type(value)
        if kind is Tensor or kind is torch.nn.Parameter:
            tensors.append(value)
            facts.append((value.dtype, value.device, value.layout, value.is_nested or value.shape))
        elif kind is float:
            facts.append(value.hex())
        elif kind in (int, bool, NoneType) or id(value) in _FIXED:
            facts.append((kind, value))
        else:
            return None
    return tuple(facts), tensors


@functools.lru_cache(maxsize=PROGRAMS_KEPT)
def _globals(code: CodeType) -> Sequence[str] | None:
    """The names of those that it reads; or None if it may do more than compute its result."""
    names = []
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_GLOBAL":
            names.append(step.argval)
        elif step.opname.startswith(_EFFECTS) or (step.opcode in dis.hasname and step.argval not in _ATTRIBUTES):
            return None
    return names


class Watch(TorchFunctionMode):
    """Notices a function that computes with real tensors, or reads more of them than `captures_of` does."""

    is_disturbed = False

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (function in _DESCRIPTIONS or any(issubclass(kind, Value) for kind in types)):
            self.is_disturbed = True
        return function(*args, **kwargs or {})
