"""What only Inductor does: it reuses buffers, chooses strides and captures graphs. It is slow, so the tests are few."""

import pytest
import torch
from compiling import assert_same_step, auto, compile_whole, leaves_of, raw_or_planned
from problems import Target, make_counts

from csr_attention import Pattern, patterns, sparse_attention


@auto
def test_inductor_gives_each_layer_its_own_columns(target):
    """With nothing to save for a backward, it computes all four in one buffer, whose version never changes."""

    def layers(query, key, value, offset, columns):
        for layer in range(4):
            query = target.attend(query, key, value, offset, (columns + layer) % 50)
        return query

    problem = target.problem(make_counts("ragged", 50, 50), heads=2).laid_out(lambda: "node-major")
    compiled, csr = torch.compile(layers, fullgraph=True), (problem.arguments["offset"], problem.arguments["columns"])
    for _ in range(2):
        with torch.no_grad():
            torch.testing.assert_close(compiled(*leaves_of(problem), *csr), layers(*leaves_of(problem), *csr))
        csr[1].copy_((csr[1] + 7) % 50)


def assert_trains_alike(target, backend, layer):
    x, table, scores = (torch.randn(shape, device=target.device) for shape in [(2, 20, 3, 4, 32), (20, 20), (20, 20)])
    leaves, steps = [x.requires_grad_(), table.requires_grad_()], []
    with torch._inductor.config.patch(fallback_random=True):
        for function in (compile_whole(layer, backend), layer):
            torch.manual_seed(1)
            out = function(*leaves, scores)
            steps.append((out, torch.autograd.grad(out.square().sum(), leaves)))
    torch.testing.assert_close(*steps)


@auto
def test_inductor_trains_on_packed_operands_with_a_bias_and_dropout(target):
    def layer(x, table, _):
        bias = table.flatten()[: pattern.num_slots]
        return target.attend(*x.permute(2, 0, 3, 1, 4), pattern, bias=bias, is_causal=True, dropout_p=0.25)

    pattern = Pattern.from_dense(make_counts("ragged", 20, 20).bool().to(target.device))
    assert_trains_alike(target, "inductor", layer)


@auto
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.exhaustive)])
def test_a_layer_that_selects_its_keys(target, backend):
    def layer(x, table, scores):
        pattern = patterns.top_k(scores.topk(5).indices)
        bias = pattern.gather(table)
        return target.attend(*x.permute(2, 0, 3, 1, 4), pattern, bias=bias, is_causal=True, dropout_p=0.25)

    assert_trains_alike(target, backend, layer)


@pytest.mark.gpu
@raw_or_planned
def test_inductors_cuda_graphs_do_not_replay_an_old_pattern(is_planned):
    def layer(query, key, value, *pattern):
        return sparse_attention(query * 2, key, value, *pattern).tanh()

    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    arguments = Target("cuda", "auto").problem(make_counts("ragged", 50, 50), heads=2).arguments
    for shift in range(5):
        leaves = [arguments[name].detach().requires_grad_() for name in ("query", "key", "value")]
        csr = arguments["offset"], (arguments["columns"] + shift) % 50
        assert_same_step(compiled, layer, leaves, *([Pattern(*csr)] if is_planned else csr))
