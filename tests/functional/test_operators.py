"""`sddmm`, `softmax` and `spmm`."""

import pytest
import torch
from problems import BF16, F16, F32, F64, LAYOUTS, Variant, laid_out, make_counts, make_problem, to_csr
from reference import assert_agrees, attention

from csr_attention import Pattern, sddmm, softmax, sparse_attention, spmm
from csr_attention.engines.staged.matrix import LAYOUTS_KEPT, block_diagonal, without_repeats


def make_pattern(device, name="ragged", shape=(7, 9, 2, 2)):
    offset, columns = to_csr(make_counts(name, *shape), shuffle=True, spare=2, padding=-1)
    return Pattern(offset.to(device), columns.to(device), shape[1])


def normal(device, *shape, dtype=F64):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


def one_hot(pattern, heads):
    """`[b, heads, E, M, N]`: each entry's cell."""
    rows, keys = pattern.shape[2:]
    cells = torch.nn.functional.one_hot(pattern.rows.long() * keys + pattern.columns, rows * keys)
    cells = (cells * pattern.listed[..., None]).unflatten(3, (rows, keys))
    return cells.repeat_interleave(heads // pattern.shape[1], 1).double()


@pytest.mark.parametrize("dtype", [F16, BF16, F32, F64], ids=str)
@pytest.mark.parametrize("name", ["ragged", "repeats", "empty"])
def test_products_match_dense_ones(device, name, dtype):
    pattern = make_pattern(device, name)
    cells = one_hot(pattern, 4)
    a, b = normal(device, 2, 4, 7, 5, dtype=dtype), normal(device, 1, 1, 11, 5, dtype=dtype)
    values = normal(device, *cells.shape[:3], dtype=dtype)
    keys = b[:, :, :9].double()
    for found, expected, inputs in [
        (sddmm(a, b, pattern), (cells * (a.double() @ keys.mT)[:, :, None]).sum((3, 4)), (a, b)),
        (spmm(values, pattern, b), (cells * values[..., None, None]).sum(2) @ keys, (values, b)),
    ]:
        torch.testing.assert_close(found, expected.to(dtype))
        grad = torch.randn_like(found)
        gradients = torch.autograd.grad(expected, inputs, grad.double(), retain_graph=True)
        torch.testing.assert_close(torch.autograd.grad(found, inputs, grad), gradients)


@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("dim", [3, 128, 256])
@pytest.mark.parametrize("keys, per_row", [(2, 9), (64, 40), (64, 200)])
def test_sddmm_gives_every_repeat_its_cell(device, keys, per_row, dim, dtype):
    columns = torch.randint(keys, (32, per_row), device=device)
    pattern = Pattern(torch.arange(33, device=device) * per_row, columns.flatten(), keys)
    a, b = normal(device, 1, 2, 32, dim, dtype=dtype), normal(device, 1, 1, keys, dim, dtype=dtype)
    expected = (a.double() @ b.double().mT).gather(3, columns.expand(1, 2, -1, -1)).flatten(2)
    limit = dim * torch.finfo(dtype).eps * 8
    torch.testing.assert_close(sddmm(a, b, pattern).double(), expected, rtol=0, atol=limit)


def test_distinct_cells_are_kept_counted_and_dropped_with_their_matrix(device):
    pattern = make_pattern(device, "repeats")
    matrix = block_diagonal(pattern, 2, 2, 2, 2)
    before = pattern.nbytes
    with torch.inference_mode():
        cells = without_repeats(pattern, 2, 2, 2, 2)
    assert without_repeats(pattern, 2, 2, 2, 2) is cells and block_diagonal(pattern, 2, 2, 2, 2) is matrix
    assert pattern.nbytes > before and not cells.places.is_inference()
    assert len(cells.matrix.columns) == pattern.without_repeats().nnz < pattern.nnz
    assert torch.equal(cells.matrix.columns[cells.places], matrix.columns)
    for more in range(LAYOUTS_KEPT):
        block_diagonal(pattern, 2, 4 + 2 * more, 2, 2)
    assert without_repeats(pattern, 2, 2, 2, 2) is not cells


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_three_make_attention(device, layout):
    def pipeline(query, key, value, offset, columns, key_padding_mask, attn_mask, **_):
        pattern = Pattern(offset, columns, 90)
        scores = laid_out(sddmm(query, key, pattern), layout)
        weights = laid_out(softmax(scores, pattern, key_padding_mask, attn_mask, scale=0.3), layout)
        return spmm(weights, pattern, value), attention(**problem.arguments)[1]

    problem = make_problem(Variant(F64, 5, 3, "masks"), make_counts("ragged", 40, 90, 2, 2), device, heads=4)
    problem = problem.having(is_causal=False, query_start=None, scale=0.3).laid_out(lambda: layout)
    assert_agrees(pipeline, problem.arguments, problem.grad_out)


@pytest.mark.parametrize("name", ["sddmm", "softmax", "spmm"])
def test_first_second_and_third_derivatives(device, name):
    pattern = make_pattern(device, "ragged", (6, 5, 1, 2))
    mask = torch.tensor([[1, 1, 0, 1, 1]], device=device)
    a, b, values = normal(device, 1, 2, 6, 2), normal(device, 1, 1, 5, 2), normal(device, *pattern.columns.shape)
    assert pattern.longest_row > 2
    function, inputs = {
        "sddmm": (lambda a, b: sddmm(a, b, pattern), (a, b)),
        "softmax": (lambda values: softmax(values, pattern, mask, scale=0.7), (values,)),
        "spmm": (lambda values, b: spmm(values, pattern, b), (values, b)),
    }[name]

    def gradient(*inputs):
        return torch.autograd.grad(function(*inputs).sin().sum(), inputs, create_graph=True)

    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)
    assert torch.autograd.gradcheck(gradient, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(gradient, inputs, fast_mode=True)


@pytest.mark.parametrize("scale", [1.0, 0.0, -1.0])
def test_softmax_hides_minus_infinity_and_padding_at_any_scale(device, scale):
    pattern = Pattern(torch.tensor([0, 3, 3, 4], device=device), torch.tensor([0, 1, 2, 0, -1], device=device))
    values = torch.tensor([[[2, -torch.inf, 2, -torch.inf, torch.nan]]], device=device, requires_grad=True)
    weights = softmax(values, pattern, scale=scale)
    assert weights.flatten().tolist() == [0.5, 0, 0.5, 0, 0]
    weights.backward(values.new_tensor([[[1, torch.nan, 0, torch.nan, torch.nan]]]))
    assert values.grad.flatten().tolist() == [scale / 4, 0, -scale / 4, 0, 0]


def test_softmax_of_one_entry_whose_stride_is_arbitrary(device):
    """A dimension of size 1 counts as contiguous with any stride, but torch's `segment_reduce` steps by it."""
    pattern = Pattern(torch.tensor([0, 1], device=device), torch.tensor([0], device=device))
    values, grad = (torch.randn(2, 1, 8, device=device).mT for _ in range(2))
    weights = softmax(values.requires_grad_(), pattern)
    weights.backward(grad)
    assert (weights == 1).all() and not values.grad.any()
    query = torch.zeros(2, 8, 1, 4, device=device)
    lse = sparse_attention(query, query, query, pattern, bias=values, return_lse=True, engine="staged")[1]
    torch.testing.assert_close(lse, values)


def test_softmax_of_rows_of_any_length(device):
    lengths = [1, 31, 32, 33, 0, 1023, 1025, 70_000]
    offset = torch.tensor([0, *lengths], device=device).cumsum(0)
    pattern = Pattern(offset, torch.zeros(sum(lengths), dtype=torch.int64, device=device))
    values = normal(device, 2, 3, sum(lengths))
    found, expected = softmax(values, pattern), torch.cat([row.softmax(2) for row in values.split(lengths, 2)], 2)
    torch.testing.assert_close(found, expected)
    grad = torch.randn_like(found)
    torch.testing.assert_close(torch.autograd.grad(found, values, grad), torch.autograd.grad(expected, values, grad))


def test_spmm_ignores_padding_and_entries_of_zero(device):
    pattern = Pattern(torch.tensor([0, 2, 3], device=device), torch.tensor([0, 1, 1, 0], device=device))
    values = torch.tensor([[[2, 0, 1, torch.nan]]], device=device)
    dense = torch.tensor([3, torch.inf], device=device).view(1, 1, 2, 1)
    assert spmm(values, pattern, dense).flatten().tolist() == [6, torch.inf]


def test_results_may_be_changed_in_place(device):
    pattern = make_pattern(device)
    a, b = normal(device, 2, 2, 7, 3), normal(device, 2, 2, 9, 3)
    (expected,) = torch.autograd.grad(spmm(sddmm(a, b, pattern), pattern, b).sum() * 6, a)
    (found,) = torch.autograd.grad(spmm(sddmm(a, b, pattern).mul_(2), pattern, b).mul_(3).sum(), a)
    torch.testing.assert_close(found, expected)


def test_bad_arguments(device):
    pattern = make_pattern(device)
    a, b, values = normal(device, 2, 2, 7, 3), normal(device, 2, 2, 9, 3), normal(device, *pattern.columns.shape)
    for function, arguments, message in [
        (sddmm, (a, b, pattern.offset), "pattern must be a Pattern"),
        (sddmm, (a[0], b, pattern), "a must be"),
        (sddmm, (a, b[..., :2], pattern), "same last dimension"),
        (sddmm, (a, b.float(), pattern), "dtypes must match"),
        (sddmm, (a[:, :, :6], b, pattern), "7 rows"),
        (sddmm, (a, b[:, :, :8], pattern), "9 keys"),
        (softmax, (values[..., 1:], pattern), "values must be"),
        (softmax, (values.long(), pattern), "values must be float16"),
        (softmax, (values, pattern, torch.ones(2, 8, device=device)), "key_padding_mask must be"),
        (spmm, (values[0], pattern, b), "values must be"),
        (spmm, (values, pattern, b[:, :, :8]), "9 keys"),
        (spmm, (values, pattern, b.repeat(1, 3, 1, 1)), "dense has 6 heads"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            function(*arguments)
