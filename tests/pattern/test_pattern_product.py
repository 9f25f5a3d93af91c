"""`a @ b` against the product of dense masks."""

import random

import pytest
import torch
from compact_samples import as_entries, assert_well_formed, is_compact, random_ranges

from csr_attention import Pattern, patterns
from csr_attention.pattern.storage import intervals


def dense_product(a, b):
    heads = max(a.shape[1], b.shape[1])
    a, b = (mask.repeat_interleave(heads // mask.shape[1], 1).double().cpu() for mask in (a, b))
    return a @ b > 0


@pytest.mark.parametrize("chunk", [64, 1 << 16])
def test_random_patterns(device, chunk, monkeypatch):
    monkeypatch.setattr(intervals, "CPU_CHUNK", chunk)
    random.seed(chunk)
    for _ in range(60):
        m, inner, n = (random.choice([0, 1, 7, 33, 70, 70, 131]) for _ in range(3))
        heads = random.choice([((1, 1), (1, 1)), ((2, 1), (1, 2)), ((2, 4), (2, 2)), ((1, 2), (3, 4))])
        (a, a_mask), (b, b_mask) = random_ranges(m, inner, device, heads[0]), random_ranges(inner, n, device, heads[1])
        found = random.choice([a, as_entries(a)]) @ random.choice([b, as_entries(b)])
        assert_well_formed(found)
        assert found.equal(Pattern.from_dense(dense_product(a_mask, b_mask)))


def test_two_hops_on_a_graph_with_repeats(device):
    edges = torch.randint(200, (2, 900), device=device)
    graph = Pattern.from_edge_index(torch.cat([edges, edges[:, :50]], 1), 200)
    expected = Pattern.from_dense(dense_product(graph.to_dense(), graph.to_dense()))
    assert (graph @ graph).equal(expected)
    assert (graph @ Pattern.from_edge_index(edges, 200, check=False)).equal(expected)


def test_compact_patterns_stay_so_past_the_limit_on_entries(device):
    n = 70_000
    found = patterns.window(n, 30_000, 7, device=device) @ patterns.window(n, 20_001, 2, device=device)
    assert is_compact(found) and found.nnz > 2e9 and found.equal(patterns.window(n, 50_001, 9, device=device))


def test_too_large_a_result_is_refused_before_any_is_made(monkeypatch):
    to_one = patterns.top_k(torch.zeros(100_000, 1, dtype=torch.int64), 1)
    to_many = patterns.top_k(torch.arange(0, 100_000, 2)[None], 100_000)
    monkeypatch.delattr(intervals, "union")
    with pytest.raises(ValueError, match="entries or more .* the limit is 2,000,000,000"):
        to_one @ to_many


def test_bad_operands():
    with pytest.raises(ValueError, match="a row of b for each key of a"):
        patterns.full(3, num_keys=4) @ patterns.full(3)
    with pytest.raises(ValueError, match="head counts"):
        patterns.random(4, 2, heads=2) @ patterns.random(4, 2, heads=3)
    with pytest.raises(TypeError, match="@"):
        patterns.full(3) @ 2
