"""The lines that a pass walks, and how they are dealt out. Only a compact pattern's transpose waits for the device."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ....pattern import Pattern
from ....pattern.checks import Summary
from ....pattern.storage.entries import Entries
from ....runtime.launch import Kernel
from ....runtime.recipe import Recipe, routine_for
from ....runtime.structs import Pointer
from .. import marks
from ..marks import MarkedTiles
from ..runs import NO_RUNS, Runs, runs_of
from ..totals import clear
from .transposes import transpose_of

Reading = Literal["Entries", "Runs", "Marks"]

SHORTEST_PIECE = 128
FEW_ENTRIES = 100_000
"""A pattern this small takes as long as its longest piece, so it is cut finer."""
FEW_SCORES = 1 << 20
"""With no more over all batch-heads, sorting short lines by length takes longer than it saves."""
SHORTEST_PART = 32
BUSY_SUBWARPS = 8192
"""With far fewer lines than this, over all batch-heads, every line is cut into equal parts."""
LINES_TO_A_SPLIT, FEWEST_SPLITS = 16, 256
"""There is room for so many splits, whose sums then take an eighth of the memory of the results."""
UNPLANNED_SPLITS = 8192
"""If room for any splits takes no more, over all batch-heads, the passes find them. That saves a plan's launches."""
SHORT_LINE = 32
"""A pattern's transpose is taken to be uneven if its lines are this short, since chance then makes it so."""

THREADS, SORTED_LINES = 1024, 4096
CUTS_WORDS = 64


class Lines(NamedTuple):
    patterns: int
    count: int  # type: ignore[assignment]
    offset: Pointer = None
    columns: Pointer = None
    order: Pointer = None
    slots: int = 0
    runs: Runs = NO_RUNS
    marked: MarkedTiles = MarkedTiles()

    def at(self, indices: Sequence[Pointer]) -> "Lines":
        """With other addresses for the `indices_of` its pattern."""
        if self.offset is None:
            return self._replace(runs=self.runs._replace(**dict[str, Any](zip(Runs._fields, indices))))
        return self._replace(offset=indices[0], columns=indices[1])


MEASURE_LINES, CUT_LONG_LINES = (
    Kernel("gather/pieces.cu", name, {}, (Lines,)) for name in ("measure_lines", "cut_long_lines")
)


class Plan(NamedTuple):
    """Lines are cut into `parts`, or as `cuts` says, or by a `limit`, or not at all. See kernels/gather/walk.cuh."""

    threads: int  # in a block
    parts: int = 0
    most_splits: int = 0
    cuts: Tensor | None = None
    pieces: Tensor | None = None
    siblings: Tensor | None = None
    by_length: Tensor | None = None
    limit: int = 0


class Dealt(NamedTuple):
    """All that a pass reads of a pattern."""

    reading: Reading
    lines: Lines
    untransposed: Runs  # for the keys of a compact pattern
    plan: Plan
    repeats: Tensor | None = None  # for dropout: see `repeats_in`


class _Walked(NamedTuple):
    """A pattern's rows or its keys, and what the host knows of their lengths."""

    pattern: Pattern
    is_transposed: bool
    lines: Lines
    outline: Summary
    is_uneven: bool
    is_bounded: bool  # whether no line is far longer than the outline's mean

    @property
    def reading(self) -> Reading:
        return "Entries" if self.lines.offset is not None else "Marks" if self.lines.runs is NO_RUNS else "Runs"

    def dealt(self, batch_heads: int) -> Dealt:
        untransposed = runs_of(self.pattern) if self.is_transposed and self.lines.offset is None else NO_RUNS
        return Dealt(self.reading, self.lines, untransposed, self._plan(batch_heads))

    def _plan(self, batch_heads: int) -> Plan:
        (nnz, longest), count = self.outline, self.lines.patterns * self.lines.count
        # A block lasts as long as its longest line, so uneven lines want small blocks. Long, even lines that start
        # together sweep the keys in step, and find each other's in L1.
        threads = 64 if self.is_uneven else 512 if nnz >= SHORTEST_PIECE * count else 128
        if not self.is_uneven and not self.is_transposed and (parts := _parts(count * batch_heads, longest)):
            return Plan(128, parts, count * parts)
        shortest = SHORTEST_PIECE if nnz > FEW_ENTRIES else SHORTEST_PIECE // 4
        is_even, is_busy = self.is_bounded and not self.is_uneven, count * batch_heads >= BUSY_SUBWARPS // 2
        if (is_even and is_busy) or (longest <= shortest and (is_even or nnz * batch_heads <= FEW_SCORES)):
            return Plan(threads)
        any_splits = -(-2 * self.lines.slots // shortest)
        if self.reading == "Entries" and self.lines.patterns == 1 and any_splits * batch_heads <= UNPLANNED_SPLITS:
            return Plan(threads, most_splits=any_splits, limit=shortest)
        to_fill = min(nnz // (2 * SHORTEST_PART), 4 * BUSY_SUBWARPS >> (batch_heads - 1).bit_length())
        room = min(max(count // LINES_TO_A_SPLIT, FEWEST_SPLITS, to_fill), 2 * nnz // shortest) * (longest > shortest)
        key = ("gather plan", self.is_transposed, room)
        return self.pattern.derived(key, lambda: self._planned(threads, shortest, room))

    def _planned(self, threads: int, shortest: int, room: int) -> Plan:
        lines, device = self.lines, self.pattern.device
        is_sorted = lines.patterns * lines.count > SORTED_LINES and self.reading != "Marks"
        if not (is_sorted or room):
            return Plan(threads)

        def declare(lines: Lines, shortest: int, room: int) -> Recipe:
            recipe, count = Recipe(device), lines.patterns * lines.count
            cuts = recipe.output([CUTS_WORDS], torch.int32).address
            pieces, siblings = (recipe.output([room, width], torch.int32).address for width in (4, 2))
            by_length = recipe.output([count], torch.int16).address if is_sorted else None
            recipe.skip_outputs(not is_sorted)
            clear(recipe, cuts, CUTS_WORDS * torch.int32.itemsize)
            shared = {"lines": lines, "shortest_piece": shortest, "cuts": cuts}
            recipe.launch(MEASURE_LINES, -(-count // SORTED_LINES), THREADS, **shared, by_length=by_length)
            cutting = {"most_splits": room, "pieces": pieces, "siblings": siblings}
            recipe.launch(CUT_LONG_LINES, -(-count // THREADS) if room else 0, THREADS, **shared, **cutting)
            return recipe

        routine = routine_for((MEASURE_LINES, is_sorted), device, declare, lines, shortest, room)
        cuts, pieces, siblings, by_length = routine.run([])
        return Plan(threads, 0, room, cuts, pieces, siblings, by_length) if room else Plan(threads, by_length=by_length)


def is_uneven(pattern: Pattern) -> bool:
    nnz, longest = pattern.outline
    return longest * math.prod(pattern.shape[:3]) > 2 * nnz


def needs_no_plan(pattern: Pattern, batch_heads: int) -> bool:
    """Whether the rows are so few that each is cut, whatever its length."""
    rows = math.prod(pattern.shape[:3]) * batch_heads
    return not is_uneven(pattern) and (_parts(rows, pattern.outline.longest_row) > 0 or _is_short(pattern))


def rows_of(pattern: Pattern, batch_heads: int) -> Dealt:
    key = "gather rows", batch_heads
    return pattern.store.recent(key, lambda: _walked(pattern, pattern, is_transposed=False).dealt(batch_heads))


def keys_of(pattern: Pattern, batch_heads: int, *, with_order: bool) -> Dealt:
    return _keys(pattern, with_order).dealt(batch_heads)


def _keys(pattern: Pattern, with_order: bool) -> _Walked:
    b, h, rows, keys = pattern.shape
    if not isinstance(storage := pattern.storage, Entries):
        if pattern.is_measured:
            return _walked(pattern, pattern.private_runs_transpose(), is_transposed=True)
        lines = Lines(b * h, keys, marked=marks.numbered(pattern, marks.Grid.of(pattern, marks.TILE, True)).tiles)
        return _Walked(pattern, True, lines, Summary(b * h * keys * rows, rows), is_uneven=True, is_bounded=False)
    lines = Lines(b * h, keys, *transpose_of(pattern, with_order), pattern.num_slots)
    uneven = is_uneven(pattern) or not pattern.is_measured or pattern.outline.nnz < SHORT_LINE * b * h * keys
    outline = Summary(pattern.outline.nnz, storage.longest_column or lines.slots)
    return _Walked(pattern, True, lines, outline, uneven, is_bounded=False)


def _walked(owner: Pattern, pattern: Pattern, *, is_transposed: bool) -> _Walked:
    b, h, rows, _ = pattern.shape
    if pattern.is_compact:
        lines = Lines(b * h, rows, runs=runs_of(pattern))
    else:
        lines = Lines(b * h, rows, *pattern.indices(), slots=pattern.num_slots)
    is_bounded = not marks.has_loose_bounds(pattern) or _is_short(pattern)
    return _Walked(owner, is_transposed, lines, pattern.outline, is_uneven(pattern), is_bounded)


def _is_short(pattern: Pattern) -> bool:
    return pattern.outline.longest_row <= SHORTEST_PIECE // 4


def _parts(subwarps: int, longest: int) -> int:
    """Or 0. A line's last part adds up all the others, so they are no more than each has entries."""
    parts = min(BUSY_SUBWARPS // subwarps, longest // SHORTEST_PART, 2 * math.isqrt(longest))
    return parts if parts > 1 else 0
