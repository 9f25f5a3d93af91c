"""A chunk as a rectangle of cells, `[R, K]`: each cell's row, key and entry.

Tensors are `[B, H, R, D]` for rows and `[B, H, R, K]` for cells. For keys they are `[B, Hkv, G, K, D]`, where each of
`G` groups of consecutive rows has its own: there is one in a panel, one for each copy in a stack, and `R` in a table.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...pattern.storage.protocol import Storage
from ..sums import add_at
from .costs import Costs, slides
from .plan import Panel, Table


class Cells(Protocol):
    rows: slice | Tensor
    """For indexing."""
    groups: int
    slide: range | None
    """Each group's first key, if their keys are slices that mostly overlap."""

    @property
    def positions(self) -> tuple[Tensor, Tensor]:
        """The numbers of the rows, `[G, R / G, 1]`, and of the keys, `[G, 1, K]`."""

    @property
    def shade(self) -> Tensor | None:
        """Broadcasts to `[G, R / G, K]`: 0 for an entry and -inf for any other cell. None if there is no other."""

    @property
    def places(self) -> Tensor:
        """`[R, K]`: each entry's slot in its head, and some slot for any other cell."""

    def keys_of(self, dense: Tensor) -> Tensor:
        """The chunk's part of `[B, Hkv, N, D]`."""

    def add_to_keys(self, dense: Tensor, keys: Tensor) -> None:
        """The reverse of `keys_of`."""


class Lines:
    """One head of a storage. Its lines' entries are numbered in order, a line that several rows share only once."""

    def __init__(self, storage: Storage, batch: int, head: int) -> None:
        self.offset, self.starts, *stops = (tensor[batch, head] for tensor in storage.tensors())
        self.stops = stops[0] if stops else None  # an entry is a run of one key
        self.height = storage.height

    @cached_property
    def before(self) -> Tensor:
        """The number of each run's first entry."""
        assert self.stops is not None
        return pad((self.stops - self.starts).cumsum(0), (1, 0))

    def first_number(self, lines: Tensor) -> Tensor:
        return self.offset[lines].long() if self.stops is None else self.before[self.offset[lines]]

    def keys(self, numbers: Tensor) -> Tensor:
        if self.stops is None:
            return self.starts[numbers].long()
        runs = torch.searchsorted(self.before, numbers, right=True) - 1
        return numbers - self.before[runs] + self.starts[runs]

    def places(self, rows: Tensor, numbers: Tensor) -> Tensor:
        if self.height == 1:
            return numbers
        first, stop = self.first_number(rows // self.height), self.first_number(rows // self.height + 1)
        return numbers + first * (self.height - 1) + rows % self.height * (stop - first)


class PanelCells:
    groups = 1
    slide: range | None = None

    def __init__(self, panel: Panel, lines: Lines) -> None:
        self.rows: slice | Tensor = slice(panel.rows.start, panel.rows.stop)
        self._panel, self._lines, self._device = panel, lines, lines.offset.device
        self._items = slice(panel.items.start, panel.items.stop)

    @cached_property
    def row_numbers(self) -> Tensor:
        return self._arange(self._panel.rows)[:, None]

    @cached_property
    def key_numbers(self) -> Tensor:
        _, _, span, width, jumps, *_ = self._panel
        if jumps is None:
            return self._arange(span)
        return self._arange(range(width)) + jumps[1].repeat_interleave(jumps[0], output_size=width)

    @property
    def positions(self) -> tuple[Tensor, Tensor]:
        return self.row_numbers[None], self.key_numbers[None, None]

    @cached_property
    def shade(self) -> Tensor | None:
        if self._panel.is_full:
            return None
        if (diagonals := self._panel.diagonals) is not None:
            shape = len(self._panel.rows), self._panel.width
            hidden = self._lines.offset.new_full(shape, -torch.inf, dtype=torch.float32)
            return hidden.triu(diagonals.stop).add_(hidden.tril_(diagonals.start - 1))
        if self._lines.stops is None:
            return self._at_entries(-torch.inf, self._lines.starts.new_zeros((), dtype=torch.float32))
        return self._along_runs(self._lines.starts.new_ones((), dtype=torch.float32)).reciprocal_().neg_().add_(1)

    @cached_property
    def places(self) -> Tensor:
        lines = self._lines
        if lines.stops is None:
            return self._at_entries(0, self._arange(self._panel.items))
        numbers = self._along_runs(lines.before[self._items] - lines.starts[self._items]) + self.key_numbers
        places = lines.places(self.row_numbers, numbers)
        return places if self.shade is None else places.masked_fill_(self.shade != 0, 0)

    def keys_of(self, dense: Tensor) -> Tensor:
        span = self._panel.span
        if self._panel.jumps is None:
            return dense.narrow(2, span.start, len(span)).unsqueeze(2)
        return _gathered(dense, self.positions[1])

    def add_to_keys(self, dense: Tensor, keys: Tensor) -> None:
        if self._panel.jumps is None:
            self.keys_of(dense).add_(keys)
        else:
            dense.index_add_(2, self.key_numbers, keys.squeeze(2))

    @cached_property
    def _own_lines(self) -> range:
        rows, height = self._panel.rows, self._lines.height
        return range(rows.start // height, (rows.stop - 1) // height + 1)

    @cached_property
    def _line_starts(self) -> Tensor:
        """For each item, where its line begins among the cells. A line has one more than the panel has keys."""
        lines, pitch = self._own_lines, self._panel.width + 1
        counts = self._lines.offset[lines.start : lines.stop + 1].diff()
        return torch.repeat_interleave(counts, output_size=len(self._panel.items)).mul_(pitch)

    def _at_entries(self, elsewhere: float, values: Tensor) -> Tensor:
        """`[R, K]`, with each entry's value in its cell. Those of other panels land in the spare column."""
        rows, _, span, width, jumps, *_ = self._panel
        columns = self._lines.starts[self._items] - span.start
        if self._panel.is_piece:
            columns.masked_fill_((columns < 0) | (columns >= len(span)), len(span))
        if jumps is not None:
            lookup = columns.new_empty(len(span) + 1)
            lookup[self.key_numbers - span.start], lookup[-1] = self._arange(range(width)).int(), width
            columns = lookup.index_select(0, columns)
        cells = values.new_full((len(rows), width + 1), elsewhere)
        cells.view(-1).scatter_(0, columns.add_(self._line_starts).long(), values.expand(len(columns)))
        return cells[:, :width]

    def _along_runs(self, values: Tensor) -> Tensor:
        """`[R, K]`, or `[1, K]` for one line, with each run's value in its cells and 0 elsewhere."""
        lines, own, (_, items, span, width, jumps, *_) = self._lines, self._own_lines, self._panel
        assert lines.stops is not None
        steps = values.new_zeros(len(own), width + 1)
        for bounds, sign in ((lines.starts[self._items], 1), (lines.stops[self._items], -1)):
            if jumps is None:
                columns = (bounds - span.start).clamp_(0, width)
            else:
                columns = torch.searchsorted(self.key_numbers, bounds.long())
            steps.view(-1).index_add_(0, columns + self._line_starts, values.expand(len(items)), alpha=sign)
        cells = steps.cumsum_(1)[:, :width]
        if len(own) in (1, len(self._panel.rows)):
            return cells
        return cells.index_select(0, self.row_numbers[:, 0] // lines.height - own.start)

    def _arange(self, numbers: range) -> Tensor:
        return torch.arange(numbers.start, numbers.stop, device=self._device)


class StackCells:
    """Some consecutive copies of a panel, whose cells are worked out once."""

    def __init__(self, panel: Panel, first: PanelCells, copies: range) -> None:
        start, height = panel.rows.start, len(panel.rows)
        self.rows: slice | Tensor = slice(start + copies.start * height, start + copies.stop * height)
        self.groups, self.shade = len(copies), first.shade
        self._panel, self._first, self._copies = panel, first, copies
        step, span = panel.shift.step, panel.span
        self._firsts = range(span.start + copies.start * step, span.start + copies.stop * step, step)
        self.slide = self._firsts if slides(len(copies), panel.width, panel.slice_step) else None

    @cached_property
    def positions(self) -> tuple[Tensor, Tensor]:
        (rows, keys), (step, fixed) = self._first.positions, self._panel.shift
        return self._repeated(rows, len(self._panel.rows)), self._repeated(keys, step * (keys >= fixed))

    @cached_property
    def places(self) -> Tensor:
        return self._repeated(self._first.places, self._panel.slot_step).flatten(0, 1)

    def keys_of(self, dense: Tensor) -> Tensor:
        if not self._panel.slice_step:
            return _gathered(dense, self.positions[1])
        firsts, width = self._firsts, self._panel.width
        return dense[:, :, firsts[0] : firsts[-1] + width].unfold(2, width, firsts.step).mT

    def add_to_keys(self, dense: Tensor, keys: Tensor) -> None:
        if not self._panel.slice_step:
            add_at(dense, 2, self.positions[1].flatten(), keys.flatten(2, 3))
            return
        own, apart = self.keys_of(dense), -(-self._panel.width // self._panel.shift.step)
        for first in range(min(apart, self.groups)):  # copies that do not overlap go together
            own[:, :, first::apart].add_(keys[:, :, first::apart])

    def _repeated(self, numbers: Tensor, step: int | Tensor) -> Tensor:
        return (
            numbers + torch.arange(self._copies.start, self._copies.stop, device=numbers.device)[:, None, None] * step
        )


class TableCells:
    slide: range | None = None

    def __init__(self, table: Table, lines: Lines) -> None:
        self.rows: slice | Tensor = table.rows
        self.groups, self.row_numbers, self._lines = len(table.rows), table.rows[:, None], lines
        own = self.row_numbers // lines.height
        columns = torch.arange(table.skipped, table.skipped + table.width, device=own.device)
        numbers, last = lines.first_number(own) + columns, lines.first_number(own + 1) - 1
        self.shade = torch.zeros_like(numbers, dtype=torch.float32).masked_fill_(numbers > last, -torch.inf)[:, None]
        self._numbers = torch.minimum(numbers, last)
        self.key_numbers = lines.keys(self._numbers)
        self.positions = self.row_numbers[:, None], self.key_numbers[:, None]

    @cached_property
    def places(self) -> Tensor:
        return self._lines.places(self.row_numbers, self._numbers)

    def keys_of(self, dense: Tensor) -> Tensor:
        return _gathered(dense, self.positions[1])

    def add_to_keys(self, dense: Tensor, keys: Tensor) -> None:
        add_at(dense, 2, self.key_numbers.flatten(), keys.flatten(2, 3))


def cells_of(chunk: Panel | Table, lines: Lines, costs: Costs) -> Iterator[Cells]:
    if isinstance(chunk, Table):
        yield TableCells(chunk, lines)
    elif chunk.copies == 1:
        yield PanelCells(chunk, lines)
    else:
        first, most = PanelCells(chunk, lines), costs.most_copies(len(chunk.rows), chunk.width, chunk.slice_step)
        yield from (StackCells(chunk, first, range(chunk.copies)[n : n + most]) for n in range(0, chunk.copies, most))


def _gathered(dense: Tensor, keys: Tensor) -> Tensor:
    return dense.index_select(2, keys.flatten()).unflatten(2, (len(keys), -1))
