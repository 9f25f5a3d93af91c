"""The fused engines on compact patterns, which they must not spell out."""

import random

import pytest
import torch
from compact_samples import as_entries, is_compact, random_ranges
from problems import BF16, EVERY_OPTION, F16, F32, SCORE_OPTIONS, Target, Variant, make_problem
from reference import assert_agrees
from steps import plans_in

from csr_attention import patterns, sparse_attention
from csr_attention.engines.fused import marks
from csr_attention.engines.fused.tile import marker
from csr_attention.engines.fused.tile.plan import TILE, CondensedPlan, Geometry, MarkedPlan

pytestmark = [pytest.mark.gpu, pytest.mark.tiles]

CUDA = "cuda"
TILES, GATHER = Target(CUDA, "tile"), Target(CUDA, "gather")


def picked_blocks(size, *, rows=None, keys=1090):
    """Heads of their own, a line with nothing, and last blocks that are cut short."""
    rows = rows or 9 * size[0] - 7
    table = torch.randint(-1, -(-keys // size[1]), (2, 2, -(-rows // size[0]), 4))
    table[0, 1, 2] = -1
    return patterns.blocks(table, size, num_queries=rows, num_keys=keys)


LONG_RUNS = {
    "causal": lambda: patterns.causal(1150),
    "window": lambda: patterns.window(1300, 450, 300),
    "documents": lambda: patterns.documents([900, 3, 850], causal=True),
    "sinks": lambda: patterns.window(2200, 900) | patterns.global_tokens(2200, 4, causal=True),
    "blocks of 64": lambda: picked_blocks((64, 64)),
    "blocks of 128": lambda: picked_blocks((128, 128)),
    "few rows": lambda: patterns.window(5, 4500, query_start=4800),
    "few keys": lambda: patterns.full(2300, num_keys=120),
}
SHORT_RUNS = {
    "narrow window": lambda: patterns.window(700, 20, 9),
    "image": lambda: patterns.neighborhood((30, 41), 7),
    "blocks for each row": lambda: picked_blocks((1, 16), rows=200),
    "hubs": lambda: patterns.longformer(1500, 8, global_tokens=[0, 700]),
}


def problem_on(pattern, variant, **sizes):
    """The pattern on the GPU, and a problem for its spelled-out copy."""
    sizes = {"batch": pattern.shape[0], "heads": 2, **sizes}
    return pattern.to(CUDA), make_problem(variant, pattern.to_dense().to(torch.int8), CUDA, **sizes)


def check(target, pattern, problem, **kwargs):
    def attend(offset, columns, **arguments):
        return target.attend_with_lse(offset=pattern, **arguments)

    assert_agrees(attend, *problem, **kwargs)


def formats(pattern):
    return {type(plan) for plan in plans_in(pattern)}


@pytest.mark.parametrize("options", ["", SCORE_OPTIONS], ids=["plain", "options"])
@pytest.mark.parametrize("name", LONG_RUNS)
def test_tile_marks_long_runs(name, options):
    pattern, problem = problem_on(LONG_RUNS[name](), Variant(F16, options=options))
    check(TILES, pattern, problem)
    assert is_compact(pattern) and formats(pattern) == {MarkedPlan}


@pytest.mark.parametrize("name, kv_heads", [("window", 4), ("blocks of 128", 4), ("documents", 1)])
def test_wide_and_packed_heads(name, kv_heads):
    pattern, problem = problem_on(LONG_RUNS[name](), Variant(BF16, 128, 128), heads=4, kv_heads=kv_heads)
    check(TILES, pattern, problem)
    assert is_compact(pattern) and formats(pattern) == {MarkedPlan}


@pytest.mark.parametrize("options", ["", "dropout"], ids=["plain", "dropout"])
@pytest.mark.parametrize("name", SHORT_RUNS)
def test_tile_condenses_short_runs(name, options):
    pattern, problem = problem_on(SHORT_RUNS[name](), Variant(F16, options=options))
    check(TILES, pattern, problem)
    assert is_compact(pattern) and formats(pattern) == {CondensedPlan}


@pytest.mark.parametrize("options", ["", EVERY_OPTION], ids=["plain", "options"])
@pytest.mark.parametrize("name", [*SHORT_RUNS, "blocks of 64", "few rows", "few keys"])
def test_gather_walks_runs(name, options):
    pattern, problem = problem_on((LONG_RUNS | SHORT_RUNS)[name](), Variant(F32, options=options))
    check(GATHER, pattern, problem)
    assert is_compact(pattern)


@pytest.mark.parametrize("target", [TILES, GATHER], ids=["tile", "gather"])
def test_random_ranges(target):
    for _ in range(12):
        pattern, mask = random_ranges(random.randint(60, 400), random.randint(60, 400), heads=(2, 2))
        if mask.any():
            check(target, *problem_on(pattern, Variant(target.dtype)), few_elements=True)


@pytest.mark.parametrize("query_start", [0, -700, 64, 333, 5000, torch.tensor([-2000, 129])], ids=str)
def test_causality_hides_whole_tiles(query_start):
    pattern, problem = problem_on(patterns.full(900, num_keys=1100), Variant(F16, options=SCORE_OPTIONS), batch=2)
    query_start = query_start.to(CUDA) if isinstance(query_start, torch.Tensor) else query_start
    check(TILES, pattern, problem.having(query_start=query_start, attn_mask=None))
    assert formats(pattern) == {MarkedPlan}


@pytest.mark.parametrize("options", ["", SCORE_OPTIONS], ids=["plain", "options"])
@pytest.mark.parametrize("where", ["query", "key", "value"])
def test_a_nan_reaches_just_what_it_does_on_entries(where, options):
    pattern, problem = problem_on(LONG_RUNS["documents"](), Variant(F16, options=options))
    problem.arguments[where][0, 1, 890] = torch.nan
    found, expected = TILES.run(problem.having(offset=pattern, columns=None)), GATHER.run(problem)
    assert expected["dquery"].isnan().any() and not expected["dquery"][:, :, 900:].isnan().any()
    torch.testing.assert_close(found, expected, rtol=4e-3, atol=4e-3, equal_nan=True)


def test_a_nan_with_dropout_on_short_runs():
    pattern, problem = problem_on(SHORT_RUNS["image"](), Variant(F16, options="dropout"))
    problem.arguments["value"][0, 1, 600] = torch.nan
    found, expected = TILES.run(problem.having(offset=pattern, columns=None)), GATHER.run(problem)
    torch.testing.assert_close(found, expected, rtol=4e-3, atol=4e-3, equal_nan=True)


@pytest.mark.parametrize("room", [0, 7])
def test_partial_tiles_without_room_get_their_bits_from_the_runs(monkeypatch, room):
    numbered = marks.numbered
    monkeypatch.setattr(marks, "numbered", lambda pattern, grid, _: numbered(pattern, grid, room))
    check(TILES, *problem_on(LONG_RUNS["documents"](), Variant(F16)))


def decoded(plan, columns):
    """Whether each tile is listed, and whether it is full, as `[windows, places]`."""
    bits = (plan.tiles.marks.cpu()[..., None] >> torch.arange(32) & 1).bool()
    return (bits[:, :, half].flatten(1)[:, : -(-columns // TILE)] for half in range(2))


@pytest.mark.parametrize("geometry", [Geometry(1, 1), Geometry(1, 3, 2), Geometry(4, 3)], ids=str)
@pytest.mark.parametrize("busy_warps", [1, 1 << 20], ids=["a warp to a window", "a warp to a word"])
def test_marks_are_the_tiles_that_hold_entries(monkeypatch, geometry, busy_warps):
    monkeypatch.setattr(marks, "BUSY_WARPS", busy_warps)
    starts = torch.randint(9000, (1, 2, 7, 3))
    pattern = patterns.ranges(starts, (starts + torch.randint_like(starts, 2500)).clamp(max=9000), 9000, height=650)
    mask, pattern = pattern.to_dense()[0], pattern.to(CUDA)
    plans = marker.forward_plan(pattern, geometry), marker.transposed_plan(pattern, geometry)
    for plan, cells in zip(plans, (mask, mask.mT)):
        _, lines, columns = cells.shape
        tiles = torch.nn.functional.pad(cells, (0, -columns % TILE, 0, -lines % plan.height))
        counts = tiles.unflatten(2, (-1, TILE)).unflatten(1, (-1, plan.height)).sum((2, 4)).flatten(0, 1)
        listed, full = decoded(plan, columns)
        assert torch.equal(listed, counts > 0) and torch.equal(full & listed, counts == TILE * plan.height)
        assert torch.equal(plan.tiles.before[:, -1].cpu(), listed.sum(1).int())
        assert len(plan.bits) == (listed & ~full).sum()


def test_a_step_on_more_than_four_billion_entries():
    n, reach = 1 << 20, 4200
    pattern = patterns.window(n, reach, device=CUDA) | patterns.global_tokens(n, 4, causal=True, device=CUDA)
    query, key, value, grad = (torch.randn(1, 1, n, 32, dtype=F16, device=CUDA, requires_grad=True) for _ in range(4))
    out = sparse_attention(query, key, value, pattern)
    found = out, *torch.autograd.grad(out, (query, key, value), grad)
    assert pattern.nnz > 1 << 32 and is_compact(pattern)
    assert 8 * pattern.nbytes < pattern.nnz  # with all its plans, under a bit an entry

    rows = torch.arange(n - 100, n, device=CUDA)  # no earlier row sees these keys
    keys = torch.cat([torch.arange(4), torch.arange(n - 100 - reach, n)]).to(CUDA)
    q, k, v = (t[0, 0, at].double().detach().requires_grad_() for t, at in ((query, rows), (key, keys), (value, keys)))
    is_listed = (keys < 4) | ((keys <= rows[:, None]) & (keys >= rows[:, None] - reach))
    exact = (q @ k.T * 32**-0.5).masked_fill(~is_listed, -torch.inf).softmax(1) @ v
    for ours, theirs in zip(found, (exact, *torch.autograd.grad(exact, (q, k, v), grad[0, 0, rows].double()))):
        error = ours[0, 0, rows] - theirs[-100:]
        assert error.norm() <= 2 * torch.finfo(F16).eps * theirs[-100:].norm()


def test_both_storages_drop_the_same_entries():
    pattern, problem = problem_on(LONG_RUNS["window"](), Variant(F16, options=SCORE_OPTIONS))
    found, expected = (TILES.run(problem.having(offset=each, columns=None)) for each in (pattern, as_entries(pattern)))
    torch.testing.assert_close(found, expected, rtol=4e-3, atol=4e-3)
