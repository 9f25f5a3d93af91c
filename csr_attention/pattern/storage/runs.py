"""A pattern stored as runs of consecutive keys, which consecutive rows may share."""

import dataclasses
import functools
import math
import typing
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..checks import MAX_SIZE, Summary, listed
from ..limits import check_rows, check_total
from ..scans import prefix_sums
from .entries import Entries
from .ragged import Ragged
from .stretches import as_positions, head_numbers, index_of_rows, stretches_by_head

RUN_BYTES = 8

CPU_CHUNK = 1 << 16
"""About how many lines or runs the CPU works on at a time. Its allocator would hold on to larger temporaries."""

_WIDE_RUN = 16
"""From this length on, it is quicker to copy a line's runs to each of its rows than its entries."""


class Sizes(NamedTuple):
    summary: Summary
    num_slots: int


@dataclasses.dataclass(frozen=True, eq=False)
class Runs:
    """A `Storage` that kernels can read as it is.

    Line `l` serves the rows from `l * height` on, and holds the runs from `offset[l]` up to `offset[l + 1]`. Within a
    line `0 <= starts[r] < stops[r] <= starts[r + 1]`, and no stop exceeds `num_keys`. The slots past a head's last
    offset hold zeros. A pattern's tensors are int32 and contiguous.
    """

    offset: Tensor  # [b, h, L + 1]
    starts: Tensor  # [b, h, R]
    stops: Tensor  # [b, h, R]
    height: int
    num_rows: int
    num_keys: int
    known_sizes: Sizes | None = None  # from a builder that can count on the host
    known_width: int | None = None
    is_transpose: bool = False  # whether its pattern has an `order`
    is_band: bool = False  # whether each row has one run, whose ends mostly move by at most a key from row to row
    slides: bool = False  # whether they always do, unlike those of documents
    bounds: Summary | None = None

    @classmethod
    def of_lines(cls, starts: Ragged, stops: Ragged, height: int, num_rows: int) -> "Runs":
        last = stops.to_csr()[1]
        return cls(*starts.to_csr(), last, height, num_rows, starts.num_keys)

    @classmethod
    def of_table(cls, starts: Tensor, stops: Tensor, height: int, num_rows: int, num_keys: int, **known: Any) -> "Runs":
        """From `[b, h, L, K]` runs that are in order already. If some may be empty, `without_empty` must follow."""
        b, h, lines, count = starts.shape
        offset = torch.arange(lines + 1, dtype=torch.int32, device=starts.device).mul_(count).expand(b, h, -1)
        starts, stops = (t.int().reshape(b, h, lines * count) for t in (starts, stops))
        return cls(offset, starts, stops, height, num_rows, num_keys, **known)

    @classmethod
    def of_ranges(
        cls, starts: Tensor, stops: Tensor, height: int, rows: int, keys: int, slots: int | None = None, **known: Any
    ) -> "Runs":
        """From any `[b, h, L, K]` integers, of which only keys count. Ranges that overlap or touch are joined."""
        starts, stops = (t.clamp(0, keys).int() for t in (starts, stops))
        if starts.shape[3] <= 1:
            return cls.of_table(starts, stops, height, rows, keys, **known).without_empty(slots)
        # Pairing the starts and the stops anew, in order, covers the same keys. Empty ranges go last.
        is_empty = starts >= stops
        starts, stops = (t.masked_fill_(is_empty, keys + 1).sort().values for t in (starts, stops))
        is_gap, is_run = pad(starts[..., 1:] > stops[..., :-1], (1, 1), value=True), starts <= keys
        begins, ends = ((is_run & is_edge).flatten(2) for is_edge in (is_gap[..., :-1], is_gap[..., 1:]))
        return cls.of_table(starts, stops, height, rows, keys, **known)._packed(begins, ends, slots)

    def without_empty(self, slots: int | None = None) -> "Runs":
        is_run = self.starts < self.stops
        return self._packed(is_run, is_run, slots)

    def _packed(self, begins: Tensor, ends: Tensor, slots: int | None) -> "Runs":
        """The starts that `begins` marks and the stops that `ends` does. Without `slots`, it waits to size `R`."""
        count = prefix_sums(begins, torch.int32)
        offset = count.gather(2, self.offset.long())
        if slots is None:
            slots = int(offset[..., -1].max()) if offset.numel() else 0
        starts, stops = (  # what is dropped lands in a spare slot in front
            t.new_zeros(*t.shape[:2], slots + 1).scatter_(2, count[..., 1:] * is_kept, t)[..., 1:].contiguous()
            for t, is_kept in ((self.starts, begins), (self.stops, ends))
        )
        return self.with_tensors(offset, starts, stops)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.offset.shape[0], self.offset.shape[1], self.num_rows, self.num_keys

    @property
    def num_lines(self) -> int:
        return self.offset.shape[2] - 1

    @property
    def summary(self) -> Summary:
        return self.sizes.summary

    @property
    def num_slots(self) -> int:
        return self.sizes.num_slots if self.bounds is None else self.num_rows * self.bounds.longest_row

    @property
    def sizes(self) -> Sizes:
        if self.bounds is not None:
            return self._counted()._replace(num_slots=self.num_slots)
        if self.known_sizes is None:
            object.__setattr__(self, "known_sizes", self._counted())
        return typing.cast(Sizes, self.known_sizes)

    def _counted(self) -> Sizes:
        if self.offset[..., 1:].numel() == 0:
            return Sizes(Summary(0, 0), 0)
        sums, peaks = [], []
        for lengths in map(Runs.line_lengths, self._chunks()):
            sums.append(lengths.sum(2))
            peaks.append(lengths.max())
        totals, peak = functools.reduce(torch.add, sums), functools.reduce(torch.maximum, peaks)
        if self.height > 1:
            totals = totals * self.height - lengths[..., -1].long() * (self.num_lines * self.height - self.num_rows)
        nnz, longest, slots = torch.stack([totals.sum(), peak.long(), totals.max()]).tolist()
        return Sizes(Summary(nnz, longest), slots)

    def _chunks(self) -> Iterator["Runs"]:
        """Views of consecutive lines, for their lengths alone."""
        if not self.offset.is_cpu or self.num_lines <= CPU_CHUNK:
            yield self
            return
        for first in range(0, self.num_lines, CPU_CHUNK):
            offset = self.offset[..., first : first + CPU_CHUNK + 1]
            low, high = map(int, offset.aminmax())
            yield self.with_tensors(offset - low, self.starts[..., low:high], self.stops[..., low:high])

    @functools.cached_property
    def width(self) -> int:
        """Every start and stop is a multiple of this, or is `num_keys`. Unless known, it waits for the device."""
        if self.known_width is not None or self.bounds is not None:
            return self.known_width or 1
        ends, width = torch.stack([self.starts, self.stops % max(self.num_keys, 1)]), 0
        while ends.numel() and width != 1 and (rest := int((ends % width if width else ends).max())):
            width = math.gcd(width, rest)
        return width or max(self.num_keys, 1)

    @property
    def is_smaller(self) -> bool:
        """Than the same pattern as entries."""
        b, h, slots = self.starts.shape
        return self.num_lines + 2 * slots < self.num_rows + self.num_slots or b * h * self.num_slots > MAX_SIZE

    def tensors(self) -> tuple[Tensor, ...]:
        return self.offset, self.starts, self.stops

    def with_tensors(self, offset: Tensor, starts: Tensor, stops: Tensor) -> "Runs":
        """The same runs, in copies of their tensors."""
        return dataclasses.replace(self, offset=offset, starts=starts, stops=stops)

    def some_heads(self, pick: Callable[[Tensor], Tensor]) -> "Runs":
        """Copies of those that `pick` takes from a tensor. `E` stays as it is, so per-entry tensors still line up."""
        part = self.with_tensors(*(pick(t).clone() for t in self.tensors()))
        part = dataclasses.replace(part, known_sizes=None, is_transpose=False)
        if self.bounds is None:
            return dataclasses.replace(part, known_sizes=part.sizes._replace(num_slots=self.num_slots))
        return dataclasses.replace(part, bounds=self.bounds._replace(nnz=math.prod(part.shape[:2]) * self.num_slots))

    def line_lengths(self) -> Tensor:
        # The sums may wrap, but no difference between a line's ends does.
        before = prefix_sums(self.stops - self.starts, torch.int32)
        return before.gather(2, self.offset.long()).diff()

    def row_lengths(self) -> Tensor:
        return self._for_each_row(self.line_lengths())

    def entries(self, rows: range | None = None) -> Entries:
        """Once the sizes are known, or bounded, spelling out the whole does not wait for the device."""
        if rows is not None:
            return self._rows(rows).entries()
        (b, h, m, n), slots, device = self.shape, self.num_slots, self.offset.device
        check_rows(b * h * m, device)
        check_total("entries", b * h * slots, device)
        if slots == 0:
            return Entries(self.offset.new_zeros(b, h, m + 1), self.offset.new_zeros(b, h, 0), n, Summary(0, 0))
        outline = self.bounds or self.summary
        known = (None, outline) if self.bounds else (outline, None)
        row_runs = self.starts.shape[2] * min(self.height, m)
        if self.height > 1 and row_runs * _WIDE_RUN <= slots:
            offset, index, is_padding = self._copies(self.offset, self.starts.shape[2], row_runs, is_padded=True)
            starts, stops = (_at(t, index, is_padding) for t in (self.starts, self.stops))
            return dataclasses.replace(self, offset=offset, starts=starts, stops=stops, height=1).entries()

        before = prefix_sums(self.stops - self.starts)
        offset, is_padded = before.gather(2, self.offset.long()), self.bounds is not None or outline.nnz < b * h * slots
        if self.height == 1:
            offset, columns = offset.int(), stretches_by_head(self.starts, before, slots)
            return Entries(offset, columns.mul_(listed(offset, columns)) if is_padded else columns, n, *known)
        line_slots = min(slots, slots // self.height + outline.longest_row)
        offset, index, is_padding = self._copies(offset, line_slots, slots, is_padded=is_padded)
        return Entries(offset, _at(stretches_by_head(self.starts, before, line_slots), index, is_padding), n, *known)

    def _copies(
        self, offset: Tensor, width: int, slots: int, *, is_padded: bool
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """How each row copies its line's part of a `[b, h, width]` tensor: its offset, an index, and the padding."""
        row_offset = prefix_sums(self._for_each_row(offset.diff())).int()
        starts = self._for_each_row(offset[..., :-1] + head_numbers(offset) * width)
        index = stretches_by_head(starts, row_offset, slots)
        is_padding = listed(row_offset, index).logical_not_() if is_padded else None
        return row_offset, index if is_padding is None else index.masked_fill_(is_padding, 0), is_padding

    def _for_each_row(self, per_line: Tensor) -> Tensor:
        if self.height == 1:
            return per_line
        return per_line.index_select(2, torch.arange(self.num_rows, device=per_line.device) // self.height)

    def lines(self, batch: Tensor, head: Tensor, line: Tensor) -> tuple[Ragged, Ragged]:
        """The starts and the stops of the lines at these indices, which broadcast to three dimensions."""
        counts, index = index_of_rows(self.offset, self.starts.shape[2], batch, head, line)
        starts, stops = (Ragged(counts, t.flatten().index_select(0, index), self.num_keys) for t in self.tensors()[1:])
        return starts, stops

    def select(self, batch: Tensor, head: Tensor, rows: Tensor | range) -> "Runs":
        """Consecutive rows go on sharing lines as far as their first allows."""
        height = 1
        if self.num_lines == 1:
            height = max(len(rows), 1)
        elif isinstance(rows, range) and rows.step == 1:
            height = math.gcd(rows.start, self.height)
        firsts = rows[::height]
        check_rows(len(batch) * len(head) * len(firsts), batch.device)
        lines = self.lines(batch[:, None, None], head[:, None], as_positions(firsts, batch.device) // self.height)
        return Runs.of_lines(*lines, height, len(rows))

    def _rows(self, rows: range) -> "Runs":
        batch, head = (torch.arange(size, device=self.offset.device) for size in self.shape[:2])
        return self.select(batch, head, range(self.num_rows)[rows.start : rows.stop])


def _at(values: Tensor, index: Tensor, is_padding: Tensor | None) -> Tensor:
    picked = values.flatten().index_select(0, index.flatten()).view_as(index)
    return picked if is_padding is None else picked.masked_fill_(is_padding, 0)


def check_shape(b: int, h: int, m: int, n: int) -> None:
    """A compact pattern has the limits of any other, but for that on entries."""
    check_total("rows", b * h * m)
    check_total("keys", min(b, 1) * h * (n + 1))  # the batch may share its keys
