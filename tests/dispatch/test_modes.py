"""Autocast, and `torch.func.grad` beside ordinary steps."""

import pytest
import torch
from problems import BF16, F16, F32, F64, SCORE_OPTIONS, Variant, make_counts, make_problem
from worked import EVEN, expect, indices, operands, results

from csr_attention import Pattern, attention_weights, sddmm, softmax, spmm


@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_autocast_takes_mixed_dtypes(target, dtype, backward_inside):
    inputs = [*operands(target, dtype=F32)[:2], operands(target, dtype=dtype)[2]]
    with torch.autocast(target.device, dtype):
        out, lse = target.attend_with_lse(*inputs, *indices(target), scale=1.0)
    with torch.autocast(target.device, dtype, enabled=backward_inside):
        found = results(out, inputs)
    assert [t.dtype for t in (lse, *found.values())] == [F32, dtype, F32, F32, dtype]
    expect({name: tensor.to(dtype) for name, tensor in found.items()}, **EVEN)


def test_autocast_changes_nothing_for_inputs_in_its_dtype(target):
    options = SCORE_OPTIONS if target.engine == "tile" else f"{SCORE_OPTIONS} edge_key edge_value"
    problem = make_problem(Variant(BF16, options=options), make_counts("ragged", 40, 50), target.device, heads=2)
    with torch.autocast(target.device, BF16):
        found = target.run(problem)
    torch.testing.assert_close(found, target.run(problem))


def test_autocast_in_the_other_functions(device):
    pattern = Pattern(torch.arange(4, device=device), torch.arange(3, device=device))
    x = torch.ones(1, 1, 3, 2, device=device)
    with torch.autocast(device, BF16):
        scores = sddmm(x, x.to(BF16), pattern)
        found = [scores, spmm(softmax(scores.float(), pattern), pattern, x), attention_weights(x, x, pattern)]
        assert sddmm(x.double(), x.double(), pattern).dtype == F64
    assert [(t.dtype, t.unique().tolist()) for t in found] == [(BF16, [2]), (BF16, [1]), (BF16, [1])]


@pytest.mark.parametrize("inside", [False, True], ids=["indices-outside", "indices-inside"])
def test_func_grad_and_an_ordinary_step_afterwards(target, inside):
    def loss(*inputs):
        return target.attend(*inputs, *(indices(target) if inside else csr), scale=1.0).sum()

    inputs, csr = operands(target), indices(target)
    gradients = torch.func.grad(loss, (0, 1, 2))(*(t.detach() for t in inputs))
    found = {name: gradient[0, 0, :, 0] for name, gradient in zip(("dq", "dk", "dv"), gradients)}
    expect(found, dq=EVEN["dq"], dk=EVEN["dk"], dv=EVEN["dv"])
    expect(results(target.attend(*inputs, *csr, scale=1.0), inputs), **EVEN)


def test_func_grad_twice_with_every_score_option(target):
    def curvature(attend):
        def loss(query):
            return attend(**problem.having(query=query).arguments).float().square().sum()

        torch.manual_seed(1)
        return torch.func.grad(lambda query: torch.func.grad(loss)(query).float().sum())(problem.arguments["query"])

    problem = target.problem(make_counts("ragged", 20, 30), SCORE_OPTIONS, batch=2, heads=2)
    problem = problem.having(key_padding_mask=problem.arguments["key_padding_mask"].float())
    query = problem.arguments["query"].clone().requires_grad_()
    torch.manual_seed(1)
    loss = target.attend(**problem.having(query=query).arguments).float().square().sum()
    (expected,) = torch.autograd.grad(torch.autograd.grad(loss, query, create_graph=True)[0].float().sum(), query)
    assert (curvature(target.attend) - expected).abs().max() < 1e-2 * expected.abs().max()
