"""Chooses how to arrange a pattern into tiles, by counting samples of windows, and builds its plans."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ....pattern import Pattern
from ....runtime.launch import Kernel
from . import orders, sources
from .plan import TILE, Plan, Positions, count_bits, find_positions
from .sources import Candidate, Order, Source

SCHEDULE = Kernel("plan/schedule.cu", "schedule_windows", {})
SCHEDULE_THREADS = 1024
SHORTEST_PIECE, BUSY_WINDOWS = 16, 64

SAMPLE_BANDS = 128
WELL_FILLED = 0.6
"""Above this fill, no other order is tried."""
REORDER_GAIN = 0.9
"""Another order scatters memory accesses, so it must leave at most this share of the tiles."""
TALL_WASTE = 1.15
"""Tall windows load each tile once for all their bands, so the tallest are taken that hold at most this many times
the cells."""
TRANSPOSE_SLACK = 1.2
"""A transpose with at most this many times the forward's tiles is not worth rearranging."""


class Geometry(NamedTuple):
    """What a call's shapes decide about its plan."""

    pack: int  # heads that become rows of one band
    tall_bands: int  # the most bands in a window
    key_bands: int = 3  # and in a window of the key pass, if fewer

    @property
    def for_keys(self) -> "Geometry":
        """The key pass cannot pack heads."""
        return Geometry(1, min(self.tall_bands, self.key_bands))

    def height(self, bands: int) -> int:
        return bands * TILE // self.pack


class Layout(NamedTuple):
    """How lines are arranged into windows, and what a sample says of the outcome."""

    order: Order
    bands: int
    band_tiles: float  # the tiles of all bands, if each band were a window


def survey(pattern: Pattern, geometry: Geometry) -> Layout:
    """The layout for the forward and the query pass. It costs far less than the plan."""

    def build() -> Layout:
        enough = pattern.nnz * geometry.pack / (WELL_FILLED * TILE * TILE)
        last_resort = partial(orders.by_min_hash, pattern)
        return _choose_layout(sources.rows_of(pattern), geometry, enough, orders.by_grid(pattern), last_resort)

    return pattern.derived(("tile layout", geometry), build)


def forward_plan(pattern: Pattern, geometry: Geometry) -> Plan | None:
    """None if the pattern repeats a column within a row, which one bit cannot count."""

    def build() -> Plan | None:
        source, layout = sources.rows_of(pattern), survey(pattern, geometry)
        plan, ascends = allocate_plan(source, geometry, layout)
        source.write_tiles(layout.order, plan)
        return plan if ascends or int(count_bits(plan.bits).sum()) == pattern.nnz else None

    return pattern.derived(("tile plan", geometry), build)


def transposed_plan(pattern: Pattern, geometry: Geometry, forward: Plan) -> Plan:
    """The plan of the key pass. Most patterns are near enough symmetric that the forward's layout suits it too."""

    def build() -> Plan:
        _, _, rows, keys = pattern.shape
        source, layout, for_keys = sources.keys_of(forward, keys), survey(pattern, geometry), geometry.for_keys
        same = layout.order if rows == keys else Order()
        layout = layout._replace(order=same, bands=min(layout.bands, for_keys.tall_bands))
        plan = allocate_plan(source, for_keys, layout)[0] if geometry.pack == 1 else None
        if plan is None or plan.tile_count * plan.bands > TRANSPOSE_SLACK * forward.tile_count * forward.bands:
            enough = TRANSPOSE_SLACK * unpacked_tiles(pattern, geometry)
            layout = _choose_layout(source, for_keys, enough, same, partial(orders.by_middle_slot, source))
            plan, _ = allocate_plan(source, for_keys, layout)
        source.write_tiles(layout.order, plan)
        return plan

    return pattern.derived(("transposed tile plan", geometry), build)


def unpacked_tiles(pattern: Pattern, geometry: Geometry) -> float:
    """An estimate of the transposed plan's tiles. The key pass cannot pack heads, and visits these once for each."""
    layout = survey(pattern, geometry)
    if geometry.pack == 1:
        return layout.band_tiles
    ways = [(layout.order, TILE)]
    return pattern.derived(("unpacked tiles", geometry), lambda: estimate_tiles(sources.rows_of(pattern), ways)[0])


def positions(pattern: Pattern, geometry: Geometry, plan: Plan, source: Plan | None = None) -> Positions:
    key = ("tile positions", geometry, source is None)
    return pattern.derived(key, lambda: find_positions(pattern, plan, source))


def estimate_tiles(source: Source, ways: Sequence[tuple[Order, int]]) -> list[float]:
    """The tiles under each (order, window height), from samples, with one host sync."""
    lines = SAMPLE_BANDS * ways[0][1]
    candidates = [Candidate(order, height, min(source.windows(height), lines // height)) for order, height in ways]
    starts = [0, *itertools.accumulate(candidate.sample for candidate in candidates[:-1])]
    totals = np.add.reduceat(source.count_tiles(candidates).cpu().numpy(), starts, dtype=np.int64).tolist()
    # Scaling by items, not windows, allows for hubs that the sample missed. A sample of nothing suggests the worst.
    return [source.items * (tiles / items if items else 1) for tiles, items, _ in totals]


def allocate_plan(source: Source, geometry: Geometry, layout: Layout) -> tuple[Plan, bool]:
    """A plan that lacks only `Source.write_tiles`, and whether every line's columns ascend strictly."""
    height = geometry.height(layout.bands)
    windows = source.windows(height)
    counts = source.count_tiles([Candidate(layout.order, height, windows)])
    most_splits = max(windows, BUSY_WINDOWS)
    first_tiles, totals = counts.new_empty(windows + 1), counts.new_empty(5)
    pieces, siblings = counts.new_empty(windows + most_splits, 4), counts.new_empty(most_splits, 2)
    SCHEDULE(
        counts.device, 1, SCHEDULE_THREADS,
        counts=counts, windows=windows, shortest_piece=SHORTEST_PIECE, busy_windows=BUSY_WINDOWS,
        first_tiles=first_tiles, pieces=pieces, siblings=siblings, totals=totals,
    )  # fmt: skip
    lines = counts.new_empty(windows, height)

    tiles, piece_count, split_count, longest, unsorted = totals.tolist()
    columns, bits = counts.new_empty(tiles, TILE), counts.new_empty(tiles, height, dtype=torch.int64)
    sizes = (piece_count, split_count, longest, layout.bands, windows // source.patterns)
    return Plan(lines, first_tiles, columns, bits, pieces, siblings, *sizes), not unsorted


def _choose_layout(
    source: Source, geometry: Geometry, enough: float, likely: Order, last_resort: Callable[[], Order]
) -> Layout:
    """Keeps the given order if it needs no more than `enough` tiles, or unless another clearly helps."""
    choices = sorted({1, geometry.for_keys.tall_bands, geometry.tall_bands})

    def measure(*tried: Order) -> Iterator[Layout]:
        tiles = estimate_tiles(source, [(order, geometry.height(bands)) for order in tried for bands in choices])
        for order, counts in zip(tried, np.reshape(tiles, (len(tried), -1)).tolist()):
            fitting = [bands for bands, count in zip(choices, counts) if count * bands <= TALL_WASTE * counts[0]]
            yield Layout(order, fitting[-1], counts[0])

    layouts = list(measure(Order()) if likely.is_given else measure(Order(), likely))
    given, other = layouts[0], layouts[-1]
    if given.band_tiles <= enough or source.lines <= geometry.height(1):
        return given
    if other.band_tiles > REORDER_GAIN * given.band_tiles:
        (other,) = measure(last_resort())
    return other if other.band_tiles <= REORDER_GAIN * given.band_tiles else given
