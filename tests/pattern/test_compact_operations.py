"""Every operation gives on runs what it gives on entries, and never spells them out."""

import copy
import pickle
import random

import pytest
import torch
from compact_samples import as_entries, assert_well_formed, is_compact, random_ranges
from pattern_samples import as_lists

from csr_attention import Pattern, patterns
from csr_attention.distributed import split_pattern
from csr_attention.pattern.storage import intervals, runs

OPERATIONS = {
    "union": lambda a, b: a | b,
    "intersection": lambda a, b: a & b,
    "difference": lambda a, b: a - b,
    "slice": lambda a, b: a[4:],
    "rows": lambda a, b: a[-1, :, [9, 2, 2]],
    "transpose": lambda a, b: a.transpose(),
    "transpose twice": lambda a, b: a.transpose().transpose(),
    "stack_batch": lambda a, b: patterns.stack_batch([a, b]),
    "stack_heads": lambda a, b: patterns.stack_heads([a, b]),
    "block_diagonal": lambda a, b: patterns.block_diagonal([a, b]),
    "without_repeats": lambda a, b: a.without_repeats(),
    "with_self_loops": lambda a, b: a.with_self_loops(),
    "without_self_loops": lambda a, b: a.without_self_loops(),
    "from_block_layout": lambda a, b: Pattern.from_block_layout(a, (2, 3), num_keys=31),
    "pickle": lambda a, b: pickle.loads(pickle.dumps(a.transpose())),
    "deepcopy": lambda a, b: copy.deepcopy(a),
    "split_pattern": lambda a, b: split_pattern(a, 3)[1],
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_runs_give_what_entries_give(name, device):
    random.seed(name)
    for _ in range(12):
        size = random.choice([13, 16])
        a, b = (random_ranges(size, size, device, random.choice([(1, 1), (2, 2)]))[0] for _ in range(2))
        found, expected = OPERATIONS[name](a, b), OPERATIONS[name](as_entries(a), as_entries(b))
        assert_well_formed(found)
        assert found.equal(expected) and repr(found) == repr(expected)
        assert as_lists(found) == as_lists(expected)
        torch.testing.assert_close(found.order, expected.order)
        assert as_lists(OPERATIONS[name](a, as_entries(b))) == as_lists(expected)


@pytest.mark.parametrize("name", ["union", "intersection", "difference"])
def test_the_cpu_combines_and_counts_a_chunk_at_a_time(name, monkeypatch):
    monkeypatch.setattr(intervals, "CPU_CHUNK", 2)
    monkeypatch.setattr(runs, "CPU_CHUNK", 2)
    random.seed(name)
    for _ in range(25):
        a, b = (random_ranges(13, 18, heads=random.choice([(1, 1), (1, 2), (2, 4)]))[0] for _ in range(2))
        found, expected = OPERATIONS[name](a, b), OPERATIONS[name](as_entries(a), as_entries(b))
        assert_well_formed(found)
        assert as_lists(found) == as_lists(expected)
        assert (found.outline, found.num_slots) == (expected.outline, expected.num_slots)


def test_runs_look_as_entries_do(device):
    random.seed(1)
    for _ in range(25):
        pattern, mask = random_ranges(13, 18, device, (2, 2))
        entries, rows = as_entries(pattern), range(random.randrange(6), random.randrange(5, 14))
        assert pattern.picture(size=5, head=1) == entries.picture(size=5, head=1)
        assert torch.equal(pattern.to_dense().cpu(), mask)
        assert torch.equal(pattern.to_block_layout((3, 4)), entries.to_block_layout((3, 4)))
        for storage in (pattern.storage, entries.storage):
            assert torch.equal(storage.row_lengths().cpu(), mask.sum(3))
            assert as_lists(Pattern._of(storage.entries(rows))) == as_lists(entries[rows.start : rows.stop])


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_pattern_too_large_to_spell_out_stays_compact(name):
    a = patterns.blocks(torch.arange(64)[:, None] - torch.arange(40), 1024)
    b = patterns.ranges(torch.zeros(32, dtype=torch.int64), torch.arange(32) * 2048, height=2048)
    assert a.nnz > 10**9 < b.nnz
    result = OPERATIONS[name](a, b)
    assert repr(result) and result.picture()
    assert is_compact(a) and is_compact(b) and is_compact(result) and result.nbytes < 2**22
