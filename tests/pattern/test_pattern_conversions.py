import random
import sys

import numpy as np
import pytest
import torch
from pattern_samples import as_lists, assert_is, messy
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, create_mask

from csr_attention import Pattern, patterns
from csr_attention.pattern import conversions

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")
LAYOUTS = [
    (torch.sparse_coo, None),
    (torch.sparse_csr, None),
    (torch.sparse_csc, None),
    (torch.sparse_bsr, (2, 3)),
    (torch.sparse_bsc, (2, 3)),
]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(conversions, "CHUNK", 50)


@pytest.mark.parametrize("shape", [(0, 0), (3, 0), (0, 3), (9, 60), (2, 3, 7, 5), (0, 2, 3, 3)])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.float32])
def test_dense(device, shape, dtype):
    mask = torch.rand(shape) < 0.3
    assert_is(Pattern.from_dense(mask.to(device, dtype)), mask, device)
    assert_is(Pattern.from_dense(mask.to(device, dtype).mT), mask.mT, device)


@pytest.mark.parametrize("edges", [0, 1, 50])
def test_edge_index_keeps_repeats_and_gives_their_order(device, edges):
    edge_index = torch.stack([torch.randint(4, (edges,)), torch.randint(6, (edges,))]).to(device)
    pattern = Pattern.from_edge_index(edge_index.int(), 7, 4)
    assert pattern.shape == (1, 1, 7, 4)
    assert as_lists(pattern) == [[[sorted(s for s, t in edge_index.T.tolist() if t == row) for row in range(7)]]]
    assert sorted(pattern.order.tolist()) == list(range(edges))
    assert torch.equal(pattern.to_edge_index(), edge_index[:, pattern.order])


def test_block_layout(device):
    for _ in range(30):
        height, width, rows, columns = (random.randint(1, 4) for _ in range(4))
        layout = torch.rand(2, 3, rows, columns) < 0.5
        m, n = random.randint(0, rows * height), random.randint(0, columns * width)
        mask, there = layout.repeat_interleave(height, 2).repeat_interleave(width, 3), layout.to(device)
        whole = Pattern.from_block_layout(there, (height, width))
        assert_is(whole, mask, device)
        assert torch.equal(whole.to_block_layout((height, width)), there)
        assert_is(Pattern.from_block_layout(Pattern.from_dense(there), (height, width)), mask, device)
        cut = Pattern.from_block_layout(there[1], (height, width), num_queries=m, num_keys=n)
        assert_is(cut, mask[1:, :, :m, :n], device)


def test_block_layout_marks_partly_filled_blocks(device):
    pattern = messy(2, 2, 7, 10, device)
    pooled = torch.nn.functional.max_pool2d(pattern.to_dense().float(), 3, ceil_mode=True)
    assert torch.equal(pattern.to_block_layout(3), pooled.bool())


def test_block_mask(device):
    document = torch.randint(2, (2, 29), device=device).sort().values

    def rule(b, h, query, key):
        return (document[b, query] == document[b, key]) & (key <= query + 3 * h)

    block_mask = create_block_mask(rule, 2, 3, 22, 29, device=device, BLOCK_SIZE=(4, 3))
    assert block_mask.full_kv_num_blocks.any()
    assert_is(Pattern.from_block_mask(block_mask), create_mask(rule, 2, 3, 22, 29, device), device)


def test_block_mask_without_a_rule(device):
    counts, table = torch.tensor([[[2, 0]]], device=device), torch.tensor([[[[2, 0, 1], [1, 0, 2]]]], device=device)
    pattern = Pattern.from_block_mask(BlockMask.from_kv_blocks(counts.int(), table.int(), BLOCK_SIZE=2))
    assert as_lists(pattern) == [[[[0, 1, 4, 5], [0, 1, 4, 5], [], []]]]


@pytest.mark.parametrize(("layout", "block"), LAYOUTS)
@pytest.mark.parametrize("batched", [False, True])
def test_from_sparse(device, layout, block, batched):
    dense = torch.randn(6, 9) * (torch.rand(6, 9) < 0.15)
    if batched:
        dense = torch.stack([dense, dense.flip(0), dense.flip(1), dense.roll(2, 0)]).view(2, 2, 6, 9)
    matrix = dense.to_sparse(layout=layout, blocksize=block).to(device)
    height, width = block or (1, 1)
    stored = torch.nn.functional.max_pool2d(dense.abs().view(-1, 6, 9), (height, width))
    stored = stored.repeat_interleave(height, 1).repeat_interleave(width, 2).view_as(dense)
    assert_is(Pattern.from_sparse(matrix), stored != 0, device)
    assert_is(Pattern.from_sparse(matrix, drop_zeros=True), dense != 0, device)


def test_uncoalesced_values_add_up(device):
    matrix = torch.sparse_coo_tensor([[1, 0, 1, 0], [1, 1, 1, 0]], [2.0, 0, -2, 5], device=device)
    assert as_lists(Pattern.from_sparse(matrix)) == [[[[0, 1], [1]]]]
    assert as_lists(Pattern.from_sparse(matrix, drop_zeros=True)) == [[[[0], []]]]


@pytest.mark.parametrize(("layout", "block", "heads"), [(*kind, 1) for kind in LAYOUTS] + [(*LAYOUTS[0], 2)])
def test_to_sparse(device, layout, block, heads):
    pattern = messy(heads, heads, 6, 9, device)
    values = torch.randint(1, 9, pattern.columns.shape, device=device).float()
    expected = torch.zeros(heads, heads, 6 * 9, device=device)
    expected.scatter_add_(2, (pattern.rows * 9 + pattern.columns).long(), values * pattern.listed)
    matrix = pattern.to_sparse(values, layout=layout, block_size=block)
    assert matrix.layout == layout
    assert torch.equal(matrix.cpu().to_dense(), expected.cpu().view(matrix.shape))
    assert Pattern.from_sparse(matrix, drop_zeros=True).equal(pattern.without_repeats())


@pytest.mark.parametrize("kind", ["csr", "csc", "coo", "bsr", "lil", "dok", "dia"])
def test_from_scipy(kind):
    sparse = pytest.importorskip("scipy.sparse")
    dense = torch.randn(6, 9) * (torch.rand(6, 9) < 0.3)
    for container in (sparse.coo_array, sparse.coo_matrix):
        assert_is(Pattern.from_scipy(container(dense.numpy()).asformat(kind), drop_zeros=True), dense != 0)


def test_scipy_round_trip_keeps_order_repeats_and_zeros(device):
    pytest.importorskip("scipy")
    pattern = messy(1, 1, 8, 5, device)
    values = torch.arange(pattern.columns.shape[2], device=device).bfloat16().requires_grad_()
    matrix = pattern.to_scipy(values)
    assert matrix.data.tolist() == list(range(pattern.nnz))
    back = Pattern.from_scipy(matrix)
    assert Pattern.from_scipy(matrix, drop_zeros=True).nnz == pattern.nnz - 1
    assert matrix.indices.any()
    matrix.indices[:] = 0  # shared with neither pattern
    assert back.equal(pattern)
    assert pattern.columns.any()


def test_corrupt_matrices_are_refused_before_any_conversion():
    sparse = pytest.importorskip("scipy.sparse")
    for make in (torch.sparse_csr_tensor, torch.sparse_csc_tensor):
        with pytest.raises(ValueError, match="is 9"):
            Pattern.from_sparse(make([0, 1, 2], [0, 9], [1.0, 1.0], (2, 2), check_invariants=False))
    with pytest.raises(ValueError, match="holds 9"):
        Pattern.from_sparse(torch.sparse_coo_tensor([[0], [9]], [1.0], (2, 2), check_invariants=False))
    with pytest.raises(ValueError, match="is 9"):
        Pattern.from_scipy(sparse.csc_array((np.ones(2), [0, 9], [0, 1, 2]), shape=(2, 2)))


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.sparse", None)
    with pytest.raises(ImportError, match="pip install scipy"):
        patterns.causal(2).to_scipy()


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda: Pattern.from_dense(torch.tensor([[0, -torch.inf]])), ValueError, "additive mask pass mask == 0"),
        (lambda: Pattern.from_dense(torch.ones(2, 3, 3)), ValueError, r"mask\[:, None\]"),
        (lambda: Pattern.from_dense(torch.eye(2).to_sparse()), TypeError, "from_sparse"),
        (lambda: Pattern.from_dense("mask"), TypeError, "mask must be a tensor"),
        (lambda: Pattern.from_edge_index(torch.zeros(3, 2).long(), 3), ValueError, "transpose"),
        (lambda: Pattern.from_edge_index([[3], [0]], 3), ValueError, "sources.*holds 3.*num_keys"),
        (lambda: Pattern.from_edge_index([[0], [-1]], 3), ValueError, "targets.*holds -1"),
        (lambda: Pattern.from_block_layout(torch.eye(2), 0), ValueError, "block_size"),
        (lambda: Pattern.from_block_layout(torch.eye(2), 4, num_keys=9), ValueError, "cover only 8"),
        (lambda: Pattern.from_block_layout(torch.eye(2), 100_000).columns, ValueError, "entries over all heads"),
        (lambda: Pattern.from_block_mask(torch.eye(2)), TypeError, "BlockMask"),
        (lambda: Pattern.from_sparse(torch.eye(2)), TypeError, "from_dense"),
        (lambda: messy(1, 2, 3, 3).to_edge_index(), ValueError, r"pattern\[b, h, :\]"),
        (lambda: messy(1, 2, 3, 3).to_sparse(layout=torch.sparse_csr), ValueError, "one matrix"),
        (lambda: patterns.full(3).to_sparse(layout=torch.sparse_bsr), ValueError, "block_size is required"),
        (lambda: patterns.full(3).to_sparse(torch.ones(3)), ValueError, "one value per entry"),
    ],
)
def test_bad_arguments(use, error, message):
    with pytest.raises(error, match=message):
        use()
