"""Patterns with no batch elements, heads, rows or keys, with and without padding."""

import pickle

import pytest
import torch

from csr_attention import Pattern, attention_weights, patterns, sparse_attention


@pytest.fixture(params=[(0, 2, 3, 3), (1, 0, 3, 3), (0, 0, 3, 3), (2, 2, 0, 3), (1, 1, 3, 0)], ids=str)
def shape(request):
    return request.param


@pytest.fixture(params=[0, 2], ids=["bare", "padded"])
def pattern(request, shape):
    b, h, m, n = shape
    return Pattern(torch.zeros(b, h, m + 1).int(), torch.zeros(b, h, request.param).int(), n)


def test_a_call_with_every_option_gives_zeros(pattern):
    (b, h, m, n), slots = pattern.shape, pattern.columns.shape[2]
    query, key, edges = (torch.randn(b, h, length, 4, requires_grad=True) for length in (m, n, slots))
    bias = torch.randn(slots, requires_grad=True)
    scoring = {"attn_mask": torch.ones(m, n).bool(), "is_causal": True, "query_start": 0}
    scoring |= {"bias": bias, "edge_key": edges}
    out = sparse_attention(query, key, key, pattern, edge_value=edges, dropout_p=0.5, **scoring)
    assert torch.equal(out, torch.zeros_like(query))
    assert not any(grad.any() for grad in torch.autograd.grad(out.sum(), (query, key, edges, bias)))
    assert torch.equal(attention_weights(query, key, pattern, **scoring), torch.zeros(b, h, slots))


@pytest.mark.parametrize("heads", [0, 1, 2, 4])
def test_gather_gives_zeros(pattern, heads):
    (b, h, m, n), slots = pattern.shape, pattern.columns.shape[2]
    picked = pattern.gather(torch.ones(1, heads, m, n, requires_grad=True))
    assert torch.equal(picked, torch.zeros(b, h and heads and max(h, heads), slots)) and picked.requires_grad


def test_gather_repeats_grouped_heads_without_entries():
    pattern = Pattern(torch.zeros(1, 4, 4).int(), torch.zeros(1, 4, 0).int())
    assert pattern.gather(torch.ones(1, 2, 3, 3)).shape == (1, 4, 0)


def test_operations_keep_the_shape(pattern):
    results = [
        pattern | pattern,
        pattern[...],
        pattern.transpose().transpose(),
        patterns.block_diagonal([pattern]),
        Pattern.from_dense(pattern.to_dense()),
        Pattern.from_sparse(pattern.to_sparse()),
        pickle.loads(pickle.dumps(pattern)),
    ]
    assert all(result.equal(pattern) for result in results)


@pytest.mark.parametrize("b, h, message", [(0, 1, "batch must be below 0"), (1, 0, "head must be below 0")])
def test_there_is_no_head_to_draw(b, h, message):
    with pytest.raises(IndexError, match=message):
        Pattern(torch.zeros(b, h, 4).int(), torch.zeros(b, h, 2).int()).plot(torch.ones(2))
