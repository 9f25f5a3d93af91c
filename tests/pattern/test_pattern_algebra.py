import random

import pytest
import torch
from pattern_samples import as_lists, assert_is, messy

from csr_attention import patterns


def test_set_operations(device):
    for _ in range(40):
        m, n = random.randrange(7), random.randrange(7)
        a, b = (messy(random.choice([1, 2]), random.choice([1, 2, 4]), m, n, device) for _ in range(2))
        heads = max(a.shape[1], b.shape[1])
        x, y = (p.to_dense().repeat_interleave(heads // p.shape[1], 1) for p in (a, b))
        assert_is(a | b, x | y, device)
        assert_is(a & b, x & y, device)
        assert_is(a - b, x & ~y, device)
        assert_is(a.without_repeats(), a.to_dense(), device)


def test_set_operations_past_32_bit_cells(device):
    a, b = (patterns.window(3, left, query_start=1_900_000_000, device=device) for left in (2, 1))
    assert as_lists(a - b) == [[[[1_899_999_998], [1_899_999_999], [1_900_000_000]]]]
    assert (a & b).equal(b)
    assert (a | b).equal(a)


@pytest.mark.parametrize(
    ("index", "rows"),
    [
        (slice(2, 5), [2, 3, 4]),
        (slice(-2, 99), [4, 5]),
        (slice(None, None, -2), [5, 3, 1]),
        (slice(4, 2), []),
        ([3, -1, 3], [3, 5, 3]),
        (torch.tensor([1, 0, 0, 1, 0, 0]).bool(), [0, 3]),
    ],
)
def test_slicing_keeps_rows_as_they_are(device, index, rows):
    pattern = messy(2, 3, 6, 5, device)
    expected = [[[head[row] for row in rows] for head in batch] for batch in as_lists(pattern)]
    assert as_lists(pattern[index]) == as_lists(pattern[..., index, :]) == expected
    assert pattern[index].shape == (2, 3, len(rows), 5)
    assert as_lists(pattern[1, 1:, index]) == [expected[1][1:]]
    assert as_lists(pattern[:, -1, index, :]) == [batch[-1:] for batch in expected]


def test_stacking(device):
    a, b, shared = messy(2, 2, 4, 5, device), messy(2, 2, 4, 5, device), messy(1, 1, 4, 5, device)
    x, y, [[z]] = as_lists(a), as_lists(b), as_lists(shared)
    assert as_lists(patterns.stack_batch([a, shared, b])) == [*x, [z, z], *y]
    assert as_lists(patterns.stack_heads([a, shared, b])) == [[*x[i], z, *y[i]] for i in range(2)]
    assert as_lists(patterns.stack_heads(p for p in (shared, shared))) == [[z, z]]


@pytest.mark.parametrize("heads", [1, 2])
def test_block_diagonal(device, heads):
    parts = [messy(1, h, m, n, device) for h, m, n in [(heads, 3, 3), (1, 0, 2), (1, 2, 0), (1, 4, 5), (heads, 1, 1)]]
    joined = patterns.block_diagonal(parts)
    assert joined.nnz == sum(p.nnz * heads // p.shape[1] for p in parts)
    for h in range(heads):
        blocks = [p.to_dense()[0, h % p.shape[1]].float() for p in parts]
        assert torch.equal(joined.to_dense()[0, h], torch.block_diag(*blocks).bool())


@pytest.mark.parametrize("shape", [(1, 1, 0, 0), (1, 1, 9, 9), (2, 3, 5, 5)])
def test_self_loops(device, shape):
    pattern = messy(*shape, device)

    def edited(edit):
        return [[[edit(i, row) for i, row in enumerate(head)] for head in batch] for batch in as_lists(pattern)]

    assert as_lists(pattern.with_self_loops()) == edited(lambda i, row: row if i in row else [*row, i])
    assert as_lists(pattern.without_self_loops()) == edited(lambda i, row: [j for j in row if j != i])


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda p: p | messy(2, 3, 4, 6), ValueError, "same rows and keys"),
        (lambda p: p & messy(3, 3, 4, 5), ValueError, "batch sizes"),
        (lambda p: p - messy(2, 2, 4, 5), ValueError, "head counts"),
        (lambda p: p | 1, TypeError, "unsupported operand"),
        (lambda p: p[0], TypeError, r"pattern\[\[0\]\]"),
        (lambda p: p[[4]], IndexError, "rows holds 4"),
        (lambda p: p[[-5]], IndexError, "rows holds -5"),
        (lambda p: p[:, :2], IndexError, "keys cannot be sliced"),
        (lambda p: p[torch.ones(3).bool()], IndexError, "4 booleans"),
        (lambda p: p.with_self_loops(), ValueError, "as many keys as rows"),
        (lambda p: patterns.stack_heads([]), ValueError, "parts is empty"),
        (lambda p: patterns.stack_batch(p), TypeError, "list of Patterns"),
        (lambda p: patterns.block_diagonal([p, p.to_dense()]), TypeError, "must hold Patterns"),
    ],
)
def test_bad_arguments(use, error, message):
    with pytest.raises(error, match=message):
        use(messy(2, 3, 4, 5))


@pytest.mark.gpu
def test_patterns_on_two_devices_are_refused():
    with pytest.raises(ValueError, match="cpu and cuda"):
        patterns.causal(3) | patterns.causal(3, device="cuda")
