"""Finds a live `Pattern` from its own index tensors, which are all that a compiled graph passes to an operator.

An address is proof here, as it is not for raw tensors: a pattern owns its memory, so while it lives nothing else can
lie there, and nothing refills it. A compact pattern is found by its runs' `offset` and `starts`, by its spelled-out
indices, and by the copies of those that a graph gets.
"""

import weakref
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

_patterns: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()
_copies: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = weakref.WeakKeyDictionary()


def register(pattern: Any, offset: Tensor, columns: Tensor, num_keys: int) -> None:
    _patterns[place(offset), place(columns), num_keys] = pattern


def owner_of(offset: Tensor, columns: Tensor, num_keys: int) -> Any:
    """The pattern whose indices these are, or None."""
    found = _patterns.get((place(offset), place(columns), num_keys))
    if found is None and (found := _copies.get(columns.untyped_storage())) is not _copies.get(offset.untyped_storage()):
        return None
    return found


def copy_for(pattern: Any, indices: Tensor) -> Tensor:
    """A copy that stands for `pattern`, and keeps it alive, for as long as its memory lives."""
    copy = indices.clone()
    _copies[copy.untyped_storage()] = pattern
    return copy


def place(tensor: Tensor) -> Hashable:
    return tensor.device, tensor.data_ptr(), tensor.shape, tensor.dtype, tensor.is_contiguous()
