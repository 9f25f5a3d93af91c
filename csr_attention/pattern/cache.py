"""Turns raw `offset, columns` into a `Pattern`, remembering it for as long as both tensors live unchanged."""

import threading
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from .checks import check_layout
from .core import Pattern

CAPACITY = 256
"""Beyond this many patterns the oldest is forgotten, so a data set of small graphs does not pile up plans."""


class _Entry(NamedTuple):
    pattern: Pattern
    state: tuple[int, int, int]  # both version counters and the number of keys
    owners: tuple[weakref.ref[Tensor], ...]  # their callbacks drop the entry


_entries: dict[Hashable, _Entry] = {}
_lock = threading.RLock()


def cached_pattern(offset: Tensor, columns: Tensor, num_keys: int) -> Pattern:
    """The pattern for these tensors. Fresh views of the same memory, such as `offset[None, None]`, find it too."""
    offset, columns = torch.func.debug_unwrap(offset), torch.func.debug_unwrap(columns)
    if (pattern := known_pattern(offset, columns, num_keys)) is not None:
        return pattern
    pattern = uncached_pattern(offset, columns, num_keys)
    if not _has_versions(offset, columns):
        return pattern

    key, state = (_identity(offset), _identity(columns)), (offset._version, columns._version, num_keys)
    forget = _entries.pop  # bound now, since module globals may be gone when a tensor dies at exit
    owners = tuple(weakref.ref(_owner(t), lambda _: forget(key, None)) for t in (offset, columns))
    with _lock:
        _entries[key] = _Entry(pattern, state, owners)
        for oldest in list(_entries)[:-CAPACITY]:
            _entries.pop(oldest, None)
    return pattern


def known_pattern(offset: Tensor, columns: Tensor, num_keys: int) -> Pattern | None:
    """What `cached_pattern` would return, if that needs no work."""
    entry = _entries.get((_identity(offset), _identity(columns))) if _has_versions(offset, columns) else None
    if entry is None or entry.state != (offset._version, columns._version, num_keys):
        return None
    return entry.pattern if offset.is_cuda or _holds(entry.pattern, offset, columns) else None


def uncached_pattern(offset: Tensor, columns: Tensor, num_keys: int) -> Pattern:
    """A new pattern, in which heads or batch elements that `expand` made are shared."""
    return Pattern(*_shared(offset, columns), num_keys)


def _shared(offset: Tensor, columns: Tensor) -> tuple[Tensor, Tensor]:
    offset, columns = check_layout(offset, columns)
    for dim in (0, 1):
        if offset.shape[dim] > 1 and offset.stride(dim) == columns.stride(dim) == 0:
            offset, columns = offset.narrow(dim, 0, 1), columns.narrow(dim, 0, 1)
    return offset, columns


def _has_versions(offset: Tensor, columns: Tensor) -> bool:
    """Without a version counter, changes cannot be seen."""
    return not (offset.is_inference() or columns.is_inference())


def _owner(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def _identity(tensor: Tensor) -> Hashable:
    return id(_owner(tensor)), tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _holds(pattern: Pattern, offset: Tensor, columns: Tensor) -> bool:
    """Whether the contents still match: NumPy and `.data` write without touching the version counter."""
    offset, columns = _shared(offset, columns)
    if not torch.equal(offset, pattern.offset):
        return False
    return torch.equal(columns, pattern.columns) or not ((columns != pattern.columns) & pattern.listed).any()
