"""The format of tile plans, checked on the plain planner, and the GPU's planner against that one."""

import dataclasses
import functools

import plain_planner
import pytest
import torch
from problems import make_counts, to_csr

from csr_attention import Pattern, patterns
from csr_attention.engines.fused.marks import Grid
from csr_attention.engines.fused.tile import condenser, extents, orders, sources, survey
from csr_attention.engines.fused.tile.plan import TILE, Geometry
from csr_attention.engines.fused.tile.positions import by_table, count_bits
from csr_attention.engines.fused.tile.schedule import Cutting, Expected
from csr_attention.pattern.storage.cuda import FINDINGS
from csr_attention.runtime import recipe, structs
from csr_attention.runtime.cache import Cache

CUDA = "cuda"
SWEEP = 131_072
"""The columns that the GPU planner's bitmap holds at a time."""
USUAL = Geometry(pack=1, tall_bands=3)


def with_tiles(test):
    return pytest.mark.gpu(pytest.mark.tiles(test))


def counted(name, rows, keys, *heads, **csr_options):
    return Pattern(*to_csr(make_counts(name, rows, keys, *heads), **csr_options), keys)


def unsorted(pattern):
    """A pattern of one head, with each row's columns shuffled."""
    shuffle = torch.randperm(pattern.nnz)
    shuffle = shuffle[pattern.rows[0, 0, shuffle].argsort(stable=True)]
    return Pattern(pattern.offset, pattern.columns[..., shuffle], pattern.shape[3])


def far_apart():
    """Rows that reach four sweeps, with keys on both sides of the first's end, and a stretch that nobody lists."""
    table = torch.randint(3 * SWEEP, (150, 40))
    table = torch.where(table < 3 * SWEEP // 2, table, table + 2 * SWEEP)
    table[::3, :4] = torch.tensor([0, SWEEP - 1, SWEEP, 5 * SWEEP])
    table[64:128] = table[64:128].clamp(min=SWEEP + 70)
    return patterns.top_k(table, 5 * SWEEP + 1)


def scattered(lacks=(), **csr_options):
    """So thick that no window saves a tile, in heads enough for a full transposed plan. Four of them lack some keys."""
    counts = (torch.rand(2, 12, 570, 530) < 0.3).long()
    counts[0, :4, :, list(lacks)] = 0
    return Pattern(*to_csr(counts, **csr_options), 530)


SMALL = {
    "one entry": lambda: counted("full", 1, 1),
    "band": lambda: counted("band", 500, 500),
    "full": lambda: counted("full", 192, 128),
    "unsorted": lambda: counted("band", 450, 450, shuffle=True),
    "padded": lambda: counted("ragged", 300, 300, spare=7, padding=-1),
    "heads": lambda: counted("gaps", 400, 400, 2, 3, shuffle=True, spare=3, padding=5),
    "hubs": lambda: counted("hubs", 2100, 2100),
    "grid": lambda: counted("grid", 1210, 1210),
    "dilated": lambda: counted("dilated", 1030, 1030),
    "shuffled": lambda: counted("shuffled", 1000, 1000, 1, 2),
    "wide": lambda: counted("ragged", 65, 1500, 1, 2),
    "narrow": lambda: counted("ragged", 1500, 63, 2, 1),
}
LARGE = {
    "every key in every window": scattered,
    "nearly every key": lambda: scattered(lacks=[0, 63, 300]),
    "all but the last keys": lambda: scattered(lacks=range(500, 530)),
    "every key, unsorted": lambda: scattered(shuffle=True),
    "many keys": far_apart,
    "many keys, unsorted": lambda: unsorted(far_apart()),
    "across a sweep's end": lambda: patterns.top_k(torch.randint(SWEEP - 900, SWEEP + 900, (150, 70)), 3 * SWEEP),
    "many rows": lambda: patterns.top_k(torch.randint(-900, 100, (2 * SWEEP + 5, 1)), 100),
    "long rows": lambda: unsorted(patterns.window(9000, 2) | patterns.global_tokens(9000, [3, 4, 8999])),
}
SHAPES = [(1, 1), (1, 3), (1, 2), (4, 3), (16, 1), (32, 2)]
"""Packed heads, and bands."""


def random_order(pattern, dim):
    return torch.rand(pattern.shape[0] * pattern.shape[1], pattern.shape[dim]).argsort(1)


def set_bits(plan):
    """The tile, the line of the window and the slot of every bit, in that order."""
    return (plan.bits[..., None] >> torch.arange(TILE) & 1).nonzero(as_tuple=True)


def decode(plan):
    """The head, line and column of every bit."""
    tile, line, slot = set_bits(plan)
    window = torch.arange(len(plan.lines)).repeat_interleave(plan.first_tiles.diff())[tile]
    return window // plan.windows_per_pattern, plan.lines[window, line].long(), plan.columns[tile, slot].long()


def triples(*splits):
    return sorted(zip(*(split.tolist() for split in splits)))


def assert_positions_are_right(pattern, plan, positions, *, transposed):
    tile, line, _ = set_bits(plan)
    word = tile * plan.height + line
    bits_before = torch.arange(len(word)) - torch.searchsorted(word, word)
    place = positions.entries.cpu()[positions.first.cpu()[tile, line] + bits_before].long()
    head, *ends = decode(plan)
    row, key = reversed(ends) if transposed else ends
    assert pattern.listed.flatten(0, 1)[head, place].all()
    assert torch.equal(pattern.rows.flatten(0, 1)[head, place].long(), row)
    assert torch.equal(pattern.columns.flatten(0, 1)[head, place].long(), key)


# The format


@pytest.fixture(params=list(zip(SMALL, SHAPES * 2)), ids=lambda param: param[0])
def plain(request):
    """A pattern, and its two plans under random orders."""
    name, (pack, bands) = request.param
    pattern = SMALL[name]()
    rows, keys = random_order(pattern, 2), random_order(pattern, 3)
    forward = plain_planner.forward_plan(pattern, rows, bands * TILE // pack, bands)
    return pattern, forward, plain_planner.transposed_plan(pattern, rows, keys, bands * TILE, bands)


def test_a_plan_worked_by_hand():
    pattern = Pattern(torch.tensor([0, 2, 3, 4]), torch.tensor([9, 4, 7, 9]), 10)
    order = torch.tensor([[2, 0, 1]])
    plan = plain_planner.forward_plan(pattern, order, 2, 1)
    assert plan.lines.tolist() == [[2, 0], [1, -1]] and plan.first_tiles.tolist() == [0, 1, 2]
    assert plan.columns.tolist() == [[4] + [9] * 63, [7] * 64] and plan.bits.tolist() == [[0b10, 0b11], [1, 0]]

    plan = plain_planner.transposed_plan(pattern, order, torch.arange(10)[None], 5, 1)
    assert plan.columns.tolist() == [[0] * 64, [2, 0] + [1] * 62]
    assert plan.bits.tolist() == [[0, 0, 0, 0, 1], [0, 0, 0b100, 0, 0b011]]
    assert plain_planner.in_strips(11, 5, 2).tolist() == [0, 1, 5, 6, 2, 3, 7, 8, 4, 9, 10]


def test_every_entry_is_exactly_one_bit(plain):
    pattern, forward, transposed = plain
    head, row, key = pattern.to_dense().flatten(0, 1).nonzero(as_tuple=True)
    assert triples(*decode(forward)) == triples(head, row, key)
    assert triples(*decode(transposed)) == triples(head, key, row)


def test_only_a_windows_last_tile_has_spare_slots_and_they_repeat_its_last_column(plain):
    for plan in plain[1:]:
        tile, _, slot = set_bits(plan)
        used = torch.zeros_like(plan.columns, dtype=torch.bool).index_put_((tile, slot), torch.tensor(True))
        for first, end in plan.first_tiles.unfold(0, 2, 1).tolist():
            columns, count = plan.columns[first:end].flatten(), int(used[first:end].sum())
            assert used[first:end].flatten()[:count].all() and len(columns) - count < TILE
            assert len(columns[:count].unique()) == count and (columns[count:] == columns[count - 1 : count]).all()


def test_every_line_stands_once_and_padding_comes_last(plain):
    pattern, *plans = plain
    for plan, length in zip(plans, pattern.shape[2:]):
        lines = plan.lines.view(pattern.shape[0] * pattern.shape[1], -1)
        assert (lines[:, :length].sort().values == torch.arange(length)).all()
        assert (lines[:, length:] == -1).all() and lines.shape[1] - length < plan.height


def test_positions_lead_every_bit_to_its_entry(plain):
    pattern, forward, transposed = plain
    assert_positions_are_right(pattern, forward, by_table(pattern, forward), transposed=False)
    assert_positions_are_right(pattern, transposed, by_table(pattern, transposed, forward), transposed=True)


def test_count_bits(device):
    words = [0, -1, 2**63 - 1, -(2**63), *(1 << bit for bit in range(63))]
    words += torch.randint(-(2**63), 2**63 - 1, (500,)).tolist()
    assert count_bits(torch.tensor(words, device=device)).tolist() == [(word % 2**64).bit_count() for word in words]


# The GPU's planner


def on_cpu(plan):
    """Without its spare room."""
    moved = {name: field.cpu() for name, field in vars(plan).items() if isinstance(field, torch.Tensor)}
    assert (tiles := int(plan.first_tiles[-1])) <= len(plan.bits) == len(plan.columns)
    return dataclasses.replace(plan, **moved | {name: moved[name][:tiles] for name in ("columns", "bits")})


def order_of(plan, length):
    order = plan.lines.view(-1, plan.windows_per_pattern * plan.height)[:, :length].long()
    assert (order.sort().values == torch.arange(length)).all()
    return order


def assert_same_plan(found, expected):
    for name in ("lines", "first_tiles", "columns", "bits", "bands", "windows_per_pattern"):
        ours, theirs = getattr(found, name), getattr(expected, name)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, msg=functools.partial("{}: {}".format, name))
    assert_pieces_cover_each_window_once(found.work, found.first_tiles)


def assert_pieces_cover_each_window_once(work, first_tiles):
    assert len(work.pieces) == work.piece_count and len(work.siblings) == work.split_count
    listed = int((work.pieces[:, 0] >= 0).sum())
    pieces, siblings = work.pieces[:listed].tolist(), work.siblings.tolist()
    cut = sum(split >= 0 for *_, split in pieces)
    assert cut <= work.split_count and [split for *_, split in pieces] == [*range(cut), *[-1] * (listed - cut)]
    by_window = {window: [] for window in range(len(first_tiles) - 1)}
    for window, *rest in pieces:
        by_window[window].append(rest)
    for own, (first, end) in zip(by_window.values(), first_tiles.unfold(0, 2, 1).tolist()):
        begins, ends, splits = zip(*own)
        assert (first, *ends) == (*begins, end)
        if splits != (-1,):
            assert len(splits) > 1 and splits == tuple(range(splits[0], splits[0] + len(splits)))
            assert all(siblings[split] == [splits[0], len(splits)] for split in splits)
            assert all(begin < end for begin, end in zip(begins, ends))


def checked_plans(pattern, geometry):
    """Both plans, made as a call would make them, and compared with the plain planner's under the same orders."""
    moved = pattern.to(CUDA)
    forward = condenser.forward_plan(moved, geometry)
    forward, transposed = on_cpu(forward), on_cpu(condenser.transposed_plan(moved, geometry))
    rows, keys = order_of(forward, pattern.shape[2]), order_of(transposed, pattern.shape[3])
    assert_same_plan(forward, plain_planner.forward_plan(pattern, rows, geometry.height(forward.bands), forward.bands))
    expected = plain_planner.transposed_plan(pattern, rows, keys, transposed.bands * TILE, transposed.bands)
    assert_same_plan(transposed, expected)
    return forward, transposed


@with_tiles
@pytest.mark.parametrize("geometry", [USUAL, Geometry(1, 3, 2), Geometry(16, 3, 2)], ids=["narrow", "wide", "packed"])
@pytest.mark.parametrize("name", [*SMALL, *LARGE])
def test_the_gpu_planner_agrees_with_the_plain_one(name, geometry):
    checked_plans((SMALL | LARGE)[name](), geometry)


@with_tiles
@pytest.mark.parametrize("pack, bands", SHAPES)
@pytest.mark.parametrize("is_given, length", [(True, 410), (False, 410), (False, 333)], ids=["given", "rows", "both"])
def test_any_order_at_every_height(is_given, length, pack, bands):
    pattern = counted("ragged", 333, length, 1, 2, shuffle=bands == 1)
    moved = pattern.to(CUDA)

    rows = torch.arange(333).expand(2, -1) if is_given else random_order(pattern, 2)
    keys = rows if length == 333 else torch.arange(length).expand(2, -1)
    (ordered := survey.survey_of(moved)).order = None if is_given else rows.to(CUDA)

    def write(grid, forward=None):
        extent = extents.Extent(room := grid.windows * grid.places, Expected(room, None), Cutting.with_room_for(8))
        return condenser._write(moved, ordered, grid, bands, extent, forward)

    forward, _ = planned = write(Grid.of(moved, bands * TILE // pack))
    transposed, _ = write(Grid.of(moved, bands * TILE, True), planned)
    assert (forward.ascends, forward.keeps_order) == (bands > 1, is_given)
    assert transposed.keeps_order == (is_given or length != 333)
    assert_same_plan(on_cpu(forward), plain_planner.forward_plan(pattern, rows, bands * TILE // pack, bands))
    assert_same_plan(on_cpu(transposed), plain_planner.transposed_plan(pattern, rows, keys, bands * TILE, bands))


@with_tiles
@pytest.mark.parametrize("staged_bytes", [0, 3 * TILE * 8], ids=["none", "some"])
@pytest.mark.parametrize("name", ["band", "heads", "hubs", "many keys"])
def test_windows_whose_bits_do_not_fit_in_shared_memory(monkeypatch, name, staged_bytes):
    monkeypatch.setattr(recipe, "_general", Cache(recipe.RECIPES_KEPT))
    monkeypatch.setattr(sources, "_staged_bytes", lambda *sizes: staged_bytes)
    checked_plans((SMALL | LARGE)[name](), Geometry(1, 1))


@with_tiles
@pytest.mark.parametrize("shuffle", [False, True], ids=["sorted", "unsorted"])
def test_a_full_transposed_plan_has_room_to_spare_where_keys_are_unused(shuffle):
    pattern = scattered(lacks=range(192, 384), shuffle=shuffle)
    transposed = condenser.transposed_plan(pattern.to(CUDA), Geometry(1, 3))
    assert len(transposed.bits) > transposed.first_tiles[-1]
    checked_plans(pattern, Geometry(1, 3))


@with_tiles
def test_a_key_in_more_windows_than_a_long_line_has_slots():
    pattern = patterns.window(8400, 1) | patterns.global_tokens(8400, [5])
    forward, _ = checked_plans(pattern, Geometry(32, 1))
    assert (forward.columns == 5).any(1).sum() > 4096


@with_tiles
def test_hubs_are_cut_into_short_pieces():
    for plan in checked_plans(LARGE["long rows"](), USUAL):
        _, begins, ends, _ = plan.work.pieces.T
        assert plan.work.split_count > 0 and (ends - begins).max() <= plan.first_tiles.diff().max() / 4


@with_tiles
@pytest.mark.parametrize("rows", [80, 1024])
@pytest.mark.parametrize("is_even", [True, False], ids=["even", "in fours"])
def test_low_windows_count_as_even_only_if_they_are(rows, is_even):
    """Rows that are long and short in turn still give even bands."""
    table = torch.rand(rows, 3000).argsort()[:, :100]
    table[torch.arange(rows) % 8 >= (8 if is_even else 4), 10:] = -1
    plan = condenser.forward_plan(patterns.top_k(table.to(CUDA), 3000), Geometry(16, 1))
    assert (plan.work.even_tiles > 0) == is_even


@with_tiles
def test_positions_on_the_gpu():
    pattern, geometry = SMALL["heads"](), Geometry(2, 3)
    moved = pattern.to(CUDA)
    forward = condenser.forward_plan(moved, geometry)
    for plan, source in ((forward, None), (condenser.transposed_plan(moved, geometry), forward)):
        positions = condenser.positions(moved, geometry, is_transposed=source is not None)
        assert_positions_are_right(pattern, on_cpu(plan), positions, transposed=source is not None)


@with_tiles
@pytest.mark.parametrize(
    "build, order, most",
    [
        (lambda: patterns.neighborhood((64, 96), 9), orders.IN_STRIPS, 0.6),
        (lambda: patterns.window(4096, 32, 32, dilation=8), orders.IN_STRIPS, 0.3),
        (lambda: counted("shuffled", 3000, 3000), orders.BY_MIN_HASH, 0.3),
        (lambda: patterns.window(3000, 20, 20), orders.GIVEN, 1),
        (lambda: patterns.random(3000, 100), orders.GIVEN, 1),
    ],
    ids=["grid", "dilated", "shuffled", "window", "random"],
)
def test_lines_are_reordered_only_where_that_saves_tiles(build, order, most):
    pattern, geometry = build(), Geometry(1, 1)
    assert survey.survey_of(pattern.to(CUDA)).found.order == order
    as_given = plain_planner.forward_plan(pattern, torch.arange(pattern.shape[2])[None], TILE, 1)
    forward, transposed = (len(plan.bits) for plan in checked_plans(pattern, geometry))
    assert forward <= most * len(as_given.bits) and transposed <= 1.2 * forward


@with_tiles
@pytest.mark.parametrize(
    "build, side, width",
    [(lambda: patterns.neighborhood((61, 90), 9), 90, 8), (lambda: patterns.window(4099, 32, 32, dilation=8), 8, 1)],
    ids=["grid", "dilated"],
)
def test_rows_stand_in_strips_of_the_grid_that_is_found(build, side, width):
    pattern = build()
    order = survey.survey_of(pattern.to(CUDA)).order
    assert torch.equal(order[0].cpu(), plain_planner.in_strips(pattern.shape[2], side, width))


@with_tiles
@pytest.mark.parametrize("reach", [20, 60, 150])
def test_shuffled_keys_get_an_order_of_their_own(reach):
    window = patterns.window(6000, reach, reach)
    pattern = Pattern(window.offset, torch.randperm(6000)[window.columns])
    forward, transposed = checked_plans(pattern, Geometry(1, 1))
    assert forward.keeps_order and len(transposed.bits) <= 2 * len(forward.bits)


def three_bands():
    """Each lies in another sweep."""
    steps = torch.arange(150)
    return patterns.top_k(torch.arange(900)[:, None] + steps + steps // 50 * (SWEEP + 2000), 3 * SWEEP)


def shuffled_groups():
    """In two heads, tokens see those of their own group, wherever they are."""
    group = torch.rand(1, 2, 3000).argsort() // 50
    return Pattern.from_dense(group[..., None] == group[..., None, :])


COUNTED = {
    "window": lambda: patterns.window(3000, 100),
    "unsorted": lambda: unsorted(patterns.window(3000, 40, 40)),
    "global": lambda: patterns.longformer(5000, 64, global_tokens=3),
    "image": lambda: patterns.neighborhood((64, 70), 7),
    "shuffled heads": shuffled_groups,
    "not square": lambda: patterns.top_k(torch.arange(1000)[:, None] * 3 + torch.arange(90), 3100),
    "three sweeps": three_bands,
}


@with_tiles
@pytest.mark.parametrize("name", COUNTED)
def test_a_survey_counts_the_tiles_of_bands_and_of_keys(name):
    pattern = COUNTED[name]()
    (b, h, m, n), surveyed = pattern.shape, survey.survey_of(pattern.to(CUDA))
    found, order = surveyed.found, surveyed.order
    assert found.has_counted_rows and found.has_counted_keys
    rows = torch.arange(m).expand(b * h, -1) if order is None else order.cpu()
    keys = rows if m == n else torch.arange(n).expand(b * h, -1)
    plans = [plain_planner.forward_plan(pattern, rows, TILE, 1)]
    plans += [plain_planner.transposed_plan(pattern, rows, keys, bands * TILE, bands) for bands in (1, 2, 3)]
    for plan, totals in zip(plans, found.of_windows):
        assert (totals.tiles, totals.longest) == (len(plan.bits), plan.first_tiles.diff().max())


@with_tiles
@pytest.mark.parametrize("name", [*COUNTED, "hubs", "heads", "wide", "narrow", "many keys", "nearly every key"])
def test_the_room_holds_the_plan_at_every_height(name):
    pattern = (SMALL | LARGE | COUNTED)[name]()
    found = survey.survey_of(moved := pattern.to(CUDA))
    b, h, m, _ = pattern.shape
    head, _, row, key = plain_planner.entries_of(pattern)
    position = row if found.order is None else found.order.cpu().argsort(1)[head, row]
    for height in survey.HEIGHTS:
        window = torch.stack([head * m + position // height, key]).to(CUDA).unique(dim=1)[0]
        room = extents.of_rows(moved, found, Grid.of(moved, height)).room
        assert (-(-window.bincount(minlength=b * h) // TILE)).sum() <= room


def test_a_check_has_room_for_a_surveys_findings():
    assert structs._slot_count(survey.Findings) <= FINDINGS


def test_every_height_of_window_is_surveyed():
    heights = {Geometry(1 << shift, 3).height(bands) for shift in range(7) for bands in (1, 2, 3)}
    assert heights == {*survey.HEIGHTS}


@with_tiles
@pytest.mark.parametrize("keys", [5000, 3 * SWEEP], ids=["narrow", "wide"])
@pytest.mark.parametrize("shuffle", [False, True], ids=["sorted", "unsorted"])
@pytest.mark.parametrize("length", [20, 700, 2048, 2049, 4200])
def test_one_repeat_anywhere_is_found(length, shuffle, keys):
    """Rows of several lengths share a band, and all of them have the same first keys."""
    row = torch.randperm(keys)[:length]
    rows = [(row if shuffle else row.sort().values)[:count] for count in [length, 0, 9, length // 2] * 17 + [length]]
    offset = torch.tensor([0, *map(len, rows)]).cumsum(0).expand(1, 2, -1)
    columns = torch.cat(rows).repeat(1, 2, 1)

    def flaws(columns):
        return survey.survey_of(Pattern(offset.to(CUDA), columns.to(CUDA), keys)).found.flaws

    assert flaws(columns) == survey.UNSORTED * shuffle
    for start in offset[0, 0, [0, 60, 68]].tolist():
        for place, copied in [(1, 0), (7, 6), (8, 7), (length - 1, length - 2), (length - 1, 0)]:  # a thread reads 8
            repeating = columns.clone()
            repeating[0, 1, start + place] = columns[0, 1, start + copied]
            assert flaws(repeating) == survey.UNSORTED | survey.REPEATS, (start, place, copied)


@with_tiles
@pytest.mark.parametrize(
    "build, geometry",
    [
        (lambda: patterns.window(4096, 256), USUAL),
        (lambda: patterns.window(4096, 32, 32, dilation=8), USUAL),
        (lambda: patterns.documents([1500, 40, 900], causal=True), Geometry(1, 2)),
        (lambda: patterns.neighborhood((64, 64), 7), USUAL),
        (lambda: patterns.longformer(4096, 64, global_tokens=4), USUAL),
        (lambda: patterns.knn(torch.rand(4096, 3), 32), USUAL),
        (lambda: patterns.random(4096, 100), USUAL),
        (lambda: patterns.random(4096, 75), USUAL),
        (lambda: patterns.top_k(torch.randint(4096, (1, 2, 1024, 256)), 4096), Geometry(16, 2)),
    ],
    ids=["window", "dilated", "documents", "image", "longformer", "mesh", "random", "thinner", "top-k"],
)
def test_each_plan_takes_at_most_twice_the_bytes_of_the_csr(build, geometry):
    """The last copy gets drafts."""
    built = build().to(CUDA)
    for copies in range(3):
        pattern = Pattern(built.offset, built.columns, built.shape[3]) if copies else built
        for plan in (condenser.forward_plan(pattern, geometry), condenser.transposed_plan(pattern, geometry)):
            held = sum(field.untyped_storage().nbytes() for field in plan.tensors())
            assert held <= 2 * (pattern.offset.nbytes + pattern.columns.nbytes)
