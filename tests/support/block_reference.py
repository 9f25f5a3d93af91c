"""The block format in plain loops, and dense float64 to compare the compatibility layers with."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

GOLDEN = Path(__file__).resolve().parents[3] / "shared" / "compat"

# Errors as a share of the largest exact value. In 16 bits that is two machine epsilons.
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}


def golden_cases(name):
    """Parameters `(case, expected)` for each of upstream's recorded results."""
    if not (GOLDEN / name).exists():
        return [pytest.param(None, None, marks=pytest.mark.skip(reason="the golden data is absent"))]
    with np.load(GOLDEN / name) as data:
        return [pytest.param(c, torch.tensor(data[c["key"]]), id=c["key"]) for c in json.loads(str(data["cases"]))]


def ragged_layout(heads=2, rows=3, columns=4):
    """Rectangular, with a full block row, an empty one and an empty block column."""
    layout = (torch.rand(heads, rows, columns) < 0.5).long()
    layout[0, 0], layout[-1, 1], layout[-1, :, 2] = 1, 0, 0
    return layout


def to_blocks(dense, layout, block):
    places = layout.nonzero().tolist()
    return torch.stack([dense[:, h, r * block :, c * block :][:, :block, :block] for h, r, c in places], 1)


def to_dense(values, layout):
    block = values.shape[3]
    dense = values.new_zeros(len(values), len(layout), layout.shape[1] * block, layout.shape[2] * block)
    for index, (h, r, c) in enumerate(layout.nonzero().tolist()):
        dense[:, h, r * block : (r + 1) * block, c * block : (c + 1) * block] = values[:, index]
    return dense


def element_mask(layout, block):
    return layout.bool().repeat_interleave(block, -1).repeat_interleave(block, -2)


def masked_softmax(scores, keep):
    """Zeros for a row with nothing visible."""
    keep = keep & (scores != -torch.inf)
    alive = keep.any(-1, keepdim=True)
    return torch.where(alive, torch.where(keep, scores, -torch.inf), 0).softmax(-1) * alive


def assert_matches(function, reference, inputs, device, dtype=torch.float64, *, stages=1):
    """Compares results and gradients with `reference`, in float64 on the CPU. Each stage rounds its result."""
    inputs = [t.to(dtype) for t in inputs]
    ours = [t.to(device, copy=True).requires_grad_() for t in inputs]
    exact = [t.to(torch.float64, copy=True).requires_grad_() for t in inputs]
    out, expected = function(*ours), reference(*exact)
    assert out.dtype == dtype and out.device.type == device
    grad = torch.randn(expected.shape).to(dtype)
    found = (out, *torch.autograd.grad(out, ours, grad.to(device)))
    for actual, wanted in zip(found, (expected, *torch.autograd.grad(expected, exact, grad.double()))):
        limit = stages * TOLERANCE[dtype] * float(wanted.detach().abs().max())
        torch.testing.assert_close(actual.double().cpu(), wanted, rtol=0, atol=limit)
