"""Finds out whether a rule's result is computed from its batch or head argument.

Trying other values instead could index past the end of a captured tensor, which on a GPU ends the process.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..runtime.private import without_subclasses


def depends_on(argument: int, rule: Callable[..., Any], point: Iterable[Tensor]) -> bool:
    """Whether `rule(*point)`, on scalars, uses the value of the argument at this position."""
    marked = [value.as_subclass(_Marked) if place == argument else value for place, value in enumerate(point)]
    return isinstance(rule(*marked), _Marked)


class _Marked(Tensor):
    """Whatever is computed from such a tensor's values is one too."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name.startswith("new_") or name.endswith("_like") or (name == "__getitem__" and _has_no_choice(*args)):
            with without_subclasses():
                return torch.as_tensor(func(*args, **kwargs or {})).as_subclass(Tensor)
        return super().__torch_function__(func, types, args, kwargs)


def _has_no_choice(table: Tensor, index: Any) -> bool:
    """Whether marked indices pick only along dimensions of size 1, as in a table made for a batch of one."""
    index = index if isinstance(index, tuple) else (index,)
    if isinstance(table, _Marked) or any(part is None or part is Ellipsis for part in index):
        return False
    return all(size == 1 for size, part in zip(table.shape, index) if isinstance(part, _Marked))
