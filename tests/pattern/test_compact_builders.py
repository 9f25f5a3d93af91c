"""`ranges` and `blocks`, and which of the other builders hold runs."""

import random

import pytest
import torch
from compact_samples import assert_well_formed, is_compact, random_ranges
from pattern_samples import assert_is
from torch.nn.attention.flex_attention import create_block_mask

from csr_attention import Pattern, patterns
from csr_attention.pattern import Entries


def test_ranges_match_their_mask(device):
    for _ in range(60):
        heads = random.choice([(1, 1), (2, 3)])
        pattern, mask = random_ranges(random.choice([0, 1, 13, 16]), random.choice([0, 1, 15, 24]), device, heads)
        assert_well_formed(pattern)
        assert pattern.longest_row == max(mask.sum(3).flatten().tolist(), default=0)
        assert_is(pattern, mask, device)


def test_ranges_default_to_a_square_and_copy_their_table():
    starts, stops = torch.tensor([0, 2], dtype=torch.int32), torch.tensor([4, 6], dtype=torch.int32)
    pattern = patterns.ranges(starts, stops, height=3)
    starts.fill_(1), stops.fill_(2)
    assert_is(pattern, torch.tensor([[1, 1, 1, 1, 0, 0]] * 3 + [[0, 0, 1, 1, 1, 1]] * 3).bool())


@pytest.mark.parametrize("block_size, m, n", [(4, None, None), ((1, 4), None, 17), ((3, 2), 13, 9), ((2, 1), 3, 5)])
def test_blocks_match_their_mask(block_size, m, n, device):
    indices = torch.randint(-2, 5, (2, 3, 5, 4))
    height, width = block_size if isinstance(block_size, tuple) else (block_size, block_size)
    layout = (indices[..., None] == torch.arange(5)).any(3)
    pattern = patterns.blocks(indices.to(device), block_size, num_queries=m, num_keys=n)
    assert_well_formed(pattern)
    assert_is(pattern, layout.repeat_interleave(height, 2).repeat_interleave(width, 3)[..., :m, :n], device)


def near(b, h, i, j):
    return (i - j).abs() < 20


COMPACT = {
    "full": lambda **on: patterns.full(64, **on),
    "causal": lambda **on: patterns.causal(64, query_start=[-5, 3], **on),
    "window": lambda **on: patterns.window(64, 9, num_keys=50, query_start=0, **on),
    "documents": lambda **on: patterns.documents([[30, 0, 34], [1, 60, 3]], causal=True, **on),
    "global_tokens": lambda **on: patterns.global_tokens(64, [*range(8), *range(40, 48)], causal=True, **on),
    "longformer": lambda **on: patterns.longformer(64, 9, **on),
    "shift": lambda **on: patterns.neighborhood((5, 12), (3, 7), **on),
    "clip": lambda **on: patterns.neighborhood((5, 12), (3, 7), border="clip", **on),
    "wrap": lambda **on: patterns.neighborhood((5, 12), (3, 7), border="wrap", **on),
    "whole axis": lambda **on: patterns.neighborhood((8, 8), (3, 8), **on),
    "axial": lambda **on: patterns.axial((8, 8), axis=1, **on),
    "from_rule": lambda **on: patterns.from_rule(near, 64, **on),
    "from_block_layout": lambda **on: Pattern.from_block_layout(torch.eye(8, **on), 8, num_keys=45),
    "from_block_mask": lambda **on: Pattern.from_block_mask(create_block_mask(near, 1, 1, 60, 64, BLOCK_SIZE=8, **on)),
}


@pytest.mark.parametrize("name", COMPACT)
def test_a_builder_holds_runs_where_they_are_smaller(name, device):
    pattern = COMPACT[name](device=device)
    size = pattern.nbytes
    assert is_compact(pattern)
    assert_well_formed(pattern)
    assert size < pattern.offset.nbytes + pattern.columns.nbytes
    assert pattern.indices()[1] is pattern.columns
    assert_is(pattern, COMPACT[name](device="cpu").to_dense(), device)


def test_a_builder_holds_entries_where_those_are_smaller():
    for pattern in (patterns.window(64, 0), patterns.window(64, 9, dilation=2), patterns.blocks([[0, 2]] * 4, 1)):
        assert isinstance(pattern.storage, Entries)


def test_only_spelling_out_meets_the_limit_on_entries():
    pattern = patterns.causal(100_000)
    assert (pattern.nnz, pattern.longest_row) == (5_000_050_000, 100_000)
    assert pattern[-2:].columns.shape == (1, 1, 199_999)
    with pytest.raises(ValueError, match="5,000,050,000 entries"):
        pattern.columns  # noqa: B018


def test_a_change_to_the_spelled_out_indices_is_noticed():
    pattern = patterns.causal(16)
    pattern.columns[0, 0, 0] = 5
    with pytest.raises(ValueError, match="changed in place"):
        pattern.indices()


@pytest.mark.parametrize(
    "build, error, message",
    [
        (lambda: patterns.ranges([0, 0], [1, 3]), ValueError, r"stops\[1\] is 3, but there are 2 keys"),
        (lambda: patterns.ranges([0, -1], [1, 1]), ValueError, r"starts\[1\] is -1"),
        (lambda: patterns.ranges([0, 0], [1]), ValueError, "one shape"),
        (lambda: patterns.ranges([0.0], [1]), TypeError, "starts must hold integers"),
        (lambda: patterns.ranges([[[0]]], [[[1]]]), ValueError, r"starts\[None\]"),
        (lambda: patterns.ranges([0], [1], height=0), ValueError, "height must be at least 1"),
        (lambda: patterns.ranges([0], [1], height=2, num_queries=3), ValueError, "num_queries is 3"),
        (lambda: patterns.blocks([[0], [2]], 4), ValueError, r"indices\[1, 0\] is 2, but 8 keys make only 2 blocks"),
        (lambda: patterns.blocks([0, 1], 4), ValueError, "indices must be 2-D"),
        (lambda: patterns.blocks([[0]], (4, 0)), ValueError, "block_size"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()
