import itertools
import math
import random

import pytest
import torch
from pattern_samples import as_lists, assert_is

from csr_attention import Pattern, patterns, sparse_attention
from csr_attention.pattern import conversions
from csr_attention.pattern.builders import neighbours as nearest
from csr_attention.pattern.builders import sampling


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(conversions, "CHUNK", 50)
    monkeypatch.setattr(nearest, "_CHUNK", 50)
    monkeypatch.setattr(sampling, "_CHUNK", 4096)


def placements(device, count=40):
    """`n`, the options that place the queries, and the grids of query positions and keys."""
    for _ in range(count):
        n, keys = random.randrange(12), random.randrange(16)
        starts = [random.randrange(-3, 14) for _ in range(2)]
        options, starts, keys = random.choice(
            [
                ({}, [0], n),
                ({"query_start": starts[0]}, starts[:1], max(starts[0], 0) + n),
                ({"query_start": starts[0], "num_keys": keys}, starts[:1], keys),
                ({"query_start": torch.tensor(starts), "num_keys": keys}, starts, keys),
            ]
        )
        i = torch.tensor(starts).view(-1, 1, 1, 1) + torch.arange(n)[:, None]
        yield n, {**options, "device": device}, *torch.broadcast_tensors(i, torch.arange(keys))


@pytest.mark.parametrize(("n", "keys"), [(0, 0), (3, 0), (0, 3), (4, 4), (2, 5)])
def test_full(device, n, keys):
    assert_is(patterns.full(n, num_keys=keys, device=device), torch.ones(n, keys), device)


def test_causal_window_and_strided(device):
    for n, options, i, j in placements(device):
        left, right, step = random.choice([0, 1, 3, 10**9]), random.randrange(4), random.choice([1, 2, 3, 10**9])
        in_step = (i - j) % step == 0
        assert_is(patterns.causal(n, **options), j <= i, device)
        near = (j >= i - left * step) & (j <= i + right * step)
        assert_is(patterns.window(n, left, right, step, **options), near & in_step, device)
        assert_is(patterns.strided(n, step, **options), in_step, device)
        assert_is(patterns.strided(n, step, causal=True, **options), in_step & (j <= i), device)


@pytest.mark.parametrize("causal", [False, True])
def test_global_tokens_longformer_and_bigbird(device, causal):
    for n, options, i, j in placements(device, 25):
        keys, count = j.shape[3], random.randrange(4)
        listed = [random.randrange(keys) for _ in range(count if keys else 0)]
        tokens, chosen = random.choice([(count, range(min(count, keys))), (listed, listed)])
        chosen = torch.tensor(chosen, dtype=torch.int64)
        hubs, allowed = torch.isin(i, chosen) | torch.isin(j, chosen), (j <= i) | (not causal)
        options |= {"causal": causal}
        assert_is(patterns.global_tokens(n, tokens, **options), hubs & allowed, device)
        near = ((i - j).abs() <= 4) & ((i - j) % 2 == 0)
        longformer = patterns.longformer(n, 2, global_tokens=tokens, dilation=2, **options)
        assert_is(longformer, (hubs | near) & allowed, device)
        far = patterns.random(n, 2, seed=5, heads=2, **options).to_dense().cpu()
        bigbird = patterns.bigbird(n, 1, global_tokens=tokens, random=2, seed=5, heads=2, **options)
        assert_is(bigbird, (hubs | far | ((i - j).abs() <= 1)) & allowed, device)


@pytest.mark.parametrize("lengths", [[], [0], [5], [2, 0, 3, 1], [[1, 4, 0], [2, 2, 1]]])
@pytest.mark.parametrize("causal", [False, True])
def test_documents(device, lengths, causal):
    rows = lengths if lengths and isinstance(lengths[0], list) else [lengths]
    ids = torch.tensor([[d for d, size in enumerate(row) for _ in range(size)] for row in rows])[:, None]
    mask = ids[..., None] == ids[..., None, :]
    assert_is(patterns.documents(lengths, causal=causal, device=device), mask.tril() if causal else mask, device)


@pytest.mark.parametrize("causal", [False, True])
def test_random_rows_have_distinct_keys_and_ignore_the_device(device, causal):
    for n, options, i, j in placements(device, 20):
        k = random.randrange(8)
        pattern = patterns.random(n, k, causal=causal, heads=2, **options)
        mask, allowed = pattern.to_dense().cpu(), (j <= i) | (not causal)
        assert_is(pattern, mask & allowed, device)
        assert (mask.sum(3) == allowed.sum(3).clamp(max=k)).all()
        assert pattern.equal(patterns.random(n, k, causal=causal, heads=2, **options | {"device": "cpu"}))


def test_random_depends_on_seed_batch_and_head_alone():
    state = torch.get_rng_state()
    pattern = patterns.random(50, 4, seed=1, batch=2, heads=2)
    heads = as_lists(pattern)
    others = as_lists(patterns.random(50, 4, seed=2))[0] + as_lists(patterns.random(50, 4, seed=1 + 2**32))[0]
    assert all(a != b for a, b in itertools.combinations(heads[0] + heads[1] + others, 2))
    assert pattern.equal(patterns.random(50, 4, seed=1, batch=2, heads=2))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("keys", "k"), [(2, 1), (3, 2), (5, 2), (10, 3), (37, 20)])
def test_random_is_uniform_over_keys_and_pairs(keys, k):
    n = 20_000
    mask = patterns.random(n, k, num_keys=keys).to_dense()[0, 0].double()
    share = torch.full((keys, keys), k * (k - 1) / (keys * (keys - 1))).fill_diagonal_(k / keys)
    assert ((mask.T @ mask - n * share).abs() <= 5 * (n * share * (1 - share)).sqrt()).all()


def test_decoding_sees_the_rows_of_the_whole_pattern(device):
    whole = as_lists(patterns.bigbird(40, 2, causal=True, heads=2, device=device))[0]
    for t in (0, 1, 17, 39):
        step = patterns.bigbird(1, 2, causal=True, heads=2, query_start=t, device=device)
        assert as_lists(step)[0] == [head[t : t + 1] for head in whole]


def neighbours(cell, side, size, step, border):
    box = [cell + (t - size // 2) * step for t in range(size)]
    if border == "wrap":
        return {x % side for x in box}
    if border == "clip":
        return {x for x in box if 0 <= x < side}
    return set(sorted(range(cell % step, side, step), key=lambda x: (abs(x - cell), x))[:size])


def test_neighborhood_and_axial(device):
    for _ in range(60):
        rank, border = random.randint(1, 3), random.choice(["shift", "clip", "wrap"])
        shape = [random.randint(0 if random.random() < 0.1 else 1, 12 // rank) for _ in range(rank)]
        size, step = ([random.randint(1, most) for _ in shape] for most in (6, 3))
        n, cells = math.prod(shape), list(itertools.product(*map(range, shape)))
        boxes = [[neighbours(*axis, border) for axis in zip(cell, shape, size, step)] for cell in cells]
        mask = torch.tensor([[all(x in line for x, line in zip(key, box)) for key in cells] for box in boxes])
        pattern = patterns.neighborhood(shape, size, dilation=step, border=border, device=device)
        assert_is(pattern, mask.view(n, n), device)

        coordinates, axis = torch.tensor(cells).view(n, rank), random.randrange(-rank, rank)
        differs = coordinates[:, None] != coordinates
        assert_is(patterns.axial(shape, device=device), differs.sum(2) <= 1, device)
        along = differs.sum(2) == differs[..., axis]
        assert_is(patterns.axial(shape, axis=axis, causal=True, device=device), along.tril(), device)


@pytest.mark.parametrize("k", [0, 1, 4, 30])
def test_knn(device, k):
    points, keys = torch.randn(2, 13, 3, dtype=torch.float64) + 1e8, torch.randn(9, 3, dtype=torch.float64) + 1e8

    def ranks(others):
        return (points[:, :, None] - others[..., None, :, :]).norm(dim=3).argsort().argsort()[:, None]

    assert_is(patterns.knn(points.to(device), k), ranks(points) < k, device)
    assert_is(patterns.knn(points.to(device), k, include_self=False), (ranks(points) > 0) & (ranks(points) <= k))
    assert_is(patterns.knn(points.to(device), k, keys=keys.to(device)), ranks(keys) < k, device)


def test_knn_tells_a_point_from_its_twins(device):
    points = torch.zeros(5, 2, device=device)
    assert_is(patterns.knn(points, 1), torch.eye(5))
    assert_is(patterns.knn(points, 4, include_self=False), 1 - torch.eye(5))
    assert_is(patterns.knn(points[:0], 4), torch.eye(0))


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64])
@pytest.mark.parametrize("shape", [(7, 5), (2, 3, 6, 12), (2, 2, 1, 1), (0, 3), (3, 0)])
def test_top_k(device, dtype, shape):
    table = torch.randint(-6, 9, shape[::-1], dtype=dtype).permute(*range(len(shape))[::-1])
    given = table.to(device, copy=True)
    pattern = patterns.top_k(given, 9)
    assert_is(pattern, (table[..., None] == torch.arange(9)).any(-2), device)
    assert pattern.columns.shape[2] == shape[-2] * shape[-1]
    assert torch.equal(given.cpu(), table)


def test_top_k_does_not_wrap_large_indices(device):
    assert_is(patterns.top_k(torch.tensor([[1 - 2**32, 0], [-1, -1]], device=device)), torch.tensor([[1, 0], [0, 0]]))
    with pytest.raises(ValueError, match="indices holds 4294967297, but there are 2 keys"):
        patterns.top_k(torch.tensor([[2**32 + 1], [0]], device=device))


def test_top_k_traces_once_for_all_sizes(device):
    def build(table, key):
        pattern = patterns.top_k(table, key.shape[0])
        return pattern.offset, pattern.columns

    graphs = []
    compiled = torch.compile(
        build, fullgraph=True, dynamic=True, backend=lambda graph, _: graphs.append(graph) or graph.forward
    )
    for m, k, n in [(5, 4, 9), (7, 6, 11), (12, 3, 8)]:
        table, key = torch.randint(-2, n, (1, 2, m, k), device=device), torch.empty(n)
        assert Pattern(*compiled(table, key), n).equal(patterns.top_k(table, n))
    assert len(graphs) == 1


def test_from_rule(device):
    for n, options, i, j in placements(device, 8):
        marks = torch.randint(3, (2, 30))
        there = marks.to(device)

        def rule(b, h, query, key, there=there):
            return (there[b][query + 3] == there[b][key]) & (key <= query + h)

        b, h = torch.arange(2).view(2, 1, 1, 1), torch.arange(3).view(3, 1, 1)
        mask = (marks[b, i + 3] == marks[b, j]) & (j <= i + h)
        assert_is(patterns.from_rule(rule, n, batch=2, heads=3, **options), mask, device)


def test_a_million_tokens_never_touch_the_dense_mask(device):
    n = 1 << 20  # a dense mask would take 1 TiB
    pattern = patterns.longformer(n, 1, causal=True, device=device) - patterns.window(n, 0, device=device)
    assert pattern.nnz == 2 * n - 3
    assert as_lists(pattern[-1:]) == [[[[0, n - 2]]]]
    assert patterns.documents([2] * 5 + [1] * (n - 10), device=device).nnz == n + 10
    assert patterns.neighborhood((1024, 1024), (1, 2), device=device).nnz == 2 * n
    assert patterns.axial((n // 2, 2), axis=1, device=device).nnz == 2 * n
    assert patterns.strided(n, n // 2, device=device).nnz == 2 * n


def test_patterns_built_in_inference_mode_can_train():
    with torch.inference_mode():
        built = [patterns.longformer(6, 1), patterns.top_k(torch.arange(6)[:, None])]
    for pattern in built:
        x = torch.randn(1, 1, 6, 4, requires_grad=True)
        sparse_attention(x.detach(), x.detach(), x, pattern).sum().backward()
        assert x.grad.sum().item() == pytest.approx(24)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: patterns.full(100_000).columns, ValueError, "10,000,000,000 entries"),
        (lambda: patterns.causal(100_000).offset, ValueError, "5,000,050,000 entries"),
        (lambda: patterns.causal(-1), ValueError, "n must be between"),
        (lambda: patterns.causal(1, num_keys=8), ValueError, "query_start is required.*pass 7"),
        (lambda: patterns.causal(1, query_start=0.5), TypeError, "query_start must hold integers"),
        (lambda: patterns.window(8, 2.0), TypeError, "left must be an integer"),
        (lambda: patterns.window(8, 2, dilation=0), ValueError, "dilation must be at least 1"),
        (lambda: patterns.global_tokens(8, [8]), ValueError, "tokens holds 8"),
        (lambda: patterns.global_tokens(2, [True, False]), TypeError, "tokens must hold integers"),
        (lambda: patterns.documents([3, -1]), ValueError, "each of lengths"),
        (lambda: patterns.documents([[3, 1], [2, 1]]), ValueError, "same sum"),
        (lambda: patterns.random(8, 2, seed=None), TypeError, "seed"),
        (lambda: patterns.random(8, 2, batch=3, query_start=[0, 1]), ValueError, "batch is 3"),
        (lambda: patterns.neighborhood(8, 3), TypeError, "shape must list"),
        (lambda: patterns.neighborhood((8, 8), (3,)), ValueError, "size must be"),
        (lambda: patterns.neighborhood((8, 8), 3, border="mirror"), ValueError, "border"),
        (lambda: patterns.neighborhood((999, 999), 99, dilation=2), ValueError, "entries over all heads"),
        (lambda: patterns.axial((8, 8), axis=2), ValueError, "axis"),
        (lambda: patterns.knn(torch.tensor([[torch.nan]]), 1), ValueError, "points holds NaN"),
        (lambda: patterns.knn(torch.ones(3, 2), 1, keys=torch.ones(3, 3)), ValueError, "differ"),
        (lambda: patterns.top_k(torch.ones(3, 2)), TypeError, "indices must hold integers"),
        (lambda: patterns.top_k(torch.ones(2, 3, 2).long()), ValueError, r"indices\[None\]"),
        (lambda: patterns.from_rule(lambda b, h, q, k: q - k, 4), TypeError, "must return one boolean"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize(
    "build",
    [
        lambda: patterns.bigbird(8, 1, device="cpu"),
        lambda: patterns.documents([1, 2], device="cpu"),
        lambda: patterns.global_tokens(4, [1], device="cpu"),
        lambda: patterns.from_rule(lambda b, h, q, k: q > k, 4, device="cpu"),
        lambda: patterns.axial((2, 2), device="cpu")[[1]],
    ],
)
def test_a_model_built_on_the_meta_device_can_make_its_pattern(build):
    with torch.device("meta"):
        pattern = build()
    assert pattern.equal(build())
