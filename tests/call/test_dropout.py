"""Dropout's rate, gradients, independence and repeatability."""

import pytest
import torch
from problems import Target, make_counts
from torch.utils.checkpoint import checkpoint

from csr_attention import explain


def weights_after_dropout(target, probability, batch=2, heads=4, kv_heads=2, rows=256):
    """`[B, H, M, 32]`, relative to the even weights without dropout: one-hot values lay them bare."""
    problem = target.problem(make_counts("full", rows, 32), batch=batch, heads=heads, kv_heads=kv_heads)
    query, value = problem.arguments["query"], problem.arguments["value"]
    value[:] = torch.eye(32, device=target.device)
    return target.attend(**problem.having(query=query * 0, dropout_p=probability).arguments).float() * 32


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.9])
def test_rate_and_gain(target, probability):
    weights = weights_after_dropout(target, probability)
    assert float((weights == 0).float().mean()) == pytest.approx(probability, abs=0.01)
    kept = weights[weights != 0]
    torch.testing.assert_close(kept, torch.full_like(kept, 1 / (1 - probability)), rtol=2e-3, atol=0)


@pytest.mark.parametrize("probability", [0.1, 0.7])
def test_gradients(target, probability):
    target.check(target.problem(make_counts("band", 200, 200), heads=2).having(dropout_p=probability))


def test_batches_heads_rows_entries_and_calls_are_independent(target):
    signs = torch.stack([weights_after_dropout(target, 0.5) for _ in range(2)]) - 1
    for dim in range(5):
        assert abs(float((signs * signs.roll(1, dim)).mean())) < 0.02


def test_no_rectangle_of_entries_is_dependent(target):
    """A row's word and a key's make each entry's hash, so this is where a poor way of joining them would show."""
    signs = weights_after_dropout(target, 0.5) - 1
    for rows, keys in [(1, 1), (2, 1), (8, 8), (64, 16)]:
        pairs = signs * signs.roll(rows, 2)
        assert abs(float((pairs * pairs.roll(keys, 3)).mean())) < 0.02
    assert float((signs > 0).sum(3).float().var()) == pytest.approx(32 / 4, rel=0.15)
    assert float((signs > 0).sum(2).float().var()) == pytest.approx(256 / 4, rel=0.3)


@pytest.mark.engines("staged", "chunked", "gather", "auto")
@pytest.mark.parametrize("columns", [[0, 0, 1], [0, 1, 0]], ids=["adjacent", "apart"])
def test_repeated_entries_are_dropped_each_by_itself(target, columns):
    rows, device = 4000, target.device
    offset, columns = torch.arange(rows + 1, device=device) * 3, torch.tensor(columns * rows, device=device)
    query, value = torch.zeros(1, 1, rows, 32, device=device), torch.eye(2, 32, device=device)[None, None]
    copies = target.attend(query, value, value, offset, columns, dropout_p=0.5)[0, 0, :, 0] * 3 / 2
    torch.testing.assert_close(
        copies.round().long().bincount().cpu() / rows, torch.tensor([0.25, 0.5, 0.25]), rtol=0.12, atol=0
    )


@pytest.mark.engines("chunked", "gather")
@pytest.mark.parametrize("repeats", [0, 1])
def test_one_repeat_in_unsorted_rows_is_seen_by_every_engine(target, repeats):
    counts = make_counts("band", 150, 150, 1, 2)
    counts[0, 1, -1, -1] = 1 + repeats
    target.check(target.problem(counts, "dropout", shuffle=True, spare=2))


def test_a_probability_of_one_drops_everything(target):
    found = target.run(target.problem(make_counts("band", 70, 70)).having(dropout_p=1.0)._replace(grad_lse=None))
    assert found.pop("lse").isfinite().all()
    assert not any(tensor.any() for tensor in found.values())


def test_a_probability_of_zero_draws_nothing(target):
    problem = target.problem(make_counts("band", 70, 70)).having(dropout_p=0)
    torch.manual_seed(1)
    expected = torch.rand(4, device=target.device)
    torch.manual_seed(1)
    target.attend(**problem.arguments)
    explain(**problem.having(dropout_p=0.5).arguments)
    assert torch.equal(torch.rand(4, device=target.device), expected)


def test_the_seed_decides_the_mask(target, deterministic):
    problem = target.problem(make_counts("band", 150, 150), "dropout", heads=2)
    first, again, other = (target.run(problem, seed=seed) for seed in (1, 1, 2))
    torch.testing.assert_close(again, first, rtol=0, atol=0)
    assert not torch.equal(other["out"], first["out"]) and torch.equal(other["lse"], first["lse"])


@pytest.mark.engines("chunked", "gather", "tile", "auto")
def test_every_engine_drops_the_same_entries(target):
    masks = []
    for each in (target, Target(target.device, "staged")):
        torch.manual_seed(3)
        masks.append(weights_after_dropout(each, 0.3) == 0)
    assert torch.equal(*masks)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_sees_the_same_mask(target, reentrant):
    problem = target.problem(make_counts("band", 150, 150), "dropout", heads=2)._replace(grad_lse=None)
    query = problem.arguments["query"].clone().requires_grad_()
    torch.manual_seed(5)
    out = checkpoint(lambda q: target.attend(**problem.having(query=q).arguments), query, use_reentrant=reentrant)
    out.backward(problem.grad_out)
    expected = target.run(problem, seed=5)
    torch.testing.assert_close((out, query.grad), (expected["out"], expected["dquery"]))
