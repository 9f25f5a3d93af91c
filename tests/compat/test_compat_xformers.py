import copy
import pickle

import pytest
import torch
from block_reference import assert_matches, element_mask, masked_softmax, ragged_layout, to_blocks
from torch.nn import functional as F

from csr_attention.compat.xformers import BlockSparseTensor, SparseCSRTensor, masked_matmul


@pytest.fixture(params=["blocks", "csr"])
def make(request, device):
    """Draws a sparse tensor on a new pattern. Returns it, and its dense form on the CPU."""

    def draw(block=16):
        if request.param == "csr":
            stored = torch.rand(30, 41) < 0.3
            stored[3] = False
            dense = torch.randn(2, 30, 41, dtype=torch.float64) * stored
            return SparseCSRTensor.from_dense(dense.to(device)), dense
        layout = ragged_layout()
        dense = torch.randn(2, 2, 3 * block, 4 * block, dtype=torch.float64) * element_mask(layout, block)
        return BlockSparseTensor(to_blocks(dense, layout, block).to(device), layout.to(device)), dense

    return draw


@pytest.mark.parametrize("block, dtype", [(16, "float64"), (32, "float32"), (64, "float16"), (128, "bfloat16")])
def test_attention(make, device, block, dtype):
    mask, dense = make(block)
    qkv = [torch.randn(*dense.shape[:-2], dense.shape[side], 16) * 0.5 for side in (-2, -1, -1)]
    assert_matches(
        lambda q, k, v: torch.softmax(masked_matmul(q, k.transpose(-2, -1), mask), dim=-1) @ v,
        lambda q, k, v: masked_softmax(q @ k.mT, dense != 0) @ v,
        qkv, device, getattr(torch, dtype), stages=3,
    )  # fmt: skip


def test_every_spelling_of_softmax_and_product(make, device):
    sparse, dense = make()
    last = sparse.ndim - 1
    for weights in (sparse.softmax(-1), sparse.softmax(dim=last), torch.softmax(sparse, last), F.softmax(sparse, -1)):
        assert type(weights) is type(sparse)
        torch.testing.assert_close(weights.to_dense().cpu(), masked_softmax(dense, dense != 0))
    v = dense.mT.to(device)
    for product in (sparse @ v, sparse.matmul(v), sparse.bmm(v), torch.matmul(sparse, v), torch.bmm(sparse, v)):
        assert type(product) is torch.Tensor
        torch.testing.assert_close(product.cpu(), dense @ dense.mT)


def test_gradients_come_on_the_same_pattern(make, device):
    sparse, dense = make()
    assert sparse.grad is None and not sparse.requires_grad
    assert sparse.requires_grad_() is sparse and sparse.requires_grad and sparse.values().requires_grad
    grad = torch.randn_like(dense)
    (sparse.to_dense() * grad.to(device)).sum().backward()
    torch.testing.assert_close(sparse.grad.to_dense().cpu(), grad * (dense != 0))
    assert not sparse.detach().requires_grad and sparse.detach().equal(sparse)
    sparse.grad = None
    assert sparse.values().grad is None and not sparse.requires_grad_(False).requires_grad


def test_dropout(make):
    sparse, _ = make()
    dropped = torch.nn.Dropout(0.5)(sparse.requires_grad_()).values()
    kept = dropped != 0
    assert 0.4 < kept.double().mean() < 0.6 and torch.equal(dropped, sparse.values() * kept * 2)
    dropped.sum().backward()
    assert torch.equal(sparse.grad.values(), 2.0 * kept)
    assert F.dropout(sparse, 0.5, training=False).equal(sparse)


def test_moving_and_casting(make, device):
    sparse, dense = make()
    assert sparse.shape == dense.shape and sparse.dtype == torch.float64 and sparse.device.type == device
    assert sparse.to(device) is sparse and type(sparse).__name__ in repr(sparse)
    moved = sparse.to("cpu", torch.float32)
    assert moved.dtype == torch.float32 and moved.device.type == "cpu"
    torch.testing.assert_close(moved.softmax(-1).to_dense(), masked_softmax(dense, dense != 0).float())
    torch.testing.assert_close(moved.to(device).softmax(-1).values(), sparse.float().softmax(-1).values())


def test_copies(make):
    (sparse, dense), (other, other_dense) = make(), make()
    assert not torch.equal(sparse, other) and not sparse.equal(sparse.to_dense())
    for twin in (copy.deepcopy(sparse), pickle.loads(pickle.dumps(sparse)), sparse.clone()):
        assert torch.equal(twin, sparse)
        twin.values().zero_()
        assert not torch.equal(twin, sparse)
        storage = twin.values().data_ptr()
        assert twin.copy_(sparse).equal(sparse) and twin.values().data_ptr() == storage
    alias = sparse.detach()
    assert sparse.copy_(other) is sparse and sparse.equal(other)
    assert torch.equal(sparse.to_dense().cpu(), other_dense) and torch.equal(alias.to_dense().cpu(), dense)


def test_as_a_buffer_of_a_module(make, device):
    module, (sparse, _), (other, _) = torch.nn.Module(), make(), make()
    module.register_buffer("mask", sparse.cpu())
    assert module.to(device).state_dict()["mask"].equal(sparse)
    module.load_state_dict({"mask": other})
    assert module.mask.equal(other) and module.half().mask.dtype == torch.float16


def test_what_is_not_supported_says_so(make):
    sparse, _ = make()
    with pytest.raises(NotImplementedError, match=r"torch.exp.*\.values\(\)"):
        torch.exp(sparse)
    with pytest.raises(NotImplementedError, match="sparse @ dense"):
        torch.matmul(sparse.to_dense().mT, sparse)
    with pytest.raises(ValueError, match="dim must be the last"):
        sparse.softmax(sparse.ndim - 2)
    with pytest.raises(ValueError, match="must be"):
        sparse @ sparse.to_dense()
    with pytest.raises(ValueError, match="a and b must"):
        masked_matmul(sparse.to_dense(), sparse.to_dense(), sparse)
    with pytest.raises(TypeError, match="one kind"):
        sparse.copy_(sparse.to_dense())


def test_csr_indices_transpose_and_arithmetic(device):
    offsets, columns = (torch.tensor(t, dtype=torch.int32, device=device) for t in ([0, 1, 1, 3], [1, 3, 0]))
    values = torch.tensor([[1.0, 2, 3], [4, 5, 6]], device=device, requires_grad=True)
    a, b = (SparseCSRTensor(offsets, columns, v, (2, 3, 4)) for v in (values, values + 1))
    x, y = a.to_dense(), b.to_dense()
    assert x[0].tolist() == [[0, 1, 0, 0], [0, 0, 0, 0], [3, 0, 0, 2]]
    assert torch.equal(a._csr_row_offsets, offsets) and torch.equal(a._csr_column_indices, columns)
    assert a._csr_row_indices.tolist() == [2, 0, 1]
    for sparse, dense in [
        (a.transpose(1, 2), x.mT), (torch.transpose(a, -2, -1), x.mT), (SparseCSRTensor.from_dense(x), x),
        (a + b, x + y), (torch.add(a, b, alpha=2), x + 2 * y), (a * b, x * y), (a * 3, x * 3), (0.5 * a, x / 2),
    ]:  # fmt: skip
        assert torch.equal(sparse.to_dense(), dense)
        grads = [torch.autograd.grad(t.square().sum(), values, retain_graph=True) for t in (sparse.to_dense(), dense)]
        torch.testing.assert_close(*grads)

    keep = torch.arange(4, device=device) > 0
    for both in (a & keep, keep & a, torch.logical_and(a, keep), (a & keep) & b):
        assert both.values().shape == (2, 2) and torch.equal(both.to_dense(), (x != 0) & keep)
    with pytest.raises(NotImplementedError, match="one shape and pattern"):
        a + (a & keep)
    with pytest.raises(ValueError, match="last two"):
        a.transpose(0, 1)


def test_bad_constructors():
    offsets, columns = torch.tensor([0, 1, 2]), torch.tensor([0, 1])
    with pytest.raises(ValueError, match="row_offsets must be"):
        SparseCSRTensor(offsets, columns, torch.ones(1, 2), (1, 3, 2))
    with pytest.raises(ValueError, match=r"values \[2, 2\]"):
        SparseCSRTensor(offsets, columns, torch.ones(1, 2), (2, 2, 2))
    with pytest.raises(ValueError, match="same places"):
        SparseCSRTensor.from_dense(torch.eye(2)[:, None])
    with pytest.raises(ValueError, match=r"values must be \[batch, 4, 16, 16\]"):
        BlockSparseTensor(torch.ones(1, 3, 16, 16), torch.ones(1, 2, 2))


def test_masked_matmul_with_dense_masks(device):
    a, b, added = (torch.randn(shape, device=device) for shape in ((2, 3, 4), (2, 4, 5), (3, 5)))
    torch.testing.assert_close(masked_matmul(a, b), a @ b)
    torch.testing.assert_close(masked_matmul(a, b, added), a @ b + added)
    torch.testing.assert_close(masked_matmul(a, b, added > 0), torch.where(added > 0, a @ b, -torch.inf))


def test_to_dense_takes_a_dtype():
    dense = torch.rand(1, 4, 4).tril()
    for tensor in (SparseCSRTensor.from_dense(dense), BlockSparseTensor(dense[None], torch.ones(1, 1, 1))):
        torch.testing.assert_close(tensor.to_dense(torch.float64).view(1, 4, 4), dense.double())


def test_a_sparse_gradient_must_have_the_same_pattern():
    lower = SparseCSRTensor.from_dense(torch.ones(1, 3, 3).tril()).requires_grad_()
    upper = SparseCSRTensor.from_dense(torch.ones(1, 3, 3).triu())
    for call in (lambda: (lower * 2).backward(upper), lambda: setattr(lower, "grad", upper)):
        with pytest.raises(ValueError, match="shape and pattern"):
            call()
    (lower * 2).backward(upper.transpose(1, 2))
    assert torch.equal(lower.grad.to_dense(), 2 * torch.ones(1, 3, 3).tril())
