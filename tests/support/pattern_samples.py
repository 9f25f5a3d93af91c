"""Random patterns, and plain Python views of them to compare with."""

import random

import torch

from csr_attention import Pattern


def from_lists(heads, num_keys, device="cpu"):
    """A pattern from `heads[b][h][row]`, lists of columns, with rubbish in its padding."""
    flat = [[sum(head, []) for head in batch] for batch in heads]
    slots = max(len(head) for batch in flat for head in batch) + random.choice([0, 0, 2])
    columns = [[head + [-7] * (slots - len(head)) for head in batch] for batch in flat]
    offset = [[[sum(map(len, head[:i])) for i in range(len(head) + 1)] for head in batch] for batch in heads]
    return Pattern(*(torch.tensor(x, dtype=torch.int64, device=device) for x in (offset, columns)), num_keys)


def messy(b, h, m, n, device="cpu"):
    """A pattern with unsorted rows, repeats, empty rows and padding."""

    def row():
        return [random.randrange(n) for _ in range(random.choice([0, 1, 2, n, n + 2]))] if n else []

    return from_lists([[[row() for _ in range(m)] for _ in range(h)] for _ in range(b)], n, device)


def as_lists(pattern):
    """`[b][h][row]`, lists of columns."""
    return [
        [[columns[start:end] for start, end in zip(offset, offset[1:])] for offset, columns in zip(*batch)]
        for batch in zip(pattern.offset.tolist(), pattern.columns.tolist())
    ]


def assert_is(pattern, mask, device=None):
    """The pattern is valid, and lists exactly the mask's entries, sorted and once each."""
    mask = mask[None, None] if mask.dim() == 2 else mask
    assert pattern.shape == tuple(mask.shape)
    assert device is None or pattern.device.type == device
    assert Pattern(pattern.offset, pattern.columns, pattern.shape[3]).nnz == pattern.nnz == mask.sum()
    expected = [[[[j for j, x in enumerate(row) if x] for row in head] for head in batch] for batch in mask.tolist()]
    assert as_lists(pattern) == expected
