"""Tracers other than `torch.compile`, and meta tensors."""

import gc
import weakref

import pytest
import reference
import torch
from compiling import everything_else, everything_else_arguments, raw_or_planned
from problems import EVERY_OPTION, F64, Target, make_counts, to_csr
from steps import planned
from torch.fx.experimental.proxy_tensor import make_fx
from worked import COLUMNS, expect, indices, operands, results

from csr_attention import Pattern, attention_weights, patterns, sddmm, softmax, sparse_attention, spmm
from csr_attention.nn import SparseMultiheadAttention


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
def test_meta_tensors_give_shapes_and_gradients(is_planned):
    target = Target("meta", "auto")
    problem = target.problem(make_counts("ragged", 20, 30, 2, 2), EVERY_OPTION, heads=4, kv_heads=2)
    problem = problem.having(attn_mask=problem.arguments["attn_mask"].float())
    found = target.run(planned(problem) if is_planned else problem)
    assert found.pop("out").shape == (2, 4, 20, 32) and found.pop("lse").shape == (2, 4, 20)
    assert all(t.is_meta and t.shape == problem.arguments[name[1:]].shape for name, t in found.items())


def test_meta_tensors_in_the_other_public_functions():
    leaves, pattern, mask = everything_else_arguments(Target("meta", "auto"))
    out = everything_else(*leaves, pattern, mask)
    assert [g.shape for g in torch.autograd.grad(out.sum(), leaves)] == [leaf.shape for leaf in leaves]
    moved = Pattern(*to_csr(make_counts("full", 2, 3)), 3).to("meta")
    assert moved.gather(torch.empty(2, 3, device="meta")).shape == (1, 1, 6)


TRACERS = {
    "real": make_fx,
    "pre-dispatch": lambda f: make_fx(f, pre_dispatch=True),
    "symbolic": lambda f: make_fx(f, tracing_mode="symbolic", _allow_non_fake_inputs=True),
    "functionalized": lambda f: make_fx(torch.func.functionalize(f)),
}
WINDOW = patterns.window(6, 2)
PATTERNS = {
    "captured": lambda table: [WINDOW],
    "constant": lambda table: [patterns.window(6, 1) | WINDOW.transpose()],
    "raw": lambda table: [torch.arange(7) * 2, table.flatten()],
    "Pattern": lambda table: [Pattern(torch.arange(7) * 2, table.flatten(), 6)],
    "top_k": lambda table: [patterns.top_k(table)],
}


def inputs():
    return torch.randn(1, 2, 6, 4, dtype=F64), torch.randint(6, (6, 2))


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("build", PATTERNS)
def test_make_fx_follows_new_operands_and_indices(tracer, build):
    def attend(attention, x, table):
        return attention(x, x.cos(), x.sin(), *PATTERNS[build](table))

    graph = TRACERS[tracer](lambda x, table: attend(sparse_attention, x, table))(*inputs())
    others = inputs()
    torch.testing.assert_close(graph(*others), attend(reference.attention, *others)[0])


def test_make_fx_records_a_whole_step(device):
    def step(*leaves):
        out = everything_else(*leaves, pattern, mask)
        return out, torch.autograd.grad(out.square().sum(), leaves)

    leaves, pattern, mask = everything_else_arguments(Target(device, "auto"))
    others = [(leaf.detach() / 2).requires_grad_() for leaf in leaves]
    torch.testing.assert_close(make_fx(step)(*leaves)(*others), step(*others), rtol=1e-4, atol=1e-4)


def test_a_graphs_gradient_is_freed_without_the_garbage_collector():
    query, key = torch.randn(1, 2, 6, 4, requires_grad=True), torch.randn(1, 2, 6, 4)
    graph = make_fx(lambda query: sddmm(query, key, WINDOW))(query)
    loss = graph(query).sum()
    gc.disable()
    try:
        watched = weakref.ref(torch.autograd.grad(loss, query)[0].untyped_storage())
        assert watched() is None
    finally:
        gc.enable()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_make_fx_records_vmap():
    attend = torch.vmap(lambda x: sparse_attention(x, x, x, WINDOW))
    first, second = torch.randn(2, 3, 1, 2, 6, 4)
    torch.testing.assert_close(make_fx(attend)(first)(second), attend(second))


@pytest.mark.parametrize(
    "build",
    [
        lambda x, table: Pattern.from_dense(x[0, 0] @ x[0, 1].T > 0),
        lambda x, table: Pattern.from_edge_index(table.T, 6),
        lambda x, table: patterns.knn(x[0, 0], 2),
        lambda x, table: patterns.from_rule(lambda b, h, i, j: table[i, 0] == table[j, 0], 6),
        lambda x, table: patterns.top_k(table) | WINDOW,
        lambda x, table: patterns.top_k(table).transpose(),
    ],
    ids=["from_dense", "from_edge_index", "knn", "from_rule", "union", "transpose"],
)
def test_make_fx_refuses_a_pattern_that_it_would_freeze(build):
    with pytest.raises(RuntimeError, match="build the pattern outside"):
        make_fx(lambda x, table: sparse_attention(x, x, x, build(x, table)))(*inputs())


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd])
def test_make_fx_refuses_the_derivatives_of_func(transform):
    with pytest.raises(RuntimeError, match=r"use torch\.autograd\.grad"):
        make_fx(transform(lambda x: sparse_attention(x, x, x, WINDOW)))(inputs()[0])


CALLS = {
    "staged": lambda x: sparse_attention(x, x, x, WINDOW, engine="staged"),
    "chunked": lambda x: sparse_attention(x, x, x, WINDOW, engine="chunked"),
    "raw": lambda x: sparse_attention(x, x, x, WINDOW.offset, WINDOW.columns),
    "weights": lambda x: attention_weights(x, x, WINDOW),
    "sddmm": lambda x: sddmm(x, x, WINDOW),
    "softmax": lambda x: softmax(x.flatten(2)[..., : WINDOW.nnz], WINDOW),
    "spmm": lambda x: spmm(x.flatten(2)[..., : WINDOW.nnz], WINDOW, x),
    "module": lambda x: SparseMultiheadAttention(4, 2, dtype=F64)(x[0], pattern=WINDOW)[0],
}


@pytest.mark.parametrize("name", CALLS)
def test_make_fx_refuses_a_backward_without_its_forward(name):
    out = CALLS[name](x := inputs()[0].requires_grad_())
    with pytest.raises(RuntimeError, match="apart from its forward"):
        make_fx(lambda grad: torch.autograd.grad(out, x, grad))(torch.ones_like(out))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "call",
    [*CALLS.values(), lambda x: patterns.knn(x[0, 0], 2).columns, lambda x: patterns.top_k(x[0, 0].argsort()).columns],
    ids=[*CALLS, "knn", "top_k"],
)
def test_jit_trace_is_refused(call):
    call(x := inputs()[0])
    with pytest.raises(RuntimeError, match=r"use torch\.export"):
        torch.jit.trace(call, x)
