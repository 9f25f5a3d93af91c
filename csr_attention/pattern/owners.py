"""Finds a live `Pattern` from its own index tensors, which are all that a compiled graph passes to an operator.

An address is proof here, as it is not for raw tensors: a pattern owns its memory, so while it lives nothing else can
lie there, and nothing refills it.
"""

import weakref
from collections.abc import Hashable
from typing import Any

from torch import Tensor

_patterns: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


def register(pattern: Any, offset: Tensor, columns: Tensor, num_keys: int) -> None:
    _patterns[_place(offset), _place(columns), num_keys] = pattern


def owner_of(offset: Tensor, columns: Tensor, num_keys: int) -> Any:
    """The pattern whose indices these are, or None."""
    return _patterns.get((_place(offset), _place(columns), num_keys))


def _place(tensor: Tensor) -> Hashable:
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.dtype, tensor.is_contiguous()
