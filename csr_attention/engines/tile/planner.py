"""Chooses how to arrange a pattern into tiles, by counting samples of windows, and builds its plans."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...pattern import Pattern
from ..fused import SplitLines
from ..splitting import WHOLE, length_limit, split
from . import orders, sources
from .plan import TILE, Plan, Positions, count_bits, find_positions
from .sources import Source

SAMPLE_WINDOWS = 256
WELL_FILLED = 0.6
"""Above this fill, no other order is tried."""
REORDER_GAIN = 0.9
"""Another order scatters memory accesses, so it must leave at most this share of the tiles."""
TALL_WASTE = 1.45
"""Tall windows load each tile once for all their bands, and are taken unless they hold this many times the cells."""

SHORTEST_PIECE = 16
BUSY_WINDOWS = 256


class Geometry(NamedTuple):
    """What a call's shapes decide about its plan."""

    pack: int  # heads that become rows of one band
    tall_bands: int  # the bands in a tall window

    def height(self, bands: int) -> int:
        return bands * TILE // self.pack


class Layout(NamedTuple):
    """How lines are arranged into windows, and what a sample says of the outcome."""

    order: Tensor | None
    order_name: str
    bands: int
    band_tiles: float  # the tiles of all bands, if each band were a window


def survey(pattern: Pattern, geometry: Geometry) -> Layout:
    """The layout for the forward and the query pass. It costs far less than the plan."""

    def build() -> Layout:
        enough = pattern.nnz * geometry.pack / (WELL_FILLED * TILE * TILE)
        others = lambda: {"grid": orders.by_grid(pattern), "min-hash": orders.by_min_hash(pattern)}  # noqa: E731
        return _choose_layout(sources.rows_of(pattern), geometry, enough, others)

    return pattern.derived(("tile layout", geometry), build)


def forward_plan(pattern: Pattern, geometry: Geometry) -> Plan | None:
    """None if the pattern repeats a column within a row, which one bit cannot count."""

    def build() -> Plan | None:
        plan, ascends = build_plan(sources.rows_of(pattern), geometry, survey(pattern, geometry))
        return plan if ascends or int(count_bits(plan.bits).sum()) == pattern.nnz else None

    return pattern.derived(("tile plan", geometry), build)


def transposed_plan(pattern: Pattern, geometry: Geometry, plan: Plan) -> Plan:
    """The plan of the key pass, from the forward's."""

    def build() -> Plan:
        rows, source = survey(pattern, geometry), sources.keys_of(plan, pattern.shape[3])
        same = rows.order if pattern.shape[2] == pattern.shape[3] else None
        others = lambda: {"same": same, "by window": orders.by_middle_slot(source)}  # noqa: E731
        unpacked = geometry._replace(pack=1)
        layout = _choose_layout(source, unpacked, rows.band_tiles / REORDER_GAIN, others)
        return build_plan(source, unpacked, layout)[0]

    return pattern.derived(("transposed tile plan", geometry), build)


def positions(pattern: Pattern, geometry: Geometry, plan: Plan, source: Plan | None = None) -> Positions:
    key = ("tile positions", geometry, source is None)
    return pattern.derived(key, lambda: find_positions(pattern, plan, source))


def estimate_tiles(source: Source, candidates: Sequence[tuple[Tensor | None, int]]) -> list[float]:
    """The tiles under each (order, window height), from samples, with one host sync."""
    totals = torch.zeros(len(candidates), 4, dtype=torch.int64, device=source.device)
    for (order, height), row in zip(candidates, totals):
        source.count(order, height, SAMPLE_WINDOWS, row)
    # Scaling by items, not windows, allows for hubs that the sample missed. A sample of nothing suggests the worst.
    return [source.items * (tiles / items if items else 1) for tiles, items, _, _ in totals.tolist()]


def build_plan(source: Source, geometry: Geometry, layout: Layout) -> tuple[Plan, bool]:
    """The plan, and whether every line's columns ascend strictly."""
    height = geometry.height(layout.bands)
    per_pattern = source.windows_per_pattern(height)
    windows = source.patterns * per_pattern
    totals = torch.zeros(4, dtype=torch.int64, device=source.device)
    first_tiles = totals.new_zeros(windows + 1, dtype=torch.int32)
    source.count(layout.order, height, windows, totals, first_tiles[1:])
    first_tiles.cumsum_(0)
    tiles, _, longest, unsorted = totals.tolist()

    lines, columns = first_tiles.new_empty(windows, height), first_tiles.new_empty(tiles, TILE)
    bits = totals.new_zeros(tiles, height)
    source.write(layout.order, first_tiles, lines, columns, bits)
    pieces, split_lines = _schedule(first_tiles, lines, per_pattern, tiles, longest)
    return Plan(lines, first_tiles, columns, bits, pieces, split_lines, layout.bands, per_pattern), not unsorted


def _choose_layout(
    source: Source, geometry: Geometry, enough: float, other_orders: Callable[[], dict[str, Tensor | None]]
) -> Layout:
    """Keeps the given order if it needs no more than `enough` tiles; otherwise tries the others too."""

    def measure(named: dict[str, Tensor | None]) -> list[Layout]:
        heights = (geometry.height(1), geometry.height(geometry.tall_bands))
        tiles = estimate_tiles(source, [(order, height) for order in named.values() for height in heights])
        return [
            Layout(order, name, geometry.tall_bands if tall * geometry.tall_bands <= TALL_WASTE * short else 1, short)
            for (name, order), short, tall in zip(named.items(), tiles[::2], tiles[1::2])
        ]

    (given,) = measure({"given": None})
    if given.band_tiles <= enough or source.lines <= geometry.height(1):
        return given
    others = measure({name: order for name, order in other_orders().items() if order is not None})
    best = min(others, key=lambda layout: layout.band_tiles)
    return best if best.band_tiles <= REORDER_GAIN * given.band_tiles else given


def _schedule(
    first_tiles: Tensor, lines: Tensor, per_pattern: int, tiles: int, longest: int
) -> tuple[Tensor, SplitLines | None]:
    """The pieces in the order to run them: within each pattern, roughly the longest first, else as they lie."""
    windows, height = lines.shape
    begins, ends = first_tiles[:-1], first_tiles[1:]
    numbers = torch.arange(windows, dtype=torch.int32, device=lines.device)
    pieces = torch.stack([numbers, begins, ends, torch.full_like(numbers, WHOLE)], dim=1)
    limit = length_limit(tiles, windows, longest, shortest=SHORTEST_PIECE, busy=BUSY_WINDOWS)

    split_lines = None
    if longest > limit:
        cut = split(begins, ends, limit)
        pieces = torch.cat([cut.pieces, pieces[ends - begins <= limit]])
        first_parts = cut.first_parts[:, None] * height + torch.arange(height, device=lines.device)
        fields = ((cut.segments // per_pattern)[:, None], lines[cut.segments], first_parts, cut.part_counts[:, None])
        merges = torch.stack(torch.broadcast_tensors(*fields), dim=2).int().view(-1, 4)
        split_lines = SplitLines(merges, len(cut.pieces) * height, height)
    if longest > max(SHORTEST_PIECE, 1.25 * tiles / windows):
        size_class = (pieces[:, 2] - pieces[:, 1]).clamp_(min=SHORTEST_PIECE // 2).log2().mul_(2).int()
        pieces = pieces[(pieces[:, 0] // per_pattern * 64 - size_class.long()).argsort(stable=True)]
    return pieces, split_lines
