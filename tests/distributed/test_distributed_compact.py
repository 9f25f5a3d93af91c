"""Compact patterns stay so on every rank. Functions that start with `_` run on every rank."""

import itertools
import pickle
import random
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from compact_samples import as_entries, assert_well_formed, is_compact, random_ranges
from problems import F64, Variant, make_problem
from sharding import assert_sharded_agrees, shard

from csr_attention import distributed, patterns
from csr_attention.pattern import Runs


def _random_runs(seed):
    random.seed(seed)
    torch.manual_seed(seed)
    m, n = random.randint(1, 40), random.randint(1, 60)
    pattern, mask = random_ranges(m, n, heads=random.choice([(1, 1), (2, 2)]))

    def counts(total):
        cuts = sorted(random.choice([0, total, *random.choices(range(0, total, 4), k=6)]) for _ in range(2))
        return [stop - start for start, stop in itertools.pairwise([0, *cuts, total])]

    rows, keys = counts(m), counts(n)
    sharded, spelled = shard(pattern, rows, keys), shard(as_entries(pattern), rows, keys)
    assert (sharded.keys_sent, sharded.halo.farthest) == (spelled.keys_sent, spelled.halo.farthest)
    for part, expected in ((sharded.own, spelled.own), (sharded.halo.part, spelled.halo.part)):
        assert_well_formed(part.pattern)
        assert part.pattern.equal(expected.pattern)

    variant = Variant(F64, 5, 3, random.choice(["", "masks", "masks bias edge_key edge_value"]))
    problem = make_problem(variant, mask.long(), "cpu", batch=2, heads=4, kv_heads=2)
    start = random.choice([None, 0, 9, torch.tensor([9, -1])])
    problem = problem.having(is_causal=start is not None, query_start=start)
    assert_sharded_agrees(problem, rows, keys, compact=pattern)


@pytest.mark.parametrize("seed", range(40))
def test_random_runs_cut_at_random(groups, seed):
    groups[3].run(_random_runs, seed)


def _window_with_sinks():
    pattern = patterns.window(600, 99) | patterns.global_tokens(600, 4, causal=True)
    sharded = pickle.loads(pickle.dumps(shard(pattern, [200] * 3)))
    x = torch.randn(1, 2, 200, 8, requires_grad=True)
    distributed.sparse_attention(x, x, x, sharded, is_causal=True, engine="chunked").sum().backward()
    held = [sharded.outline, sharded.own.pattern, *[sharded.halo.part.pattern] * (dist.get_rank() > 0)]
    return all(map(is_compact, held)), sharded.keys_received


def test_a_step_spells_nothing_out(groups):
    assert groups[3].run(_window_with_sinks) == [(True, [0, 0, 0]), (True, [103, 0, 0]), (True, [4, 99, 0])]


def _cut_by_causality(start, engine):
    """The function is NaN wherever causality hides."""
    torch.manual_seed(0)
    pattern, own = patterns.window(120, 30, 30), slice(40 * dist.get_rank(), 40 * dist.get_rank() + 40)
    x, slope = torch.randn(2, 2, 120, 8, dtype=F64), torch.tensor([0.5, 0.2], dtype=F64, requires_grad=True)
    ahead, sharded = torch.as_tensor(start).expand(2), shard(pattern, [40] * 3)

    def score_mod(score, b, h, i, j):
        return score + slope[h] * torch.sqrt(i + ahead[b] - j)

    with mock.patch.object(Runs, "entries", side_effect=AssertionError) if engine == "chunked" else nullcontext():
        options = {"is_causal": True, "query_start": start, "score_mod": score_mod, "engine": engine}
        out = distributed.sparse_attention(*[x[:, :, own]] * 3, sharded, **options)
        (grad,) = torch.autograd.grad(out.square().sum(), slope)
    distance = torch.arange(120)[:, None] + ahead.view(2, 1, 1, 1) - torch.arange(120)
    scores = x @ x.mT / 8**0.5 + slope[:, None, None] * distance.clamp(min=0).double().sqrt()
    expected = (scores.masked_fill(~pattern.to_dense() | (distance < 0), -torch.inf).softmax(3) @ x)[:, :, own]
    torch.testing.assert_close((out, grad), (expected, *torch.autograd.grad(expected.square().sum(), slope)))


@pytest.mark.parametrize("engine", ["chunked", "staged"])
@pytest.mark.parametrize("start", [5, torch.tensor([0, 7])], ids=["number", "tensor"])
def test_causality_cuts_other_ranks_keys_without_spelling_them_out(groups, start, engine):
    groups[3].run(_cut_by_causality, start, engine)


def _causal(n):
    sharded = shard(patterns.causal(2 * n), [n, n])
    return sharded.own.pattern.nnz, sharded.halo.part.pattern.nnz


def test_a_rank_may_have_billions_of_entries(groups):
    n = 100_000
    assert groups[2].run(_causal, n) == [(n * (n + 1) // 2, 0), (n * (n + 1) // 2, n * n)]
    assert distributed.traffic([patterns.causal(2 * n)[half] for half in (slice(n), slice(n, None))], 1).sent == [n, 0]
