import pytest
import torch
from block_reference import assert_matches, masked_softmax

from csr_attention import Pattern
from csr_attention.compat import paddle
from csr_attention.pattern import cache


def test_the_documented_example(device):
    x = torch.tensor([[[[0.0, 1], [2, 3], [0, 1], [2, 3]]]], device=device)
    csr = {
        "sparse_csr_offset": torch.tensor([[[0, 2, 4, 6, 8]]], dtype=torch.int32, device=device),
        "sparse_csr_columns": torch.tensor([[[0, 1, 0, 1, 2, 3, 2, 3]]], dtype=torch.int32, device=device),
    }
    near, far = [1.60885942, 2.60885954], [1.99830270, 2.99830270]
    out = paddle.sparse_attention(query=x, key=x, value=x, name="attention", **csr)
    torch.testing.assert_close(out[0, 0].cpu(), torch.tensor([near, far, near, far]))

    mask = torch.ones(4, 4, device=device)
    mask[0, 1] = 0
    out = paddle.sparse_attention(x, x, x, key_padding_mask=x.new_tensor([[1, 1, 1, 0]]), attn_mask=mask, **csr)
    torch.testing.assert_close(out[0, 0].cpu(), torch.tensor([[0, 1], far, [0, 1], [0, 1]]))


@pytest.mark.parametrize("form", ["indices", "csr tensor", "pattern"])
def test_against_dense_with_masks_in_which_only_zero_hides(device, form):
    stored = (torch.rand(6, 50 * 50).argsort(1) < 2000).view(6, 50, 50)
    csr = stored.double().to_sparse_csr().to(device)
    csr.values().zero_()
    stored = stored.view(2, 3, 50, 50)
    padding, mask = (torch.randn(shape).double() * (torch.rand(shape) < 0.7) for shape in ((2, 50), (50, 50)))
    mask[7] = 0
    masks = padding.to(device), mask.to(device)

    def ours(*qkv):
        if form == "indices":
            offset, columns = (t.int().view(2, 3, -1) for t in (csr.crow_indices(), csr.col_indices()))
            return paddle.sparse_attention(*qkv, offset, columns, *masks)
        return paddle.attention(*qkv, csr if form == "csr tensor" else Pattern.from_dense(stored.to(device)), *masks)

    def reference(q, k, v):
        return masked_softmax(q @ k.mT / 4, stored & (padding != 0)[:, None, None] & (mask != 0)) @ v

    assert_matches(ours, reference, torch.randn(3, 2, 3, 50, 16), device)


def test_sparse_mask_is_planned_once_until_it_is_edited(device, monkeypatch):
    builds, build = [], cache.uncached_pattern
    monkeypatch.setattr(cache, "uncached_pattern", lambda *args: builds.append(1) or build(*args))
    x = torch.arange(2.0, device=device, dtype=torch.float64).view(1, 1, 2, 1)
    csr = torch.eye(2)[None].to_sparse_csr().to(device)
    for _ in range(2):
        assert paddle.attention(x, x, x, csr).flatten().tolist() == [0, 1]
    assert len(builds) == 1
    csr.col_indices()[0, 0] = 1
    assert paddle.attention(x, x, x, csr).flatten().tolist() == [1, 1]


def test_bad_sparse_mask():
    x = torch.zeros(2, 1, 4, 8)
    with pytest.raises(TypeError, match="to_sparse_csr"):
        paddle.attention(x, x, x, torch.ones(2, 4, 4))
    with pytest.raises(ValueError, match=r"here \[2, 4, 4\]"):
        paddle.attention(x, x, x, torch.ones(3, 4, 4).to_sparse_csr())
