"""Tracers other than `torch.compile`, and meta tensors."""

import torch
from compiling import everything_else, everything_else_arguments, raw_or_planned, with_pattern
from problems import EVERY_OPTION, Target, make_counts, to_csr
from torch.fx.experimental.proxy_tensor import make_fx
from worked import COLUMNS, expect, indices, operands, results

from csr_attention import Pattern, sparse_attention


def test_export_leaves_the_pattern_an_input():
    class Layer(torch.nn.Module):
        def forward(self, *args):
            return sparse_attention(*args)

    target = Target("cpu", "staged")
    exported = torch.export.export(Layer(), (*operands(target), *indices(target))).module()
    inputs = operands(target)
    expect(results(exported(*inputs, *indices(target, columns=(0, 2, *COLUMNS[2:]))), inputs), out=[3.5, 0, 3])


def test_fake_tensors_trace_to_a_graph_that_takes_any_pattern():
    target = Target("cpu", "staged")
    inputs = [t.detach() for t in operands(target)]
    graph = make_fx(lambda *args: sparse_attention(*args), tracing_mode="fake")(*inputs, *indices(target))
    assert graph(*inputs, *indices(target, columns=(0, 2, 0, 1, 2))).flatten().tolist() == [3.5, 0, 3]


@raw_or_planned
def test_meta_tensors_give_shapes_and_gradients(planned):
    target = Target("meta", "auto")
    problem = target.problem(make_counts("ragged", 20, 30, 2, 2), EVERY_OPTION, heads=4, kv_heads=2)
    problem = problem.having(attn_mask=problem.arguments["attn_mask"].float())
    found = target.run(with_pattern(problem) if planned else problem)
    assert found.pop("out").shape == (2, 4, 20, 32) and found.pop("lse").shape == (2, 4, 20)
    assert all(t.is_meta and t.shape == problem.arguments[name[1:]].shape for name, t in found.items())


def test_meta_tensors_in_the_other_public_functions():
    leaves, pattern, mask = everything_else_arguments(Target("meta", "auto"))
    out = everything_else(*leaves, pattern, mask)
    assert [g.shape for g in torch.autograd.grad(out.sum(), leaves)] == [leaf.shape for leaf in leaves]
    moved = Pattern(*to_csr(make_counts("full", 2, 3)), 3).to("meta")
    assert moved.gather(torch.empty(2, 3, device="meta")).shape == (1, 1, 6)
