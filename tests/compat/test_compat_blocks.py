"""The stand-alone block products and softmax, through Triton's and DeepSpeed's interfaces."""

import copy
import itertools
import pickle

import pytest
import torch
from block_reference import assert_matches, element_mask, masked_softmax, ragged_layout, to_blocks, to_dense

from csr_attention.compat import triton
from csr_attention.compat.blocks import products, strips
from csr_attention.compat.deepspeed import MatMul, Softmax

MODES = ["sdd", "dsd", "dds"]
DTYPES = [torch.float16, torch.bfloat16, torch.float32]


@pytest.fixture(params=[0, 1 << 40], ids=["many groups", "one group"])
def grouping(request, monkeypatch):
    monkeypatch.setattr(strips, "GROUP_COST", {"cpu": request.param, "cuda": request.param})


def product_case(layout, block, mode, trans_a=False, trans_b=False, trans_c=False, inner=24, batch=2):
    """Two operands, and the dense function that their product must match."""
    heads, rows, columns = layout.shape[0], layout.shape[1] * block, layout.shape[2] * block

    def dense(m, n, flip):
        return torch.randn(batch, heads, *((n, m) if flip else (m, n)))

    values = torch.randn(batch, int(layout.sum()), block, block)
    if mode == "sdd":
        a, b = dense(columns if trans_c else rows, inner, trans_a), dense(inner, rows if trans_c else columns, trans_b)
    elif mode == "dsd":
        a, b = values, dense(rows if trans_a else columns, inner, trans_b)
    else:
        a, b = dense(inner, columns if trans_b else rows, trans_a), values

    def reference(a, b):
        a, b = (to_dense(t, layout) if kind == "s" else t for t, kind in zip((a, b), mode[1:]))
        c = (a.mT if trans_a else a) @ (b.mT if trans_b else b)
        c = c.mT if trans_c else c
        return to_blocks(c, layout, block) if mode == "sdd" else c

    return (a, b), reference


def dense_softmax(x, layout, scale=1.0, add=0, keep=True):
    block = x.shape[3]
    return to_blocks(
        masked_softmax(to_dense(x, layout) * scale + add, element_mask(layout, block) & keep), layout, block
    )


def scores_for(layout, block=16, batch=2):
    return 3 * torch.randn(batch, int(layout.sum()), block, block)


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3)), ids=str)
@pytest.mark.parametrize("mode", MODES)
def test_products_under_every_transpose(device, grouping, mode, flags):
    layout = ragged_layout()
    operands, reference = product_case(layout, 16, mode, *flags)
    assert_matches(triton.matmul(layout.to(device), 16, mode, device, *flags), reference, operands, device)
    if not flags[2]:
        assert_matches(MatMul(layout, 16, mode, *flags[:2]), reference, operands, device)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("block", [3, 16, 32, 64, 128])
@pytest.mark.parametrize("mode", MODES)
def test_products_at_every_block_size(device, mode, block, dtype):
    layout = ragged_layout()
    operands, reference = product_case(layout, block, mode, inner=17)
    assert_matches(MatMul(layout, block, mode), reference, operands, device, dtype)


@pytest.mark.parametrize("mode", MODES)
def test_wide_products_are_taken_in_pieces(device, mode, monkeypatch):
    monkeypatch.setattr(products, "SCRATCH", 1)
    layout = ragged_layout()
    operands, reference = product_case(layout, 16, mode, inner=70)
    assert_matches(MatMul(layout, 16, mode), reference, operands, device)


@pytest.mark.parametrize("mode", MODES)
def test_products_broadcast_and_take_any_strides(device, mode):
    layout = ragged_layout()
    (a, b), reference = product_case(layout, 16, mode)
    product = MatMul(layout, 16, mode)

    def awkward(a, b):
        shifted = torch.cat([a.new_zeros(1), a.flatten()])[1:].view(a.shape)
        return product(shifted, b.mT.contiguous().mT)

    assert_matches(awkward, reference, (a, b[:1]), device, torch.float32)
    assert_matches(awkward, reference, (a[:1], b), device, torch.float32)


@pytest.mark.parametrize("mode", MODES)
def test_one_operand_may_need_no_gradient(device, mode):
    layout = ragged_layout()
    (a, b), reference = product_case(layout, 16, mode)
    product, a, b = MatMul(layout, 16, mode), a.double(), b.double()
    assert_matches(lambda a: product(a, b.to(device)), lambda a: reference(a, b), [a], device)
    assert_matches(lambda b: product(a.to(device), b), lambda b: reference(a, b), [b], device)


def test_nan_stays_in_the_rows_that_store_its_block(device, grouping):
    layout = torch.tensor([[[1, 1, 1], [0, 1, 0], [0, 0, 0]]])
    dense = torch.ones(1, 1, 48, 8, device=device)
    dense[:, :, :16] = dense[:, :, 32:] = torch.nan
    out = MatMul(layout, 16, "dsd")(torch.ones(1, 4, 16, 16, device=device), dense)[0, 0]
    assert out[:16].isnan().all() and (out[16:32] == 16).all() and (out[32:] == 0).all()


@pytest.mark.parametrize("trans_a", [False, True])
def test_padding_and_empty_rows_take_nothing_from_the_blocks_they_borrow(device, grouping, trans_a):
    layout = torch.tensor([[[0, 0, 0], [1, 1, 1], [0, 1, 0], [0, 0, 0]]])
    product = MatMul(layout.mT if trans_a else layout, 16, "dsd", trans_a=trans_a)
    values, dense = torch.ones(1, 4, 16, 16, device=device), torch.ones(1, 1, 48, 8, device=device)
    for out, listed in (
        (product(values, dense * torch.inf), torch.inf),
        (product(values * torch.nan, dense), torch.nan),
    ):
        expected = torch.tensor([0, listed, listed, 0], device=device).repeat_interleave(16)
        torch.testing.assert_close(out[0, 0], expected[:, None].expand(-1, 8), equal_nan=True)


def test_matmul_drops_the_leading_dimensions_that_its_operands_lack(device):
    layout, a = torch.tensor([[1, 0], [1, 1]]), torch.randn(32, 8, device=device, dtype=torch.float64)
    values = MatMul(layout, 16, "sdd", trans_b=True)(a, a)
    torch.testing.assert_close(values, to_blocks((a @ a.T)[None, None], layout[None], 16)[0])
    torch.testing.assert_close(MatMul(layout, 16, "dsd")(values, a), to_dense(values[None], layout[None])[0] @ a)


def test_out_is_filled_and_returned(device):
    layout = ragged_layout()
    operands, reference = product_case(layout, 16, "dsd")
    product, out = triton.matmul(layout, 16, "dsd", device), torch.empty(2, 2, 48, 24, device=device).double()
    assert_matches(lambda a, b: product(a, b, out=out.clone()), reference, operands, device)
    a, b = (t.double().to(device) for t in operands)
    assert product(a, b, out) is out and torch.equal(out, product(a, b))
    with pytest.raises(ValueError, match="out must have"):
        product(a, b, out[:1])


@pytest.mark.parametrize("scale", [1.0, 0.125, 0.3, 2.0, 0.0, -0.5])
def test_softmax_scales(device, grouping, scale):
    layout = ragged_layout()
    softmax = triton.softmax(layout, 16, device)
    reference = lambda x: dense_softmax(x, layout, scale)  # noqa: E731
    assert_matches(
        lambda x: softmax(x, scale=torch.tensor(scale, dtype=torch.float64)), reference, [scores_for(layout)], device
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("block", [3, 16, 32, 64, 128])
@pytest.mark.parametrize("scale", [0.25, 0.3])
def test_softmax_at_every_block_size(device, block, dtype, scale):
    layout = ragged_layout()
    softmax, x = Softmax(layout, block), scores_for(layout, block) + 200
    assert_matches(lambda x: softmax(x, scale), lambda x: dense_softmax(x, layout, scale), [x], device, dtype)


@pytest.mark.parametrize("scale", [1.0, 0.5, 0.3])
def test_softmax_rows_are_independent(device, grouping, scale):
    layout = torch.tensor([[[1, 1], [0, 1]]])
    x = torch.zeros(1, 3, 16, 16, device=device, dtype=torch.float16)
    x[0, 2, :4] = torch.tensor([[-torch.inf], [-65504], [65504], [torch.nan]])
    weights = triton.softmax(layout, 16, device)(x.requires_grad_(), scale=scale)
    assert (weights[0, :2] == 1 / 32).all() and (weights[0, 2, 1:3] == 1 / 16).all()
    assert (weights[0, 2, 0] == 0).all() and weights[0, 2, 3].isnan().all()
    (grad,) = torch.autograd.grad(weights, x, torch.randn_like(x))
    assert (grad[0, 2, 0] == 0).all() and grad.isnan().sum() == 16


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("extent", [1, 20, 64, 100])
def test_relative_logits_and_causality(device, extent, is_causal):
    layout = ragged_layout()
    softmax = triton.softmax(layout, 16, device)

    def reference(x, table):
        add = x.new_zeros(2, 2, 48, 64)
        for i in range(48):
            first = max(i + 1 - extent, 0)
            add[:, :, i, first : i + 1] = table[:, :, i, first - i - 1 :]
        return dense_softmax(x, layout, 0.4, add, torch.ones(48, 64).tril().bool() | (not is_causal))

    inputs = [scores_for(layout), torch.randn(2, 2, 48, extent)]
    assert_matches(
        lambda x, table: softmax(x, scale=0.4, rel_logits=table, is_causal=is_causal), reference, inputs, device
    )


def test_triton_softmax_leaves_its_input_and_gradient_alone(device):
    layout = torch.ones(1, 2, 2)
    x = scores_for(layout).to(device).requires_grad_()
    before, grad = x.detach().clone(), torch.ones_like(x)
    weights = triton.softmax(layout, 16, device, is_dense=True)(x, scale=0.3)
    weights.backward(grad)
    torch.testing.assert_close(weights, to_blocks((to_dense(before, layout) * 0.3).softmax(3), layout, 16))
    assert torch.equal(x, before) and (grad == 1).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("rpe_shape", [(2, 2, 48, 64), (1, 2, 1, 64), (48, 64)])
@pytest.mark.parametrize("modes", list(itertools.product(["add", "mul"], repeat=2)), ids=str)
def test_deepspeed_softmax_with_rpe_and_masks(device, modes, rpe_shape, dtype):
    layout = ragged_layout()
    padding, mask = (torch.randn(shape).to(dtype) * (torch.rand(shape) < 0.7) for shape in ((2, 64), (48, 64)))
    mask[5] = 0 if modes[1] == "mul" else -torch.inf

    def reference(x, rpe):
        add, keep = rpe, True
        for term, mode in zip((padding[:, None, None], mask), modes):
            add, keep = (add + term, keep) if mode == "add" else (add, keep & (term != 0))
        return dense_softmax(x, layout, 0.4, add, keep)

    def ours(x, rpe):
        return Softmax(layout, 16)(x, 0.4, rpe, padding.to(device), mask.to(device), *modes)

    assert_matches(ours, reference, [scores_for(layout), torch.randn(rpe_shape)], device, dtype)


def test_deepspeed_softmax_overwrites_its_input(device):
    layout = ragged_layout()
    softmax, scores = Softmax(layout, 16), scores_for(layout).double().requires_grad_()
    expected, grad = dense_softmax(scores, layout), torch.randn_like(scores)
    x = scores.detach().to(device, copy=True)
    assert softmax(x) is x
    torch.testing.assert_close(x.cpu(), expected)

    x = scores.to(device).clone()
    x.retain_grad()
    weights = softmax(x)
    weights.backward(grad.to(device))
    assert weights.data_ptr() == x.data_ptr()
    torch.testing.assert_close(x.grad.cpu(), torch.autograd.grad(expected, scores, grad)[0])


def three_steps(layout, block):
    sdd, dsd = triton.matmul(layout, block, "sdd", trans_b=True), triton.matmul(layout, block, "dsd")
    softmax = triton.softmax(layout, block)
    return lambda q, k, v: dsd(softmax(sdd(q, k), scale=0.3), v)


@pytest.mark.parametrize("seed", range(20))
def test_the_three_steps_under_any_grouping(device, seed, monkeypatch):
    torch.manual_seed(seed)
    block, cost = (1, 3, 4, 8)[seed % 4], (0, 1, 3, 10, 1000)[seed % 5]
    monkeypatch.setattr(strips, "GROUP_COST", {device: cost * block**2})
    layout = (torch.rand(2, 6, 7) < torch.rand(2, 6, 1) ** 2).long()
    qkv = [torch.randn(2, 2, side * block, 6) for side in (6, 7, 7)]

    def reference(q, k, v):
        return masked_softmax(q @ k.mT * 0.3, element_mask(layout, block)) @ v

    assert_matches(three_steps(layout, block), reference, qkv, device, torch.float32, stages=3)


@pytest.mark.parametrize("mode", MODES)
def test_products_may_be_overwritten(device, grouping, mode):
    layout = ragged_layout()
    operands, reference = product_case(layout, 16, mode)
    product = MatMul(layout, 16, mode)
    assert_matches(lambda a, b: product(a, b).mul_(2), lambda a, b: reference(a, b) * 2, operands, device)


def test_weights_may_be_overwritten(device):
    layout = ragged_layout()
    x = scores_for(layout).double()
    doubled = triton.softmax(layout, 16)(x.to(device).requires_grad_()).mul_(2)
    torch.testing.assert_close(doubled.cpu(), dense_softmax(x, layout) * 2)


def test_a_batch_of_one_may_have_any_stride(device):
    layout = ragged_layout()
    softmax, x = triton.softmax(layout, 16), scores_for(layout, batch=1).to(device)
    assert torch.equal(softmax(x.as_strided(x.shape, (1, *x.stride()[1:]))), softmax(x))


def test_second_derivatives(device):
    qkv = [torch.randn(1, 2, n, 2, dtype=torch.float64, device=device, requires_grad=True) for n in (6, 8, 8)]
    assert torch.autograd.gradgradcheck(three_steps(ragged_layout(), 2), qkv, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("blocks, batch, dim", [(0, 2, 8), (1, 0, 8), (1, 2, 0)])
def test_nothing_to_compute(device, blocks, batch, dim):
    q = torch.randn(batch, 1, 32, dim, device=device, requires_grad=True)
    out = three_steps(torch.full((1, 2, 2), blocks), 16)(q, q, q)
    out.sum().backward()
    assert out.shape == q.shape and not out.any() and not q.grad.any()


def test_autocast_inference_mode_and_deterministic_mode(device):
    layout, q = ragged_layout(2, 4, 4), torch.randn(2, 2, 64, 16, device=device)
    with torch.inference_mode():
        attend = three_steps(layout, 16)
        expected = attend(q.bfloat16(), q.bfloat16(), q.bfloat16())
    with torch.autocast(device, torch.bfloat16):
        out = attend(q.requires_grad_(), q, q.bfloat16())
    out.sum().backward()
    assert torch.equal(out, expected) and q.grad.dtype == torch.float32 and q.grad.isfinite().all()
    softmax, x = triton.softmax(layout, 16), scores_for(layout).to(device, torch.bfloat16)
    expected = softmax(x)
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.equal(softmax(x), expected)
    finally:
        torch.use_deterministic_algorithms(False)


def test_under_torch_compile_and_torch_func(device):
    attend, q = three_steps(ragged_layout(2, 4, 4), 16), torch.randn(2, 2, 64, 8, device=device, dtype=torch.float64)

    def loss(q):
        return attend(q, q, q).square().sum()

    by_func = torch.func.grad(loss)(q)
    (compiled,) = torch.autograd.grad(torch.compile(loss, backend="aot_eager")(q.requires_grad_()), q)
    (expected,) = torch.autograd.grad(loss(q), q)
    torch.testing.assert_close((by_func, compiled), (expected, expected))


def test_operators_own_their_layout_and_can_be_copied(device):
    layout = ragged_layout()
    a, b = (t.to(device) for t in product_case(layout, 16, "dsd")[0])
    product = MatMul(layout, 16, "dsd")
    expected = product(a, b)
    layout.zero_()
    for other in (product, copy.deepcopy(product), pickle.loads(pickle.dumps(product))):
        assert torch.equal(other(a, b), expected)


LAYOUT, X, DENSE = torch.ones(2, 2, 2), torch.zeros(1, 8, 16, 16), torch.zeros(1, 2, 32, 32)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: MatMul(LAYOUT, 16, "ssd"), NotImplementedError, "mode must be"),
        (lambda: MatMul(LAYOUT[None], 16, "sdd"), ValueError, "layout must be"),
        (lambda: MatMul(LAYOUT, 0, "sdd"), ValueError, "block must be at least 1"),
        (lambda: MatMul(LAYOUT, 16, "sdd")(DENSE, DENSE.double()), ValueError, "one dtype"),
        (lambda: MatMul(LAYOUT, 16, "sdd")(DENSE, DENSE.to("meta")), ValueError, "b is on meta"),
        (lambda: MatMul(LAYOUT, 16, "sdd")(DENSE[None], DENSE), ValueError, "at most 4"),
        (lambda: MatMul(LAYOUT, 16, "sdd")(DENSE[..., :8], DENSE), ValueError, "inner size"),
        (lambda: MatMul(LAYOUT, 16, "sdd")(DENSE[:, :, :16], DENSE), ValueError, r"a must be \[batch, 2, 32, any\]"),
        (lambda: MatMul(LAYOUT, 16, "dsd")(X[:, :7], DENSE), ValueError, r"a must be \[batch, 8, 16, 16\]"),
        (lambda: MatMul(LAYOUT, 16, "dds")(DENSE.repeat(2, 1, 1, 1), X.repeat(3, 1, 1, 1)), ValueError, "batch sizes"),
        (lambda: Softmax(LAYOUT, 16)(X, rpe=X), ValueError, "rpe must be"),
        (lambda: Softmax(LAYOUT, 16)(X, rpe=DENSE.half()), ValueError, "rpe must have the scores' dtype"),
        (lambda: Softmax(LAYOUT, 16)(X, key_padding_mask=torch.ones(1, 31)), ValueError, "key_padding_mask must be"),
        (lambda: Softmax(LAYOUT, 16)(X, attn_mask_mode="multiply"), ValueError, "attn_mask_mode must be"),
        (lambda: triton.softmax(LAYOUT, 16)(X, rel_logits=DENSE.half()), ValueError, "rel_logits must have"),
        (lambda: triton.softmax(LAYOUT, 16)(X, rel_logits=DENSE[:, :, :8]), ValueError, "rel_logits must be"),
        (lambda: triton.softmax(LAYOUT, 16)(X, scale=torch.ones(1, requires_grad=True)), ValueError, "no gradient"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
