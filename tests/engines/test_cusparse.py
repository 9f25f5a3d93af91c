"""The two ends at which cuSPARSE's release notes list faults of CSR SpMM."""

import itertools

import pytest
import torch

from csr_attention import Pattern, sddmm, spmm


def check_products(mask, dim, dtype):
    rows, keys = mask.shape
    pattern = Pattern.from_dense(mask)
    # Small integers, so that every sum is exact.
    a, b = (torch.randint(-1, 2, (1, 1, n, dim), device=mask.device).to(dtype) for n in (rows, keys))
    weights = torch.randint(1, 4, mask.shape, device=mask.device).to(dtype) * mask
    expected = (weights[:, :, None] * b[0, 0]).sum(1)
    assert torch.equal(spmm(weights[mask][None, None], pattern, b)[0, 0], expected)
    assert torch.equal(sddmm(a, b, pattern)[0, 0], (a[0, 0, :, None] * b[0, 0]).sum(2)[mask])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_smallest_products(device, dtype):
    for rows, keys, dim in itertools.product((1, 2, 3, 33), (1, 2, 5), (1, 2, 3, 4, 9)):
        check_products(torch.ones(rows, keys, dtype=torch.bool, device=device).tril(1), dim, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.parametrize("dim", [65_537, 1 << 18, 8_500_001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_very_many_dense_columns(dim, dtype, is_deterministic, request):
    if is_deterministic:
        request.getfixturevalue("deterministic")
    check_products(torch.ones(3, 4, dtype=torch.bool, device="cuda").tril(1), dim, dtype)
