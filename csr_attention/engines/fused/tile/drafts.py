"""Writes condensed plans. Behind its check, a new pattern gets drafts that are cut as the last one's plans were.

A draft serves if it is what the pattern then asks for, and had room enough.
"""

import functools
import math
from typing import Any, NamedTuple

from torch import Tensor

from ....pattern import Pattern, head_start
from ....pattern.checks import MAX_SIZE
from ....pattern.storage.cuda import Check
from ....runtime.recipe import Recipe, routine_for
from ....runtime.store import Store
from ....runtime.structs import INT_BYTES
from ..marks import Grid
from . import orders, sources
from .extents import most_tiles
from .plan import TILE
from .schedule import Cutting
from .sources import WORD_BYTES, Laid, Source
from .survey import Survey

SPARE_ROOM = 1.25
"""A draft gets so many times the room of its precedent."""
MOST_ROOM, MOST_ITEM_BYTES = 2, 7
"""A plan keeps room that it did not ask for only up to so many times what it did, and so many bytes for each entry."""


class Cut(NamedTuple):
    """With the pattern and its order of rows, this decides all that a plan holds."""

    height: int
    bands: int
    cutting: Cutting
    is_by_window: bool = False  # whether keys get an order of their own


class Request(NamedTuple):
    cut: Cut
    room: int
    expected: int  # tiles, which only save work

    def most_room(self, items: int) -> int:
        tile_bytes = TILE * INT_BYTES + self.cut.height * WORD_BYTES
        return max(self.room, min(MOST_ROOM * self.room, MOST_ITEM_BYTES * items // tile_bytes))


class Written(NamedTuple):
    lines: Tensor
    first_tiles: Tensor
    columns: Tensor
    bits: Tensor
    pieces: Tensor
    siblings: Tensor


WRITTEN = len(Written._fields)


class _Draft(NamedTuple):
    requests: tuple[Request, ...]  # for the plan of the rows, and then for its transpose if this is that
    written: Written

    def serves(self, requests: tuple[Request, ...], items: int) -> bool:
        return all(
            own.cut == asked.cut and asked.room <= own.room <= asked.most_room(items)
            for own, asked in zip(self.requests, requests)
        )


def write(pattern: Pattern, order: Tensor | None, requests: tuple[Request, ...], forward: Laid | None) -> Written:
    """The last of the `requests`. If there are two, it is the transpose of the first, which lies at `forward`."""
    if pattern.size_class is not None:
        items = math.prod(pattern.shape[:2]) * pattern.num_slots
        head_start.set_precedent(pattern.size_class, "tile", functools.partial(_draft, requests, items))
        if draft := _take_draft(pattern.store, requests, items):
            return draft.written
    return _launch(sources.rows_of(pattern), order, forward, requests[-1:])[0]


def _take_draft(store: Store, requests: tuple[Request, ...], items: int) -> _Draft | None:
    if len(requests) > 1:
        return draft if (draft := store.take(_Draft)) and draft.serves(requests, items) else None
    draft, *transposed = head_start.take(store, "tile") or (None,)
    if not (draft and draft.serves(requests, items)):
        return None
    if transposed:
        store.put(_Draft, *transposed)
    return draft


def _draft(precedent: tuple[Request, ...], items: int, check: Check, store: Store) -> tuple[_Draft, ...]:
    rows, survey = sources.of_entries(check.offset, check.columns, check.num_keys), store.find(Survey)
    if survey is None or rows.patterns * rows.columns > MAX_SIZE:
        return ()
    scale, requests = rows.items / items, tuple[Request, ...]()
    for cut, room, expected in precedent:
        lines, columns = (rows.columns, rows.lines) if requests else (rows.lines, rows.columns)
        most = most_tiles(Grid(rows.patterns, lines, columns, cut.height, bool(requests)), rows.items)
        scaled = Request(cut, math.ceil(scale * room), int(scale * expected))
        room = min(math.ceil(SPARE_ROOM * scaled.room), scaled.most_room(rows.items), most)
        requests += (Request(cut, room, scaled.expected),)
    written = _launch(rows, survey.order, None, requests)
    return tuple([_Draft(requests[: place + 1], each) for place, each in enumerate(written)])


def _launch(rows: Source, order: Tensor | None, forward: Laid | None, requests: tuple[Request, ...]) -> list[Written]:
    key: Any = _declare, type(rows.struct), forward is None, len(requests)
    outputs = routine_for(key, rows.device, _declare, rows, order, forward, requests).run([])
    return [Written(*outputs[first : first + WRITTEN]) for first in range(0, len(outputs), WRITTEN)]


def _declare(rows: Source, order: Tensor | None, laid: Laid | None, requests: tuple[Request, ...]) -> Recipe:
    """Each plan is the transpose of the one that was `laid` before it. Keys take the rows' order if they can."""
    recipe = Recipe(rows.device)
    for (height, bands, cutting, is_by_window), room, expected in requests:
        lines = sources.add_keys(recipe, rows, laid) if laid else rows
        inherited = order if lines.lines == rows.lines else None
        table = orders.add_by_window(recipe, lines) if is_by_window else inherited
        laid = sources.add_write(recipe, lines, lines.cut(height, table), bands, room, expected, cutting)
    return recipe
