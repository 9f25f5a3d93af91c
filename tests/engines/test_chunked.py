"""The chunked engine with each kind of chunk forced in turn, on both storages; and its memory."""

import math
from unittest import mock

import pytest
import torch
from problems import EVERY_OPTION, F64, Target, Variant, make_counts, make_problem, random_problem

from csr_attention import Pattern, patterns, sparse_attention
from csr_attention.call.options import OPTIONS
from csr_attention.diagnostics.measure import peak_bytes
from csr_attention.engines.chunked import cells, costs, products
from csr_attention.engines.chunked.engine import Chunked
from csr_attention.engines.chunked.plan import Panel, Table, plan_for
from csr_attention.pattern.storage.runs import Runs

SMALL = costs.CPU._replace(band=24, room=1500, chunk_seconds=1e-12)
"""So little room that small problems are cut by rows, keys and heads."""
RATES = {
    "slices": SMALL._replace(gather_seconds=1.0, table_seconds=1.0),
    "gathered": SMALL._replace(slice_seconds=1.0, gather_seconds=0.0, table_seconds=1.0),
    "tables": SMALL._replace(chunk_seconds=1e3, room=10**7),
    "pieces": SMALL._replace(band=1, room=300, slice_seconds=1.0, gather_seconds=1.0),
}


@pytest.fixture(params=RATES)
def chunked(request, monkeypatch, device):
    for name in ("CPU", "ACCELERATOR"):
        monkeypatch.setattr(costs, name, RATES[request.param])
    return Target(device, "chunked")


def compact(height, device, rows=29, keys=61):
    """Two heads of overlapping and empty ranges."""
    starts = torch.randint(keys, (1, 2, -(-rows // height), 3))
    stops = starts + torch.randint(-5, 25, starts.shape)
    pattern = patterns.ranges(starts, stops.clamp(0, keys).maximum(starts), keys, height=height, num_queries=rows)
    assert isinstance(pattern.storage, Runs)
    return pattern.to(device)


def problem_on(pattern, options, **heads):
    problem = make_problem(Variant(F64, 5, 3, options), pattern.to_dense().cpu().char(), pattern.device, **heads)
    return problem.having(offset=pattern, columns=None)


def chunks_of(pattern, features=128):
    return plan_for(pattern, costs.Costs(costs.CPU, 8, 1, features, 0, 1))[0, 0]


@pytest.mark.parametrize("name", ["ragged", "repeats"])
def test_entries(chunked, name):
    counts = make_counts(name, 19, 45, 1, 2)
    variant = Variant(F64, 5, 3, EVERY_OPTION)
    chunked.check(make_problem(variant, counts, chunked.device, batch=2, heads=4, kv_heads=2, shuffle=True, padding=-1))


@pytest.mark.parametrize("height", [1, 7])
def test_runs(chunked, height):
    chunked.check(problem_on(compact(height, chunked.device), "masks bias dropout edge_value", heads=4, kv_heads=2))


RECURRING = {
    "window": lambda: patterns.window(90, 20, 7),
    "global tokens": lambda: patterns.longformer(90, 5, global_tokens=2),
    "two bands": lambda: patterns.ranges(*(torch.arange(90)[:, None] + torch.tensor([[[0, 80]], [[9, 87]]])), 176),
    "tall lines": lambda: patterns.ranges(torch.arange(45) * 3, torch.arange(45) * 3 + 13, 145, height=2),
    "more rows than keys": lambda: patterns.ranges(torch.arange(90) // 6, torch.arange(90) // 6 + 17, 31),
}


@pytest.mark.parametrize("heads, kv_heads, options", [(2, 2, ""), (1, 1, EVERY_OPTION), (4, 2, EVERY_OPTION)])
@pytest.mark.parametrize("as_entries", [False, True], ids=["runs", "entries"])
@pytest.mark.parametrize("name", RECURRING)
def test_panels_that_recur(monkeypatch, device, name, as_entries, heads, kv_heads, options):
    for rates in ("CPU", "ACCELERATOR"):
        monkeypatch.setattr(costs, rates, SMALL._replace(room=12_000, chunk_seconds=1e-6, table_seconds=1.0))
    pattern = RECURRING[name]().to(device)
    if as_entries:
        pattern = Pattern(pattern.offset, pattern.columns, pattern.shape[3])
    stacks = mock.Mock(wraps=cells.StackCells)
    monkeypatch.setattr(cells, "StackCells", stacks)
    Target(device, "chunked").check(problem_on(pattern, options, batch=1, heads=heads, kv_heads=kv_heads))
    assert max(len(call.args[2]) for call in stacks.call_args_list) >= (2 if heads == kv_heads else 1)


@pytest.fixture
def by_strips(monkeypatch):
    monkeypatch.setattr(costs, "CPU", SMALL._replace(room=20_000, chunk_seconds=1e-6, table_seconds=1.0))
    monkeypatch.setattr(costs, "STRIP_WIDTHS", range(1, 25))
    strips = mock.Mock(wraps=products.sum_over_sliding_rows)
    monkeypatch.setattr(products, "sum_over_sliding_rows", strips)
    yield Target("cpu", "chunked")
    assert strips.called


@pytest.mark.parametrize("options", ["", EVERY_OPTION])
@pytest.mark.parametrize("name", ["window", "tall lines"])
def test_slices_that_overlap_add_up_by_strips(by_strips, name, options):
    by_strips.check(problem_on(RECURRING[name](), options, batch=1, heads=1, kv_heads=1))


@pytest.mark.parametrize("name", ["query", "key", "value", "grad_out"])
def test_poison_does_not_spread_along_strips(by_strips, name):
    problem = problem_on(patterns.window(200, 29), "", batch=1, heads=1, kv_heads=1)
    clean = by_strips.run(problem)
    (problem.grad_out if name == "grad_out" else problem.arguments[name])[:, :, 100] = math.inf
    found, spared = by_strips.run(problem), [*range(71), *range(130, 200)]
    for result in ("out", "dquery", "dkey", "dvalue"):
        torch.testing.assert_close(found[result][:, :, spared], clean[result][:, :, spared], rtol=0, atol=0)


@pytest.mark.parametrize("seed", range(12))
def test_a_row_that_differs_is_no_copy(monkeypatch, seed):
    monkeypatch.setattr(costs, "CPU", SMALL._replace(room=12_000, chunk_seconds=1e-6, table_seconds=1.0))
    torch.manual_seed(seed)
    bounds = torch.arange(70) + torch.tensor([[1], [17]])
    bounds[seed % 2, torch.randint(70, (2,))] += seed // 2 % 2 * 2 - 1
    pattern = patterns.ranges(*bounds, 88)
    if seed % 3 == 0:
        pattern = Pattern(pattern.offset, pattern.columns, 88)
    Target("cpu", "chunked").check(problem_on(pattern, "bias", batch=1, heads=1, kv_heads=1))


@pytest.mark.parametrize("name", ["query", "key", "value", "grad_out"])
def test_poison_stays_with_the_rows_that_list_it(chunked, name):
    pattern = patterns.window(24, 2, device=chunked.device)
    problem = problem_on(pattern, "edge_key edge_value", heads=2, kv_heads=1)
    clean = chunked.run(problem)
    (problem.grad_out if name == "grad_out" else problem.arguments[name])[:, :, 10] = math.inf
    found, spared = chunked.run(problem), [*range(8), *range(13, 24)]
    for result in ("out", "lse", "dquery", "dkey", "dvalue"):
        torch.testing.assert_close(found[result][:, :, spared], clean[result][:, :, spared], rtol=0, atol=0)
    assert not found["dquery"][:, :, 10].isfinite().any()


def test_a_hidden_key_whose_products_overflow_stays_hidden(device):
    target = Target(device, "chunked")
    problem = target.problem(make_counts("full", 200, 200), "masks", heads=2)
    clean = target.run(problem)
    for name in ("key", "value"):
        problem.arguments[name].masked_fill_(~problem.arguments["key_padding_mask"][:, None, :, None], 3e38)
    torch.testing.assert_close(target.run(problem), clean, rtol=0, atol=0)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(40))
def test_random_problems_in_small_chunks(chunked, monkeypatch, seed):
    for name in ("CPU", "ACCELERATOR"):
        monkeypatch.setattr(costs, name, getattr(costs, name)._replace(room=20_000))
    chunked.check(random_problem(seed, chunked)[0], few_elements=True)


def test_it_takes_every_option():
    assert set(Chunked.options) == set(OPTIONS)


@pytest.mark.gpu
def test_a_capture_is_refused():
    x, pattern = torch.randn(1, 1, 24, 4, device="cuda"), patterns.window(24, 7, device="cuda")
    sparse_attention(x, x, x, pattern, engine="chunked")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="cannot capture"):
        sparse_attention(x + 1, x, x, pattern, engine="chunked")


def test_a_window_becomes_slices_and_global_keys_are_gathered():
    assert all(isinstance(chunk, Panel) and chunk.jumps is None for chunk in chunks_of(patterns.window(2048, 255)))
    last = chunks_of(patterns.longformer(4096, 64, global_tokens=8))[-1]
    assert last.jumps is not None and last.width == 8 + 64 + len(last.rows)


@pytest.mark.parametrize("pattern", [patterns.window(65_536, 255), patterns.longformer(65_536, 64, global_tokens=8)])
def test_the_plan_of_a_long_window_is_short(pattern):
    assert len(chunks_of(pattern)) < 16


def test_rows_that_share_no_keys_become_tables():
    chunks = chunks_of(patterns.random(1000, 8, num_keys=100_000))
    assert all(isinstance(chunk, Table) for chunk in chunks)
    assert torch.cat([chunk.rows for chunk in chunks]).sort().values.tolist() == list(range(1000))


def test_a_compact_pattern_is_never_spelled_out(chunked, monkeypatch):
    problem = problem_on(compact(7, chunked.device), "masks bias dropout", heads=2)
    monkeypatch.setattr(Runs, "entries", lambda *_: pytest.fail("spelled out"))
    assert chunked.run(problem)["out"].any()


@pytest.mark.parametrize(
    "build",
    [
        lambda n: patterns.ranges(torch.tensor([0]), torch.tensor([n]), n, height=32),
        lambda n: Pattern(torch.tensor([0, 4 * n]), torch.randint(n, (4 * n,)), n),
    ],
    ids=["shared keys", "one row"],
)
def test_working_memory_does_not_grow_with_the_rows_length(monkeypatch, build):
    monkeypatch.setattr(costs, "CPU", costs.CPU._replace(room=1 << 15))

    def working_bytes(n):
        pattern = build(n)
        query, key = torch.randn(1, 1, pattern.shape[2], 2, requires_grad=True), torch.randn(1, 1, n, 2)
        step = lambda: sparse_attention(query, key, key, pattern, engine="chunked").sum().backward()  # noqa: E731
        return peak_bytes(step, query.device) - 2 * key.nbytes

    assert working_bytes(40_000) < 1.2 * working_bytes(10_000)
