"""`check=False` skips what is out of range, and gives a pattern like any other but for its padding."""

import copy
import pickle

import pytest
import torch
from compact_samples import assert_well_formed, is_compact
from unchecked_samples import SMALL, Sample

from csr_attention import Pattern, patterns
from csr_attention.pattern.storage import tables

each_builder = pytest.mark.parametrize("sample", SMALL.values(), ids=SMALL)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("builder", SMALL)
@pytest.mark.parametrize(
    "heads, rows, keys, picks",
    [
        ((1, 1), 1, 1, 1),
        ((2, 3), 70, 90, 5),
        ((1, 2), 2500, 40, 1),
        ((2, 1), 150, 300, 33),
        ((1, 1), 3, 900, tables.WIDEST),
        ((1, 1), 2, 900, tables.WIDEST + 1),
    ],
    ids=["one", "small", "many lines", "several shares", "widest", "too wide for the kernels"],
)
def test_a_hostile_table_gives_just_its_keys(device, builder, heads, rows, keys, picks, dtype):
    sample = SMALL[builder]._replace(heads=heads, rows=rows, keys=keys, picks=picks)
    table = sample.table(device).to(dtype)
    pattern, mask = sample.build(table), sample.mask(table)
    assert_well_formed(pattern)
    assert pattern.equal(Pattern.from_dense(mask)) and pattern.nnz == mask.sum()
    assert pattern.longest_row <= pattern.outline.longest_row and pattern.nnz <= pattern.outline.nnz


@each_builder
def test_a_sound_table_gives_the_checked_pattern(device, sample):
    table = sample.table(device, hostile=False)
    assert sample.build(table).equal(sample.build(table, check=True))


@each_builder
def test_any_strides_will_do_and_the_table_is_copied(device, sample):
    table = sample.table(device)
    expected = sample.build(table)
    for view in (table.mT.contiguous().mT, torch.cat([table, table], -1)[..., : sample.picks]):
        pattern = sample.build(view)
        view.fill_(0)
        assert pattern.equal(expected)


@pytest.mark.parametrize("builder, slots", [("top_k", 37 * 9), ("blocks", 37 * 24), ("ranges", 37 * 50)])
def test_the_slots_follow_from_the_shapes(device, builder, slots):
    sample = SMALL[builder]
    pattern = sample.build(sample.table(device))
    assert pattern.num_slots == slots and is_compact(pattern) == (builder != "top_k")
    assert pattern.columns.shape[2] == slots and pattern.is_padded and not pattern.columns[~pattern.listed].any()


@each_builder
@pytest.mark.parametrize("empty", [{"rows": 0}, {"picks": 0}, {"heads": (0, 1)}], ids=str)
def test_empty_tables(device, sample, empty):
    sample = sample._replace(**empty)
    pattern = sample.build(sample.table(device))
    assert pattern.shape == (*sample.heads, sample.rows, sample.keys) and pattern.nnz == 0 == pattern.listed.sum()


@each_builder
def test_copies_keep_the_entries_and_the_slots(device, sample, tmp_path):
    pattern = sample.build(sample.table(device))
    pattern.save(path := tmp_path / "pattern.npz")
    for other in (pickle.loads(pickle.dumps(pattern)), copy.deepcopy(pattern), pattern.to("cpu"), Pattern.load(path)):
        assert other.equal(pattern) and other.num_slots == pattern.num_slots


@each_builder
def test_algebra(device, sample):
    table = sample.table(device)
    pattern, mask = sample.build(table), sample.mask(table).to(device)
    band = patterns.window(37, 3, num_keys=50, query_start=0, device=device)
    assert torch.equal((pattern | band).to_dense(), mask | band.to_dense())
    assert torch.equal((pattern - band).to_dense(), mask & ~band.to_dense())
    assert torch.equal(pattern[5:20].to_dense(), mask[:, :, 5:20])
    assert torch.equal(pattern.transpose().to_dense(), mask.mT)
    assert torch.equal(pattern.without_repeats().to_dense(), mask)
    assert torch.equal(Pattern.from_block_layout(pattern, 2).to_block_layout(2), mask)
    assert f"nnz={int(mask.sum())}" in repr(pattern) and pattern.picture() == Pattern.from_dense(mask).picture()


@each_builder
@pytest.mark.parametrize("method", ["with_self_loops", "without_self_loops"])
def test_self_loops(device, sample, method):
    sample = sample._replace(keys=37)
    table = sample.table(device)
    pattern = sample.build(table)
    found = getattr(pattern, method)()
    assert found.equal(getattr(Pattern.from_dense(sample.mask(table)), method)())
    assert not found.is_measured and found.num_slots == pattern.num_slots + 37 * (method == "with_self_loops")
    assert found.longest_row <= found.outline.longest_row


@pytest.mark.parametrize("method", [None, "with_self_loops", "without_self_loops"])
def test_align_leaves_out_what_was_skipped(device, method):
    sample = Sample("top_k", (2, 2), 20, 20, 6)
    table = sample.table(device)
    pattern = getattr(sample.build(table), method)() if method else sample.build(table)
    aligned = pattern.align(table.flatten(2), fill=-1)
    was_added = pattern.listed & (aligned == -1)
    assert torch.equal(aligned, pattern.columns.long().where(pattern.listed & ~was_added, -1))
    assert (pattern.columns == pattern.rows)[was_added].all() and was_added.any() == (method == "with_self_loops")
    back, is_key = pattern.unalign(pattern.columns, fill=-1).view_as(table), (table >= 0) & (table < 20)
    assert (back[~is_key] == -1).all() and torch.equal(back[back >= 0].long(), table[back >= 0])


def test_num_keys_is_required_and_check_is_a_bool():
    table = torch.zeros(4, 2, dtype=torch.int64)
    for build in (
        lambda **check: patterns.top_k(table, **check),
        lambda **check: patterns.blocks(table, 2, **check),
        lambda **check: patterns.ranges(table, table + 1, **check),
    ):
        with pytest.raises(ValueError, match="num_keys is required with check=False"):
            build(check=False)
        with pytest.raises(TypeError, match="check must be True or False"):
            build(check="no")


@pytest.mark.parametrize("index", [50, 2**32 + 1])
def test_the_default_still_names_a_bad_index(device, index):
    table = torch.tensor([[3, -1], [index, 0]], device=device)
    with pytest.raises(ValueError, match=f"indices holds {index}, but there are 50 keys"):
        patterns.top_k(table, 50)
    with pytest.raises(ValueError, match=rf"indices\[1, 0\] is {index}"):
        patterns.blocks(table, 1, num_keys=50)
