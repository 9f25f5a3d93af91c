"""Turns raw `offset, columns` into a `Pattern`, remembering it for as long as both tensors live unchanged."""

import weakref
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from ..runtime.cache import Cache
from ..runtime.private import base_of, same_for_all_examples, unobserved, unseen, version_of
from .checks import check_layout
from .core import Pattern

CAPACITY = 256
"""Beyond this many patterns the oldest is forgotten, so a data set of small graphs does not pile up plans."""


class _Entry(NamedTuple):
    pattern: Pattern
    state: tuple[int | None, ...]  # both version counters and the number of keys
    owners: tuple[weakref.ref[Tensor], ...]  # their callbacks drop the entry


_entries: Cache[_Entry] = Cache(CAPACITY)


def known_pattern(offset: Tensor, columns: Tensor, num_keys: int) -> Pattern | None:
    """The pattern for these tensors, if any. Fresh views of the same memory, such as `offset[None]`, find it too."""
    entry = _entries.find((_identity(offset), _identity(columns)))
    if entry is None or entry.state != (version_of(offset), version_of(columns), num_keys):
        return None
    return entry.pattern if offset.is_cuda or _holds(entry.pattern, offset, columns) else None


def cached_pattern(offset: Tensor, columns: Tensor, num_keys: int) -> Pattern:
    """The known pattern, or a new one that is known from now on."""
    offset, columns = same_for_all_examples("offset", offset), same_for_all_examples("columns", columns)
    if (pattern := known_pattern(offset, columns, num_keys)) is not None:
        return pattern
    key, state = (_identity(offset), _identity(columns)), (version_of(offset), version_of(columns), num_keys)
    with unobserved():
        pattern = uncached_pattern(offset, columns, num_keys)
    if None not in state:  # without a version counter, changes cannot be seen
        forget = _entries.discard  # bound now, since module globals may be gone when a tensor dies at exit
        owners = tuple(weakref.ref(base_of(t), lambda _: forget(key)) for t in (offset, columns))
        _entries.put(key, _Entry(pattern, state, owners))
    return pattern


def uncached_pattern(offset: Tensor, columns: Tensor, num_keys: int) -> Pattern:
    """A new pattern, in which heads or batch elements that `expand` made are shared."""
    with unseen():
        return Pattern(*_shared(offset, columns), num_keys)


def _shared(offset: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    offset, columns = check_layout(offset, columns)
    for dim in (0, 1):
        if offset.shape[dim] > 1 and offset.stride(dim) == columns.stride(dim) == 0:
            offset, columns = offset.narrow(dim, 0, 1), columns.narrow(dim, 0, 1)
    return offset, columns


def _identity(tensor: Tensor) -> Hashable:
    return id(base_of(tensor)), tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _holds(pattern: Pattern, offset: Tensor, columns: Tensor) -> bool:
    """Whether the contents still match: NumPy and `.data` write without touching the version counter."""
    with unobserved():
        offset, columns = _shared(offset, columns)
        if not torch.equal(offset, pattern.offset):
            return False
        return torch.equal(columns, pattern.columns) or not ((columns != pattern.columns) & pattern.listed).any()
