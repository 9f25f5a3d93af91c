"""`FlopCounterMode` counts the pattern's own products, whichever way a call runs."""

import pytest
import torch
from compiling import leaves_of
from problems import Target, make_counts
from steps import planned
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

from csr_attention import attention_weights, patterns, sddmm, softmax, sparse_attention, spmm
from csr_attention.nn import SparseMultiheadAttention

WINDOW = patterns.window(6, 2)
ENTRIES = 2 * 3 * WINDOW.nnz
STAGES = {
    "attention": (lambda q, k, v, pattern: sparse_attention(q, k, v, pattern), 4 + 5),
    "weights": (lambda q, k, v, pattern: attention_weights(q, k, pattern), 4),
    "stages": (lambda q, k, v, pattern: spmm(softmax(sddmm(q, k, pattern), pattern), pattern, v), 4 + 5),
}


def counted(function, *args, **kwargs):
    with FlopCounterMode(display=False) as counter:
        result = function(*args, **kwargs)
    return counter.get_total_flops(), result


def operands(device="cpu"):
    return [torch.randn(2, 3, 6, dim, device=device, requires_grad=True) for dim in (4, 4, 5)]


@pytest.mark.parametrize("options", ["", "bias"])
def test_every_engine_counts_the_same(target, options):
    counts = make_counts("ragged", 20, 30, 1, 2)
    problem = planned(target.problem(counts, options, batch=3, heads=4, kv_heads=2))
    leaves, expected = leaves_of(problem), 2 * (32 + 32) * 3 * 2 * int(counts.sum())
    forward, out = counted(target.attend, **problem.arguments)
    backward, _ = counted(torch.autograd.grad, out.sum(), leaves)
    inference, _ = counted(torch.no_grad()(target.attend), **problem.arguments)
    assert (forward, backward, inference) == (expected, 2 * expected, expected)


def test_a_full_pattern_counts_as_dense_attention_does():
    x = torch.randn(1, 2, 150, 4)
    dense, _ = counted(lambda: (x @ x.mT).softmax(3) @ x)
    assert counted(torch.no_grad()(Target("cpu", "staged").attend), x, x, x, patterns.window(150, 150, 150))[0] == dense


@pytest.mark.parametrize("name", STAGES)
@pytest.mark.parametrize("way", ["eager", "meta", "graph"])
def test_operators_count_as_eager_calls_do(name, way):
    device, (function, dims) = "meta" if way == "meta" else "cpu", STAGES[name]
    leaves, pattern = operands(device), WINDOW.to(device)

    def step(*leaves):
        return torch.autograd.grad(function(*leaves, pattern).sum(), leaves, allow_unused=True)

    assert counted(make_fx(step)(*leaves) if way == "graph" else step, *leaves)[0] == 3 * 2 * dims * ENTRIES


@pytest.mark.parametrize("engine", ["staged", "chunked"])
def test_each_example_of_vmap_counts(engine):
    query, key, value = operands()
    attend = torch.vmap(lambda query: sparse_attention(query, key, value, WINDOW, engine=engine))
    assert counted(attend, query.expand(7, *query.shape))[0] == 7 * 2 * (4 + 5) * ENTRIES


def test_the_count_goes_to_the_module_that_calls():
    with FlopCounterMode(display=False) as counter:
        SparseMultiheadAttention(12, 3)(torch.randn(2, 6, 12), pattern=WINDOW)
    assert counter.get_flop_counts()["SparseMultiheadAttention"]["csr_attention"] == 2 * (4 + 4) * ENTRIES
