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


class Shift(NamedTuple):
    step: int  # by which keys move on
    fixed: int  # but for those before this one, such as global tokens


class Survey:
    """Of one head of a pattern. An item is what its storage holds: an entry or a run."""

    def __init__(self, storage: Storage, batch: int, head: int, line_lengths: Tensor) -> None:
        offset, *self._bounds = (tensor[batch, head] for tensor in storage.tensors())
        self._offset, self._height = _on_host(offset), storage.height
        _, _, self.num_rows, self.num_keys = storage.shape
        self._line_lengths = _on_host(line_lengths[batch, head])

    def row_lengths(self, rows: range) -> Integers:
        return self._line_lengths[np.arange(rows.start, rows.stop) // self._height]

    def items(self, rows: range) -> range:
        offset = self._offset_of(rows)
        return range(offset[0], offset[-1])

    def shift(self, rows: range, distance: int) -> Shift | None:
        """How the rows that lie `distance` below repeat these, if they do."""
        later = range(rows.start + distance, rows.stop + distance)
        if not rows or later.stop > self.num_rows or distance % self._height:
            return None
        if np.ptp(self._offset_of(later) - self._offset_of(rows)) or not self.items(rows):
            return None
        bounds = self._bounds_of(rows)
        steps = self._bounds_of(later) - bounds
        step, stays = int(steps.max()), ~steps.any(0)
        fixed = int(bounds[-1, stays].max()) + (len(bounds) == 1) if stays.any() else 0
        return Shift(step, fixed) if step > 0 and (steps == step * (bounds[0] >= fixed)).all() else None

    def diagonals(self, rows: range, span: range) -> range | None:
        """If runs list just the cells of these rows and keys that lie between two diagonals, their column less row."""
        if len(self._bounds) == 1 or self._height > 1 or (np.diff(self._offset_of(rows)) != 1).any():
            return None
        found, row = self._bounds_of(rows) - span.start, np.arange(len(rows))
        first, stop = int(found[0, -1] - row[-1]), int(found[1, 0])
        is_band = np.array_equal(found.clip(0, len(span)), np.add.outer([first, stop], row).clip(0, len(span)))
        return range(first, stop) if is_band else None

    def occupancy(self, strips: Sequence[range]) -> Occupancy:
        """For consecutive strips, which list some key."""
        rows = range(strips[0].start, strips[-1].stop)
        items, bounds = self.items(rows), self._bounds_of(rows)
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
        cells = np.repeat(np.arange(len(rows)) * self.num_keys, self.row_lengths(rows))
        cells += self._bounds_of(rows)[0]
        return not (np.diff(cells) > 0).all() and not np.diff(np.sort(cells)).all()

    def _bounds_of(self, rows: range) -> Integers:
        """`[1, items]` for the keys of entries, or `[2, items]` for the starts and stops of runs."""
        items = self.items(rows)
        return np.stack([tensor[items.start : items.stop].cpu().numpy() for tensor in self._bounds], dtype=np.int64)

    def _offset_of(self, rows: range) -> Integers:
        return self._offset[rows.start // self._height : (rows.stop - 1) // self._height + 2]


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
