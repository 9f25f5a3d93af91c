"""`torch.compile` of the public functions and their options."""

import pytest
import torch
from compiling import (
    assert_same_step,
    auto,
    compile_whole,
    everything_else,
    everything_else_arguments,
    leaves_of,
)
from problems import BF16, EVERY_OPTION, SCORE_OPTIONS, make_counts
from reference import assert_agrees
from steps import planned
from torch.utils.checkpoint import checkpoint
from worked import EVEN, OFFSET, expect, indices, operands, results

from csr_attention import Pattern, sparse_attention


@pytest.mark.parametrize(
    "is_planned", [False, pytest.param(True, marks=pytest.mark.exhaustive)], ids=["raw", "pattern"]
)
def test_every_option_agrees_with_float64(target, is_planned):
    options = SCORE_OPTIONS if target.engine == "tile" else EVERY_OPTION
    problem = target.problem(make_counts("ragged", 70, 90, 2, 2), options, heads=4, kv_heads=2, padding=-1)
    problem = (planned(problem) if is_planned else problem).laid_out(lambda: "node-major" if is_planned else "packed")
    assert_agrees(compile_whole(target.attend_with_lse, dynamic=True), *problem)


@auto
def test_the_other_public_functions(target):
    assert_same_step(compile_whole(everything_else, dynamic=True), everything_else, *everything_else_arguments(target))


@auto
def test_decoding_does_not_recompile_for_each_position(target):
    def decode(query, key, value, pattern, start):
        return target.attend(query, key, value, pattern, is_causal=True, query_start=start)

    compiled = compile_whole(decode, dynamic=True)
    inputs = list(target.problem(make_counts("full", 1, 40), heads=2).arguments.values())[:3]
    with torch.inference_mode():
        for start in range(5, 20):
            pattern = Pattern(*indices(target, (0, start + 2), range(start + 2)), start + 2)
            torch.testing.assert_close(compiled(*inputs, pattern, start), decode(*inputs, pattern, start))


@auto
@pytest.mark.parametrize("only", range(3))
def test_gradient_of_one_operand_alone(target, only):
    inputs = [t.requires_grad_(n == only) for n, t in enumerate(operands(target))]
    out, lse = compile_whole(target.attend_with_lse, "eager")(*inputs, *indices(target), scale=1.0)
    (gradient,) = torch.autograd.grad((out, lse), inputs[only], (torch.ones_like(out), torch.zeros_like(lse)))
    expect({"gradient": gradient[0, 0, :, 0]}, gradient=EVEN[("dq", "dk", "dv")[only]])


@auto
def test_checkpointing_with_dropout_inside_compiled_code(target):
    def layer(query, key, value, *csr):
        return checkpoint(lambda v: target.attend(query, key, v, *csr, dropout_p=0.5), value, use_reentrant=False)

    problem = target.problem(make_counts("band", 40, 40))
    compiled, leaves = compile_whole(layer), leaves_of(problem)
    out, other = (compiled(*leaves, problem.arguments["offset"], problem.arguments["columns"]) for _ in range(2))
    (grad_value,) = torch.autograd.grad(out, leaves[2], problem.grad_out)
    assert not torch.equal(out, other)
    # The output is linear in the values, so these agree only if both directions dropped the same entries.
    torch.testing.assert_close((grad_value * leaves[2]).sum(), (problem.grad_out * out).sum(), rtol=1e-4, atol=1e-4)


@auto
def test_autocast(target):
    def layer(*args):
        with torch.autocast(target.device, BF16):
            return target.attend(*args, scale=1.0)

    inputs = [*operands(target)[:2], operands(target, dtype=BF16)[2]]
    found = results(compile_whole(layer)(*inputs, *indices(target)), inputs)
    assert found["out"].dtype == BF16
    expect({name: tensor.to(BF16) for name, tensor in found.items()}, **EVEN)


@auto
def test_floating_masks_are_screened_when_the_graph_runs(target):
    compiled, inputs, csr = compile_whole(target.attend), operands(target), indices(target)
    mask = torch.tensor([[0.0, 0, 1]], device=target.device)
    expect(results(compiled(*inputs, *csr, mask), inputs), out=[0, 0, 6], dv=[0, 0, 1])
    with pytest.raises(ValueError, match="key_padding_mask has negative values"):
        compiled(*inputs, *csr, mask.log())
    with pytest.warns(UserWarning, match="all zeros"):
        compiled(*inputs, *csr, mask * 0)


@auto
def test_a_wrong_shape_raises_the_same_error_as_in_eager_mode(target):
    with pytest.raises(ValueError, match="offset describes 4 rows"):
        torch.compile(target.attend, backend="aot_eager")(*operands(target), *indices(target, (*OFFSET, 5)))


@auto
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_second_derivative_raises(target, backend):
    inputs = operands(target)
    out = compile_whole(target.attend, backend)(*inputs, *indices(target))
    with pytest.raises(RuntimeError, match="double backward|autograd formula|donated buffers"):
        (dq,) = torch.autograd.grad(out.sum(), inputs[0], create_graph=True)
        (dq.sum() + out.sum()).backward()


@auto
def test_past_the_recompile_limit_the_call_runs_eagerly(target):
    compiled, csr = torch.compile(sparse_attention, backend="aot_eager", dynamic=False), indices(target)
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=False):
        for scale in (0.2, 0.4, 0.6, 1.0):
            inputs = operands(target)
            found = results(compiled(*inputs, *csr, scale=scale), inputs)
    expect(found, **EVEN)


@auto
def test_func_grad_falls_back_to_eager_mode(target):
    (query, key, value), csr = (t.detach() for t in operands(target)), indices(target)
    gradient = torch.func.grad(lambda q: target.attend(q, key, value, *csr, scale=1.0).sum())
    expect({"dq": torch.compile(gradient, backend="aot_eager")(query)[0, 0, :, 0]}, dq=EVEN["dq"])
