"""Keys and values of batch size 1 serve every sequence where they lie."""

import pytest
import torch
from problems import F64, Variant, make_problem
from reference import attention

from csr_attention import patterns, sparse_attention

PAGE = 16


def paged(pages, lengths, num_keys, *, check):
    """The recipe of the manual: `pages` is `[B, P]`, and `lengths` `[B]`."""
    starts = pages * PAGE
    filled = (lengths[:, None] - PAGE * torch.arange(pages.shape[1], device=pages.device)).clamp(0, PAGE)
    return patterns.ranges(starts[:, None, None], (starts + filled)[:, None, None], num_keys, check=check)


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("dim", [32, 17])
def test_a_page_table(target, check, dim):
    pages, lengths = (
        torch.randperm(60)[:36].view(3, 12).to(target.device),
        torch.tensor([190, 1, 77], device=target.device),
    )
    pattern = paged(pages, lengths, 60 * PAGE, check=check)
    assert pattern.to_dense().sum((1, 2, 3)).tolist() == lengths.tolist()
    counts = pattern.to_dense().cpu().to(torch.int8)
    problem = make_problem(Variant(target.dtype, dim, dim), counts, target.device, heads=4, kv_heads=2)
    pool = {name: problem.arguments[name][:1] for name in ("key", "value")}
    target.check(problem.having(offset=pattern, columns=None, **pool), few_elements=True)


@pytest.mark.parametrize("check", [True, False])
def test_a_pool_counts_once_and_is_never_copied_for_each_sequence(target, check):
    """A copy for each sequence would take 150 GB or more."""
    batch, keys, dim = 2100, 1 << 20, 17
    starts = torch.randint(keys - 3, (batch, 1, 1, 1), device=target.device)
    query = torch.randn(batch, 1, 1, dim, dtype=target.dtype, device=target.device)
    key, value = torch.randn(2, 1, 1, keys, dim, dtype=target.dtype, device=target.device)
    pattern = patterns.ranges(starts, starts + 3, keys, check=check)
    if not check and target.engine == "staged":  # which has a score for every slot that the bounds allow
        pattern = patterns.top_k(starts + torch.arange(3, device=target.device), keys, check=False)
    out = target.attend(query, key, value, pattern)

    own = starts[-5:, 0, 0] + torch.arange(3, device=target.device)
    operands = query[-5:], key[0, 0, own][:, None], value[0, 0, own][:, None]
    exact = attention(*(t.to(F64) for t in operands), patterns.full(1, num_keys=3, device=target.device))[0]
    torch.testing.assert_close(out[-5:], exact.to(out.dtype), rtol=4 * torch.finfo(out.dtype).eps, atol=1e-3)


def test_its_gradient_still_counts_for_each_sequence():
    pattern = patterns.top_k(torch.zeros(3000, 1, 1, 1, dtype=torch.int64), 1 << 20)
    query, key = torch.zeros(3000, 1, 1, 4), torch.zeros(1, 1, 1 << 20, 4, requires_grad=True)
    with pytest.raises(ValueError, match=r"too large to differentiate.*torch.no_grad"):
        sparse_attention(query, key, key, pattern)
    with pytest.raises(ValueError, match="keys over all heads"):
        pattern.transpose()
    with torch.no_grad():
        assert not sparse_attention(query, key, key, pattern).any()
