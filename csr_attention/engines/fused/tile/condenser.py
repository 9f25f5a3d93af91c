"""The planner for any pattern. It orders the lines by counting samples of windows, and condenses their columns."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from ....pattern import Pattern
from . import orders, sources
from .plan import TILE, CondensedPlan, Geometry, Positions, Tiling
from .positions import count_bits, find_positions
from .schedule import schedule
from .sources import Candidate, Order, Source

SAMPLE_BANDS = 128
WELL_FILLED = 0.6
"""Above this fill, no other order is tried."""
REORDER_GAIN = 0.9
"""Another order scatters memory accesses, so it must leave at most this share of the tiles."""
TRANSPOSE_SLACK = 1.2
"""A transpose with at most this many times the forward's tiles is not worth rearranging."""


class Layout(NamedTuple):
    """How lines are arranged into windows, and what a sample says of the outcome."""

    order: Order
    bands: int
    band_tiles: float  # the tiles of all bands, if each band were a window


def survey(pattern: Pattern, geometry: Geometry) -> Layout:
    """The layout for the forward and the query pass. It costs far less than the plan."""

    def build() -> Layout:
        enough = pattern.nnz * geometry.pack / (WELL_FILLED * TILE * TILE)
        rows = sources.rows_of(pattern)
        return _choose_layout(rows, geometry, enough, orders.by_grid(rows), partial(orders.by_min_hash, rows))

    return pattern.derived(("tile layout", geometry), build)


def tiling(pattern: Pattern, geometry: Geometry) -> Tiling:
    layout = survey(pattern, geometry)
    return Tiling(layout.bands, layout.band_tiles)


def forward_plan(pattern: Pattern, geometry: Geometry) -> CondensedPlan | None:
    def build() -> CondensedPlan | None:
        source, layout = sources.rows_of(pattern), survey(pattern, geometry)
        plan, ascends = allocate_plan(source, geometry, layout)
        source.write_tiles(layout.order, plan)
        return plan if ascends or int(count_bits(plan.bits).sum()) == pattern.nnz else None

    return pattern.derived(("tile plan", geometry), build)


def transposed_plan(pattern: Pattern, geometry: Geometry) -> CondensedPlan:
    """Most patterns are near enough symmetric that the forward's layout suits it too."""

    def build() -> CondensedPlan:
        (_, _, rows, keys), forward = pattern.shape, _existing_plan(pattern, geometry)
        source, layout, for_keys = sources.keys_of(forward, keys), survey(pattern, geometry), geometry.for_keys
        same = layout.order if rows == keys else Order()
        layout = layout._replace(order=same, bands=min(layout.bands, for_keys.tall_bands))
        plan = allocate_plan(source, for_keys, layout)[0] if geometry.pack == 1 else None
        if plan is None or len(plan.bits) * plan.bands > TRANSPOSE_SLACK * len(forward.bits) * forward.bands:
            enough = TRANSPOSE_SLACK * unpacked_tiles(pattern, geometry)
            layout = _choose_layout(source, for_keys, enough, same, partial(orders.by_middle_slot, source))
            plan, _ = allocate_plan(source, for_keys, layout)
        source.write_tiles(layout.order, plan)
        return plan

    return pattern.derived(("transposed tile plan", geometry), build)


def unpacked_tiles(pattern: Pattern, geometry: Geometry) -> float:
    layout = survey(pattern, geometry)
    if geometry.pack == 1:
        return layout.band_tiles
    ways = [(layout.order, TILE)]
    return pattern.derived(("unpacked tiles", geometry), lambda: estimate_tiles(sources.rows_of(pattern), ways)[0])


def positions(pattern: Pattern, geometry: Geometry, *, is_transposed: bool) -> Positions:
    forward = _existing_plan(pattern, geometry)
    plans = (transposed_plan(pattern, geometry), forward) if is_transposed else (forward,)
    return pattern.derived(("tile positions", geometry, is_transposed), lambda: find_positions(pattern, *plans))


def estimate_tiles(source: Source, ways: Sequence[tuple[Order, int]]) -> list[float]:
    """The tiles under each (order, window height), from samples, with one host sync."""
    lines = SAMPLE_BANDS * ways[0][1]
    candidates = [Candidate(order, height, min(source.windows(height), lines // height)) for order, height in ways]
    starts = [0, *itertools.accumulate(candidate.sample for candidate in candidates[:-1])]
    totals = np.add.reduceat(source.count_tiles(candidates).cpu().numpy(), starts, dtype=np.int64).tolist()
    # Scaling by items, not windows, allows for hubs that the sample missed. A sample of nothing suggests the worst.
    return [source.items * (tiles / items if items else 1) for tiles, items, _ in totals]


def allocate_plan(source: Source, geometry: Geometry, layout: Layout) -> tuple[CondensedPlan, bool]:
    """A plan that lacks only `Source.write_tiles`, and whether every line's columns ascend strictly."""
    height = geometry.height(layout.bands)
    windows = source.windows(height)
    counts = source.count_tiles([Candidate(layout.order, height, windows)])
    lines = counts.new_empty(windows, height)
    work, first_tiles, ascends = schedule(counts)
    columns, bits = (
        counts.new_empty(work.tile_count, TILE),
        counts.new_empty(work.tile_count, height, dtype=torch.int64),
    )
    plan = CondensedPlan(work, layout.bands, height, windows // source.patterns, lines, first_tiles, columns, bits)
    return plan, ascends


def _existing_plan(pattern: Pattern, geometry: Geometry) -> CondensedPlan:
    plan = forward_plan(pattern, geometry)
    assert plan is not None, "the choice of engine asks plan_refusal first"
    return plan


def _choose_layout(
    source: Source, geometry: Geometry, enough: float, likely: Order, last_resort: Callable[[], Order]
) -> Layout:
    """Keeps the given order if it needs no more than `enough` tiles, or unless another clearly helps."""
    choices = geometry.choices

    def measure(*tried: Order) -> Iterator[Layout]:
        tiles = estimate_tiles(source, [(order, geometry.height(bands)) for order in tried for bands in choices])
        for order, counts in zip(tried, np.reshape(tiles, (len(tried), -1)).tolist()):
            yield Layout(order, geometry.tallest(counts), counts[0])

    layouts = list(measure(Order()) if likely.is_given else measure(Order(), likely))
    given, other = layouts[0], layouts[-1]
    if given.band_tiles <= enough or source.lines <= geometry.height(1):
        return given
    if other.band_tiles > REORDER_GAIN * given.band_tiles:
        (other,) = measure(last_resort())
    return other if other.band_tiles <= REORDER_GAIN * given.band_tiles else given
