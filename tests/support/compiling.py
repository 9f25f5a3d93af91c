"""What the tests of compiled and traced code share."""

import pytest
import torch
from problems import Target, make_counts
from steps import planned

from csr_attention import attention_weights, merge_attention, sddmm, softmax, sparse_attention, spmm

raw_or_planned = pytest.mark.parametrize("is_planned", [False, True], ids=["raw", "pattern"])
auto = pytest.mark.parametrize(
    "target",
    [
        pytest.param(Target("cpu", "staged"), id="cpu-staged"),
        pytest.param(Target("cuda", "auto"), id="cuda-auto", marks=pytest.mark.gpu),
    ],
)


def compile_whole(function, backend="aot_eager", *, dynamic=False):
    """Symbolic sizes take several times as long to trace, so only tests that bear on sizes ask for them."""
    return torch.compile(function, fullgraph=True, dynamic=dynamic, backend=backend)


def assert_same_step(compiled, eager, leaves, *args, **tolerances):
    outs = [function(*leaves, *args) for function in (compiled, eager)]
    grad = torch.randn_like(outs[1])
    torch.testing.assert_close(*[(out, torch.autograd.grad(out, leaves, grad)) for out in outs], **tolerances)


def leaves_of(problem):
    return [problem.arguments[name].requires_grad_() for name in ("query", "key", "value")]


def everything_else(query, key, value, bias, pattern, mask):
    weights = softmax(sddmm(query, key, pattern), pattern, mask, scale=0.2)
    weights = weights + attention_weights(query, key, pattern, None, mask, bias=bias, is_causal=True, query_start=9)
    out, lse = sparse_attention(query, key, value, pattern, return_lse=True)
    return merge_attention([spmm(weights, pattern, value), out], [lse * 0.5, lse])[0]


def everything_else_arguments(target):
    problem = target.problem(make_counts("ragged", 20, 30, 2, 2), "masks bias", heads=4, kv_heads=2)
    arguments = planned(problem).arguments
    return [*leaves_of(problem), arguments["bias"].requires_grad_()], arguments["offset"], arguments["key_padding_mask"]
