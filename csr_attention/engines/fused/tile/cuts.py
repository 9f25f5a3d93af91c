"""Ways to cut lines into windows, and the launches that sample them and write their tiles.

All that is wanted at once is one recipe, since each routine costs the host as much as several launches.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from ....runtime.recipe import Recipe, routine_for
from . import orders
from .plan import TILE
from .schedule import UNCUT, Cutting, Totals
from .sources import MOST_CANDIDATES, Candidate, Laid, Order, Source, Written, add_count, add_keys, add_write

SAMPLE_BANDS, SAMPLES_AT_ONCE = 128, MOST_CANDIDATES // 3
TOTALS, WRITTEN = len(Totals._fields), len(Written._fields)


class Cut(NamedTuple):
    """Of the pattern's rows, or of the keys of the plan that is cut as `of` says."""

    order: str  # one of `orders.MAKERS`
    height: int
    bands: int = 1
    of: "Cut | None" = None
    is_full: bool = False  # whether each window gets room for every column, so that the host need not read its tiles


Sample = tuple[Cut, ...]
"""The cuts of one order, whose tiles are estimated together."""


def launch(
    rows: Source, laid: Mapping[Cut, Laid], rooms: Mapping[Cut, int], samples: Sequence[Sample], findings: int
) -> list[Written]:
    """Writes each cut of `rooms`, with room for so many tiles if it can have them, and then counts the `samples`.

    A plan whose keys are cut is `laid` already, or is written earlier. `findings` is the address of zeros: for the
    `Totals` of each cut that is not full, and then for the tiles and the items of each cut in the samples.
    """

    def declare(rows: Source, plans: Sequence[Laid], tiles: Sequence[int], findings: int) -> Recipe:
        batch = _Batch(rows, dict(zip(laid, plans)), findings)
        for cut, room in zip(rooms, tiles):
            batch.write(cut, room)
        for _, alike in itertools.groupby(samples, lambda cuts: cuts[0].of):
            while together := [*itertools.islice(alike, SAMPLES_AT_ONCE)]:
                batch.count([*itertools.chain(*together)])
        return batch.recipe

    key: Any = type(rows.struct), (*laid,), (*rooms,), *samples
    outputs = routine_for(key, rows.device, declare, rows, (*laid.values(),), (*rooms.values(),), findings).run([])
    return [Written(*outputs[first : first + WRITTEN]) for first in range(0, len(outputs), WRITTEN)]


def write_unread(rows: Source, of: tuple[Laid, int] | None, height: int, room: int, cutting: Cutting) -> Written:
    """In the given order, with `room` that is known to do. To cut keys, `of` is a plan of one band, and its height."""
    key: Any = _unread, type(rows.struct)
    return Written(*routine_for(key, rows.device, _unread, rows, of, height, room, cutting).run([]))


def _unread(rows: Source, of: tuple[Laid, int] | None, height: int, room: int, cutting: Cutting) -> Recipe:
    recipe = Recipe(rows.device)
    add_write(recipe, add_keys(recipe, rows, *of, bands=1) if of else rows, Order(), height, room, cutting)
    return recipe


class _Batch:
    """Its launches share the orders and the sorted slots that they need."""

    def __init__(self, rows: Source, laid: dict[Cut, Laid], findings: int) -> None:
        self.recipe, self._rows, self._laid, self._findings = Recipe(rows.device), rows, laid, findings
        self._keys: dict[Cut, Source] = {}
        self._orders: dict[tuple[str, Cut | None], Order] = {}

    def write(self, cut: Cut, room: int) -> None:
        source, order = self._source(cut.of), self._order(cut)
        windows = source.windows(cut.height)
        most = min(windows * -(-source.columns // TILE), self._rows.items // TILE + windows)
        if cut.is_full:
            self._laid[cut] = add_write(self.recipe, source, order, cut.height, most, UNCUT)
        else:
            cutting, totals = Cutting.with_room_for_any(windows), self._take(TOTALS)
            self._laid[cut] = add_write(self.recipe, source, order, cut.height, min(room, most), cutting, totals)

    def count(self, cuts: Sequence[Cut]) -> None:
        """Of the same lines."""
        source = self._source(cuts[0].of)
        candidates = [
            Candidate(self._order(cut), cut.height, min(source.windows(cut.height), SAMPLE_BANDS // cut.bands))
            for cut in cuts
        ]
        add_count(self.recipe, source, candidates, self._take(2 * len(cuts)))

    def _take(self, count: int) -> int:
        address, self._findings = self._findings, self._findings + count * torch.int64.itemsize
        return address

    def _source(self, of: Cut | None) -> Source:
        if of and of not in self._keys:
            self._keys[of] = add_keys(self.recipe, self._rows, self._laid[of], of.height, of.bands)
        return self._keys[of] if of else self._rows

    def _order(self, cut: Cut) -> Order:
        """Keys borrow every order from the rows, but for their own."""
        key = name, of = cut.order, cut.of if cut.order == orders.BY_WINDOW else None
        if key not in self._orders:
            self._orders[key] = orders.MAKERS[name](self.recipe, self._source(of))
        return self._orders[key]
