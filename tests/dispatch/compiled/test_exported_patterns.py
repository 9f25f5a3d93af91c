"""A `Pattern` as an argument of `torch.export` and of `make_fx`."""

import io

import pytest
import torch
from compact_samples import is_compact
from torch.fx.experimental.proxy_tensor import make_fx

from csr_attention import Pattern, patterns, sparse_attention
from csr_attention.nn import PatternBuffer


def edges(n, seed):
    generator = torch.Generator().manual_seed(seed)
    return Pattern.from_edge_index(torch.randint(n, (2, 3 * n), generator=generator), n)


def documents(n, seed):
    """Each seed has the same runs and entries, in another order."""
    return patterns.documents([n // 4, n - n // 4][:: (-1) ** seed], causal=True)


def table(n, seed):
    return patterns.top_k(torch.randint(n, (n, 3), generator=torch.Generator().manual_seed(seed)))


KINDS = {
    "entries": lambda n, seed: patterns.random(n, 3, seed=seed),
    "edges": edges,
    "table": table,
    "compact": documents,
    "transpose": lambda n, seed: documents(n, seed).transpose(),
}


class Layer(torch.nn.Module):
    def forward(self, x, pattern):
        return sparse_attention(x, x, x, pattern, bias=(pattern.rows - pattern.columns) * 0.1)


class Plain(torch.nn.Module):
    def forward(self, x, pattern):
        return sparse_attention(x, x, x, pattern)


def rows(n, device="cpu"):
    return torch.randn(1, 2, n, 4, dtype=torch.float64, device=device, requires_grad=True)


def assert_same_step(program, layer, x, *args):
    outs = [function(x, *args) for function in (program, layer)]
    torch.testing.assert_close(*[(out, torch.autograd.grad(out.square().sum(), x)) for out in outs])


@pytest.mark.parametrize("kind, strict", [*((kind, False) for kind in KINDS), ("edges", True), ("compact", True)])
def test_a_saved_program_follows_the_pattern_that_it_is_given(kind, strict):
    file = io.BytesIO()
    torch.export.save(torch.export.export(Layer(), (rows(24), KINDS[kind](24, 0)), strict=strict), file)
    program = torch.export.load(io.BytesIO(file.getvalue())).module()
    for seed in (0, 1):
        assert_same_step(program, Layer(), rows(24), KINDS[kind](24, seed))


@pytest.mark.parametrize("kind", ["edges", "compact"])
def test_every_size_may_be_dynamic(kind, device):
    examples = [(rows(n, device), KINDS[kind](n, 0).to(device)) for n in (24, 32, 52)]
    sizes = torch.export.AdditionalInputs()
    for example in examples[:2]:
        sizes.add(example)
    program = torch.export.export(Layer(), examples[0], dynamic_shapes=sizes).module()
    assert_same_step(program, Layer(), *examples[2])


@pytest.mark.parametrize("kind", ["entries", "compact"])
def test_the_pattern_is_not_checked_again_and_keeps_its_plans(kind, monkeypatch):
    program, pattern = torch.export.export(Plain(), (rows(24), KINDS[kind](24, 0))).module(), KINDS[kind](24, 1)
    bare = pattern.nbytes
    monkeypatch.setattr(Pattern, "_check_and_own", lambda *_: pytest.fail("checked"))
    program(rows(24), pattern).sum().backward()
    assert pattern.nbytes > bare


@pytest.mark.parametrize("build", [edges, table, lambda n, seed: edges(n, seed).transpose()])
def test_values_follow_their_edges(build):
    class Aligning(torch.nn.Module):
        def forward(self, x, pattern, weights):
            return sparse_attention(x, x, x, pattern, bias=pattern.align(weights))

    weights = torch.randn(72, dtype=torch.float64)
    program = torch.export.export(Aligning(), (rows(24), build(24, 0), weights)).module()
    assert_same_step(program, Aligning(), rows(24), build(24, 1), weights)


def test_another_form_or_size_is_refused():
    program = torch.export.export(Plain(), (rows(24), documents(24, 0))).module()
    with pytest.raises(ValueError, match="offset starts stops"):
        program(rows(24), edges(24, 0))
    with pytest.raises((AssertionError, RuntimeError), match="num_slots"):
        program(rows(24), patterns.causal(24))


def test_reading_values_in_a_trace_is_refused():
    class Counting(torch.nn.Module):
        def forward(self, x, pattern):
            return x * pattern.nnz

    with pytest.raises(RuntimeError, match="outside the trace"):
        torch.export.export(Counting(), (rows(24), edges(24, 0)))
    for mode in ("real", "fake"):
        with pytest.raises(RuntimeError, match="transpose cannot be traced"):
            make_fx(lambda x, pattern: Plain()(x, pattern.transpose()), tracing_mode=mode)(rows(24), edges(24, 0))


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
@pytest.mark.parametrize("kind", ["edges", "compact"])
def test_make_fx_takes_the_pattern_for_an_input(kind, mode):
    graph = make_fx(Layer(), tracing_mode=mode)(rows(24), KINDS[kind](24, 0))
    assert_same_step(graph, Layer(), rows(24), KINDS[kind](24, 1))


class Holding(torch.nn.Module):
    def __init__(self, pattern):
        super().__init__()
        self.pattern = PatternBuffer(pattern)

    def forward(self, x):
        return Layer.forward(self, x, self.pattern())


@pytest.mark.parametrize("kind", ["edges", "compact"])
def test_a_modules_own_pattern_is_a_constant(kind):
    layer, file = Holding(pattern := KINDS[kind](24, 0)), io.BytesIO()
    torch.export.save(torch.export.export(layer, (rows(24),)), file)
    assert layer.pattern() is pattern
    assert_same_step(torch.export.load(io.BytesIO(file.getvalue())).module(), layer, rows(24))


def test_compiled_code_follows_a_buffer_that_is_loaded():
    layer = Holding(documents(24, 0))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for seed in (0, 1):
        layer.load_state_dict(Holding(documents(24, seed)).state_dict())
        assert_same_step(compiled, Holding(documents(24, seed)), rows(24))


@pytest.mark.parametrize("backend", ["export", "aot_eager", "inductor"])
def test_a_graph_does_not_spell_a_compact_pattern_out(backend):
    class Chunked(torch.nn.Module):
        def forward(self, x, pattern):
            return sparse_attention(x, x, x, pattern, engine="chunked")

    if backend == "export":
        program = torch.export.export(Chunked(), (rows(24), documents(24, 0))).module()
    else:
        program = torch.compile(Chunked(), fullgraph=True, backend=backend)
    for pattern in (documents(24, 0), documents(24, 1)):
        assert_same_step(program, Chunked(), rows(24), pattern)
        assert is_compact(pattern)


def test_the_backward_survives_a_compact_pattern():
    x, program = rows(24), torch.export.export(Plain(), (rows(24), documents(24, 0))).module()
    outs = [function(x, documents(24, 1)) for function in (program, Plain())]
    torch.testing.assert_close(*[torch.autograd.grad(out.square().sum(), x) for out in outs])
