"""Writes condensed plans. A new pattern gets drafts behind its check, like the plans of its precedent.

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
from ..marks import Grid
from . import orders, sources
from .extents import most_tiles
from .schedule import Cutting
from .sources import Laid, Source
from .survey import Survey

SPARE_ROOM, MOST_ROOM = 1.25, 2
"""A draft gets so many times the room of its precedent, and is not kept with more than so many times what it needs."""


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


class Written(NamedTuple):
    lines: Tensor
    first_tiles: Tensor
    columns: Tensor
    bits: Tensor
    pieces: Tensor
    siblings: Tensor


class _Draft(NamedTuple):
    requests: tuple[Request, ...]  # for the plan of the rows, and then for its transpose if this is that
    written: Written

    def serves(self, requests: tuple[Request, ...]) -> bool:
        return all(
            own.cut == asked.cut and asked.room <= own.room <= MOST_ROOM * asked.room
            for own, asked in zip(self.requests, requests)
        )


def write(pattern: Pattern, order: Tensor | None, requests: tuple[Request, ...], forward: Laid | None) -> Written:
    """The last of the `requests`. If there are two, it is the transpose of the first, which lies at `forward`."""
    if pattern.size_class is not None:
        items = math.prod(pattern.shape[:2]) * pattern.num_slots
        head_start.set_precedent(pattern.size_class, "tile", functools.partial(_draft, requests, items))
        if draft := _take_draft(pattern.store, requests):
            return draft.written
    return _launch(sources.rows_of(pattern), order, forward, requests[-1:])[0]


def _take_draft(store: Store, requests: tuple[Request, ...]) -> _Draft | None:
    if len(requests) > 1:
        return draft if (draft := store.take(_Draft)) and draft.serves(requests) else None
    draft, *transposed = head_start.take(store, "tile") or (None,)
    if not (draft and draft.serves(requests)):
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
        requests += (Request(cut, min(math.ceil(SPARE_ROOM * scale * room), most), int(scale * expected)),)
    written = _launch(rows, survey.order, None, requests)
    return tuple([_Draft(requests[: place + 1], each) for place, each in enumerate(written)])


def _launch(rows: Source, order: Tensor | None, forward: Laid | None, requests: tuple[Request, ...]) -> list[Written]:
    key: Any = _declare, type(rows.struct), forward is None, len(requests)
    outputs, size = (
        routine_for(key, rows.device, _declare, rows, order, forward, requests).run([]),
        len(Written._fields),
    )
    return [Written(*outputs[first : first + size]) for first in range(0, len(outputs), size)]


def _declare(rows: Source, order: Tensor | None, laid: Laid | None, requests: tuple[Request, ...]) -> Recipe:
    """Each plan is the transpose of the one that was `laid` before it. Keys take the rows' order if they can."""
    recipe = Recipe(rows.device)
    for (height, bands, cutting, is_by_window), room, expected in requests:
        lines = sources.add_keys(recipe, rows, laid) if laid else rows
        table = orders.add_by_window(recipe, lines) if is_by_window else order if lines.lines == rows.lines else None
        laid = sources.add_write(recipe, lines, lines.cut(height, table), bands, room, expected, cutting)
    return recipe
