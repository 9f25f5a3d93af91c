"""Which keys some rows of a pattern list, found on the host for one band of rows at a time."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ...pattern.storage.protocol import Storage

Integers = NDArray[np.int64]

_SORT_COST = 8
"""Sorting a number costs as much as passing over this many keys."""


class Occupancy(NamedTuple):
    """Ascending stretches of keys, of which a strip of rows lists either all or none."""

    starts: Integers
    lengths: Integers
    is_listed: NDArray[np.bool_]  # [strips, stretches]


class Survey:
    """Of one head of a pattern. An item is what its storage holds: an entry or a run."""

    def __init__(self, storage: Storage, batch: int, head: int, line_lengths: Tensor) -> None:
        offset, *self._bounds = (tensor[batch, head] for tensor in storage.tensors())
        self._offset, self._height, self._num_keys = _on_host(offset), storage.height, storage.shape[3]
        self._line_lengths = _on_host(line_lengths[batch, head])

    def row_lengths(self, rows: range) -> Integers:
        return self._line_lengths[np.arange(rows.start, rows.stop) // self._height]

    def items(self, rows: range) -> range:
        return range(self._offset[rows.start // self._height], self._offset[(rows.stop - 1) // self._height + 1])

    def occupancy(self, strips: Sequence[range]) -> Occupancy:
        """For consecutive strips, which list some key."""
        items = self.items(range(strips[0].start, strips[-1].stop))
        bounds = np.stack([_on_host(tensor[items.start : items.stop]) for tensor in self._bounds])
        keys, numbers = _numbered(bounds)
        is_listed = np.zeros((len(strips), len(keys)), dtype=bool)
        for marks, own in zip(is_listed, map(self.items, strips)):
            first, *stops = numbers[:, own.start - items.start : own.stop - items.start]
            if stops:
                marks[:] = (np.bincount(first, None, len(keys)) - np.bincount(stops[0], None, len(keys))).cumsum()
            else:
                marks[first] = True
        lengths = np.ones_like(keys) if len(bounds) == 1 else np.diff(keys, append=keys[-1])
        return Occupancy(keys, lengths, is_listed)

    def has_repeats(self, rows: range) -> bool:
        if len(self._bounds) > 1:  # runs never overlap
            return False
        items = self.items(rows)
        cells = np.repeat(np.arange(len(rows)) * self._num_keys, self.row_lengths(rows))
        cells += _on_host(self._bounds[0][items.start : items.stop])
        return not (np.diff(cells) > 0).all() and not np.diff(np.sort(cells)).all()


def _numbered(values: Integers) -> tuple[Integers, Integers]:
    """Ascending keys that include all of `values`, and the place of each value among them."""
    least, most = values.min(), values.max()
    if most - least < 2 * values.size:
        return np.arange(least, most + 1), values - least
    if most - least < _SORT_COST * values.size:
        is_used = np.zeros(most + 1 - least, dtype=bool)
        is_used[values - least] = True
        return np.flatnonzero(is_used) + least, is_used.cumsum()[values - least] - 1
    keys, places = np.unique(values, return_inverse=True)
    return keys, places.reshape(values.shape)


def _on_host(tensor: Tensor) -> Integers:
    return tensor.cpu().numpy().astype(np.int64)
