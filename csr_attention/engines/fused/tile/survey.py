"""Surveys a measured pattern: the order of its rows, and how many tiles it has. See kernels/plan/survey.cuh.

A survey does not depend on the heads, so it is launched behind a pattern's check, and the check's wait brings its
findings. They are enough to choose the engine and to write any plan, so nothing waits again. A pattern that had no
check on this device is surveyed at its first use.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor

from ....pattern import Pattern
from ....pattern.head_start import SURVEYS
from ....pattern.storage.cuda import FINDINGS, Check
from ....pattern.storage.radix import COUNT_DIGITS
from ....runtime.launch import load_together
from ....runtime.recipe import Recipe, routine_for
from ....runtime.store import Store
from ....runtime.structs import INT_BYTES, Pointer
from ..architectures import architecture_of
from ..totals import CLEAR_TOTALS
from . import orders, sources
from .orders import SAMPLE_BANDS
from .plan import MOST_BANDS, TILE
from .schedule import SCHEDULE, Cutting
from .sources import MOST_THREADS, SlotSource, Source, Windows

HEIGHTS = (TILE, 192, 128, 96, 48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1)
"""Every `Geometry.height`. The tallest take longest, and so start early."""
FEW_ITEMS = 1 << 14
"""No order could save enough of their tiles to pay for its launches."""
KEY_WINDOW_ITEMS = 16
"""With fewer items for each window of keys, those are not counted: the counts would outgrow the pattern."""
UNSORTED, REPEATS = 1, 2


class Heights(NamedTuple):
    of_windows: Annotated[tuple[int, ...], len(HEIGHTS)]


class Surveying(NamedTuple):
    bands: Windows
    positions: Pointer
    found: Pointer
    row_slots: Pointer
    key_slots: Pointer
    key_windows: int


class Sample(NamedTuple):
    tiles: int
    items: int


class Totals(NamedTuple):
    tiles: int
    longest: int
    splits: int


class Findings(NamedTuple):
    """See kernels/plan/findings.cuh."""

    order: int
    flaws: int
    has_counted_rows: int
    has_counted_keys: int
    key_items: int
    key_slots: Annotated[tuple[int, ...], MOST_BANDS]
    of_windows: Annotated[tuple[Totals, ...], 1 + MOST_BANDS]
    of_heights: Annotated[tuple[Sample, ...], len(HEIGHTS)]
    of_orders: Annotated[tuple[Sample, ...], orders.ORDERS]

    @staticmethod
    def of(numbers: Sequence[int]) -> "Findings":
        """Without the samples of orders, which the device has acted on."""
        each = iter(numbers)
        order, flaws, has_counted_rows, has_counted_keys, key_items, *key_slots = itertools.islice(each, 5 + MOST_BANDS)
        totals = tuple(itertools.islice(map(Totals, each, each, each), 1 + MOST_BANDS))
        samples: Any = tuple(itertools.islice(zip(each, each), len(HEIGHTS)))  # plain pairs take far less time
        return Findings(order, flaws, has_counted_rows, has_counted_keys, key_items, (*key_slots,), totals, samples, ())


SAMPLE_HEIGHTS = sources.for_each_source("plan/samples.cu", "sample_heights", Surveying, Heights, Findings)
COUNT_BANDS, SUM_WINDOWS = (
    sources.for_each_source("plan/census.cu", name, Surveying, Cutting) for name in ("count_bands", "sum_windows")
)


class Survey:
    found: Findings

    def __init__(self, rows: Source, findings: int) -> None:
        """Launches it. `findings` is the address of zeros."""
        key: Any = _declare, type(rows.struct)
        _compile_planner(rows.device, key[1])
        # [patterns, rows] int64: the row at each position; or None, if they are known to stand as given
        self.order: Tensor | None = routine_for(key, rows.device, _declare, rows, findings).run([])[0]

    def learn(self, findings: Sequence[int]) -> "Survey":
        self.found = Findings.of(findings)
        if self.found.order == orders.GIVEN:
            self.order = None
        return self

    def tensors(self) -> list[Tensor]:
        return [] if self.order is None else [self.order]

    def tiles_per_item(self, height: int, rows: int) -> float:
        """In a sample of windows of rows. One of nothing suggests the worst."""
        tiles, items = self.found.of_heights[HEIGHTS.index(height) if rows > min(height, TILE) else 0]
        return tiles / items if items else 1

    def key_slots_per_item(self, bands: int) -> float:
        return self.found.key_slots[bands - 1] / self.found.key_items if self.found.key_items else 1


def survey_of(pattern: Pattern) -> Survey:
    def build() -> Survey:
        found = torch.zeros(FINDINGS, dtype=torch.int64, device=pattern.device)
        return Survey(sources.rows_of(pattern), found.data_ptr()).learn(found.tolist())

    return pattern.derived(Survey, build)


def _survey_with(check: Check, store: Store) -> Callable[[], Survey] | None:
    rows = sources.of_entries(check.offset, check.columns, check.num_keys)
    if not (rows.items and rows.lines and rows.columns and architecture_of(rows.device).back_ends):
        return None
    store.put(Survey, survey := Survey(rows, check.findings_address))
    return lambda: survey.learn(check.findings)


@functools.cache
def _compile_planner(device: torch.device, kind: type) -> None:
    """One kernel of each file, side by side. Their launches would compile them one after another."""
    surveying = [by_source[kind] for by_source in (SAMPLE_HEIGHTS, COUNT_BANDS, orders.MIN_HASH)]
    writing = [sources.writing_kernel(each, device) for each in (kind, SlotSource)]
    load_together([*surveying, *writing, sources.COUNT_KEYS, SCHEDULE, COUNT_DIGITS, CLEAR_TOTALS], device)


def _declare(rows: Source, found: Pointer) -> Recipe:
    recipe, kind = Recipe(rows.device), type(rows.struct)
    if rows.items > FEW_ITEMS and rows.lines > TILE:
        table, positions = orders.add_best_order(recipe, rows, found)
    else:
        table = positions = None
        recipe.skip_outputs(1)
    bands = rows.cut(TILE, table)
    key_windows = rows.patterns * bands.words
    if key_windows * KEY_WINDOW_ITEMS > max(rows.items, FEW_ITEMS):
        key_windows = 0
    row_slots, key_slots = (recipe.scratch(count * INT_BYTES) for count in (bands.total, MOST_BANDS * key_windows))
    shared: dict[str, Any] = {"all": Surveying(bands, positions, found, row_slots, key_slots, key_windows)}
    sampling = (1 + len(HEIGHTS)) * SAMPLE_BANDS, rows.sampling_threads(bands)
    recipe.launch(SAMPLE_HEIGHTS[kind], *sampling, source=rows.struct, **shared, heights=Heights(HEIGHTS))
    recipe.launch(COUNT_BANDS[kind], bands.total, rows.threads(bands), source=rows.struct, **shared)
    recipe.launch(SUM_WINDOWS[kind], 1 + MOST_BANDS, MOST_THREADS, **shared, cutting=Cutting.with_room_for(0))
    return recipe


SURVEYS.append(_survey_with)
