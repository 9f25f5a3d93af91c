"""Functions, sinks and projections under `torch.compile` and `torch.export`."""

import io
import math

import pytest
import torch
from closures import problem_with
from compiling import assert_same_step, auto, compile_whole
from problems import BF16, Target, make_counts
from reference import assert_agrees
from torch.nn import functional

from csr_attention import EdgeProjection, attention_weights, patterns, sparse_attention
from csr_attention.call.functions.emitter import emit
from csr_attention.engines.chunked.engine import Chunked


def small(target, *shapes):
    """A query, and tensors for a function to capture."""
    return [torch.randn(shape, device=target.device, requires_grad=True) for shape in ((2, 2, 9, 32), *shapes)]


@pytest.mark.parametrize(
    "words",
    [
        "masks bias dropout hiding sinks",
        "gatv2 projected_key shared_edges",
        "ends projected_value",
        "edge_key shared_edges",
    ],
)
def test_the_options_agree_with_float64(target, words):
    problem = problem_with(target, words, make_counts("ragged", 20, 30, 2, 2), heads=4, kv_heads=2)
    assert_agrees(compile_whole(target.attend_with_lse, dynamic=True), *problem, few_elements=True)


def assigning(s, b, h, i, j, t):
    s = s * 2
    s += t[h, j]
    return s


FUNCTIONS = {
    "operators": lambda s, b, h, i, j, t: -s / 2 + (1 - s) ** 2 / 9 + 2 ** (i % 3) / (j // 2 + 1) + t[h, 7 - j],
    "logic": lambda s, b, h, i, j, t: torch.where(~(j > i) & ((j != 2) | (b == 1)), s * t[0, 1], -math.inf),
    "abs": lambda s, b, h, i, j, t: s + t[h, abs(j - i)] - abs(s).to(s.dtype) / 2,
    "methods": lambda s, b, h, i, j, t: s.clamp(min=-1).where(i > 2, t[h][j].tanh()) + j.float().sqrt(),
    "functional": lambda s, b, h, i, j, t: functional.leaky_relu(s, 0.2) + functional.logsigmoid(t.exp()[h, j]),
    "new tensors": lambda s, b, h, i, j, t: s * torch.tensor(0.5, device=s.device) + t[b, i] * torch.full_like(s, 2),
    "assigning": assigning,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_ways_to_write_a_function(name):
    def attend(x, table, pattern):
        return sparse_attention(x, x, x, pattern, score_mod=lambda *args: FUNCTIONS[name](*args, table))

    leaves = [torch.randn(shape, requires_grad=True) for shape in ((2, 2, 9, 4), (2, 9))]
    assert_same_step(compile_whole(attend), attend, leaves, patterns.window(9, 3))


@auto
def test_new_tensors_and_integers_need_no_new_graph(target):
    def attend(x, slopes, pattern, period):
        return target.attend(x, x, x, pattern, score_mod=lambda s, b, h, i, j: s + slopes[h] * ((j - i) % period))

    compiled, pattern = compile_whole(attend, dynamic=True), patterns.window(9, 3, device=target.device)
    for period in (3, 4, 5, 6):
        assert_same_step(compiled, attend, small(target, (2,)), pattern, period)


@auto
def test_a_new_closure_gives_the_new_result(target):
    def capped(cap):
        return lambda s, b, h, i, j: cap * torch.tanh(s / cap)

    def attend(x, pattern, function):
        return target.attend(x, x, x, pattern, score_mod=function)

    compiled, pattern = compile_whole(attend, dynamic=None), patterns.window(9, 3, device=target.device)
    for cap in (0.5, 2.5, 1.25, 0.75):  # the second makes it a variable of the graph
        assert_same_step(compiled, attend, small(target), pattern, capped(cap))


@pytest.mark.gpu
@pytest.mark.parametrize("is_compiled", [False, True])
def test_new_tensors_and_numbers_compile_no_kernel(monkeypatch, is_compiled):
    def attend(x, slopes, cap):
        function = lambda s, b, h, i, j: cap * torch.tanh(s / cap) + slopes[h] * (j - i)  # noqa: E731
        return sparse_attention(x, x, x, pattern, score_mod=function, engine="gather")

    def noted(*args):
        headers.add(text := emit(*args))
        return text

    target, pattern, headers = Target("cuda", "gather"), patterns.window(9, 3, device="cuda"), set()
    monkeypatch.setattr("csr_attention.engines.fused.functions.emit", noted)
    step, counts = compile_whole(attend, dynamic=None) if is_compiled else attend, []
    for cap in (0.5, 2.5, 30.0):
        step(*small(target, (2,)), cap).sum().backward()
        counts.append(len(headers))
    assert 0 < counts[0] == counts[-1]


@pytest.mark.parametrize("engine", ["staged", "chunked"])
def test_one_tensor_for_two_and_one_that_is_not_needed(engine):
    def attend(x, a, b, c, pattern):
        def function(s, _, h, i, j):
            return s * a[h] + b[h] * j / 9 + (c[h] > 0)

        return sparse_attention(x, x, x, pattern, score_mod=function, engine=engine) + c.sum()

    x, a, c = (torch.randn(shape, requires_grad=True) for shape in ((1, 2, 9, 4), (2,), (2,)))
    compiled, pattern = compile_whole(attend), patterns.window(9, 3)
    assert_same_step(*[lambda x, a, c, f=f: f(x, a, a, c, pattern) for f in (compiled, attend)], [x, a, c])


@pytest.mark.parametrize("engine", ["staged", "chunked"])
def test_a_function_that_kernels_cannot_hold(engine, monkeypatch):
    def attend(x, points, pattern):
        def function(s, b, h, i, j):
            return s - torch.special.i0((points[i, :2] - points[j, ..., 1:]).square().sum(dim=0) / 9)

        return sparse_attention(x, x, x, pattern, score_mod=function, engine=engine)

    monkeypatch.setattr("csr_attention.dispatch.fallback._warned", set())
    leaves = [torch.randn(shape, requires_grad=True) for shape in ((1, 2, 9, 4), (9, 3))]
    with pytest.warns(UserWarning, match="score_mod uses indexing") as caught:
        assert_same_step(compile_whole(attend), attend, leaves, patterns.window(9, 3))
    assert sum("score_mod" in str(each.message) for each in caught) == 1


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("learnt", ["", "bias", "edge_key"])
def test_an_engine_is_told_which_operands_are_fixed(monkeypatch, learnt, is_compiled):
    def attend(x, *_):
        return sparse_attention(x, x, x, pattern, engine="chunked", **options)

    def backward(self, call, *rest):
        gradients = dict(zip(call.operands, original(self, call, *rest)))
        told.append((call.fixed, [name for name, gradient in gradients.items() if gradient is None]))
        return gradients.values()

    pattern, told, original = patterns.window(9, 3), [], Chunked.backward
    shapes = {"bias": (pattern.nnz,), "edge_key": (1, 2, pattern.nnz, 4)}
    options = {name: torch.randn(shape, requires_grad=name == learnt) for name, shape in shapes.items()}
    leaves = [torch.randn(1, 2, 9, 4, requires_grad=True), *(t for t in options.values() if t.requires_grad)]
    monkeypatch.setattr(Chunked, "backward", backward)
    assert_same_step(
        compile_whole(attend) if is_compiled else attend,
        lambda x, *_: sparse_attention(x, x, x, pattern, engine="staged", **options),
        leaves,
    )
    assert told == [([name for name in options if name != learnt],) * 2]


@pytest.mark.engines("chunked", "gather")
@pytest.mark.parametrize("learnt", [0, 1], ids=["features", "weight"])
def test_a_projection_that_is_partly_fixed(target, learnt):
    def attend(x, _):
        return target.attend(x, x, x, pattern, edge_key=edges, edge_value=edges, bias=bias)

    pattern = patterns.window(9, 3, device=target.device)
    x, *tensors, bias = small(target, (pattern.nnz, 3), (64, 3), (pattern.nnz,))
    edges = EdgeProjection(*[tensor.requires_grad_(place == learnt) for place, tensor in enumerate(tensors)])
    bias.requires_grad_(False)
    assert_same_step(compile_whole(attend), attend, [x, tensors[learnt]])


def test_a_branch_raises_the_same_error_as_in_eager_mode():
    def attend(x, pattern):
        return sparse_attention(x, x, x, pattern, score_mod=lambda s, b, h, i, j: s if i > j else -s)

    lenient = torch._dynamo.config.patch(recompile_limit=8, fail_on_recompile_limit_hit=False)
    with lenient, pytest.raises(TypeError, match="torch.where"):
        torch.compile(attend, backend="eager")(torch.randn(1, 1, 9, 4), patterns.window(9, 3))


@pytest.mark.parametrize("sum_heads", [False, True])
def test_attention_weights(sum_heads):
    def weigh(x, table, sinks, pattern):
        options = {"score_mod": lambda s, b, h, i, j: s + table[h, j - i], "sink_logits": sinks}
        return attention_weights(x, x, pattern, sum_heads=sum_heads, **options)

    leaves = [torch.randn(shape, requires_grad=True) for shape in ((1, 2, 9, 4), (2, 7), (2,))]
    assert_same_step(compile_whole(weigh), weigh, leaves, patterns.window(9, 3))


class Layer(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.attention, self.sinks = (torch.nn.Parameter(torch.randn(s, device=device)) for s in ((2, 32), (2,)))
        self.edges, self.slope = torch.nn.Linear(3, 64, device=device), 0.2
        self.pattern = patterns.window(9, 3, device=device)

    def product(self, q, k, edge, h, d):
        return self.attention[h, d] * functional.leaky_relu(q + k + edge, self.slope)

    def forward(self, x, features):
        edges = EdgeProjection(features, self.edges.weight, self.edges.bias)
        return sparse_attention(
            x, x, x, self.pattern, edge_key=edges, edge_value=edges, product_mod=self.product, sink_logits=self.sinks,
            score_mod=lambda s, b, h, i, j: torch.where(j != 4, s - abs(i - j) / 4, -math.inf),
        )  # fmt: skip


def steps_of(layer, functions, inputs):
    for function in functions:
        out = function(*inputs)
        own = function if isinstance(function, torch.nn.Module) else layer
        named = {name.removeprefix("_orig_mod."): tensor for name, tensor in own.named_parameters()}
        yield out, torch.autograd.grad(out.square().sum(), [*inputs, *(named[name] for name in sorted(named))])


@auto
def test_inductor(target):
    layer = Layer(target.device)
    inputs = small(target, (layer.pattern.num_slots, 3))
    torch.testing.assert_close(
        *steps_of(layer, [compile_whole(layer, "inductor"), layer], inputs), rtol=1e-4, atol=1e-4
    )


@auto
def test_autocast(target):
    layer = Layer(target.device)
    inputs = small(target, (layer.pattern.num_slots, 3))
    found, expected = steps_of(
        layer, [torch.autocast(target.device, BF16)(f.forward) for f in (compile_whole(layer), layer)], inputs
    )
    assert found[0].dtype == BF16
    torch.testing.assert_close(found, expected, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    layer, file = Layer("cpu"), io.BytesIO()
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((2, 2, 9, 32), (layer.pattern.num_slots, 3))]
    program = torch.export.export(layer, tuple(torch.randn_like(x) for x in inputs), strict=strict)
    torch.export.save(program, file)
    file.seek(0)
    torch.testing.assert_close(
        *steps_of(layer, [torch.export.load(file).module(), layer], inputs), rtol=1e-4, atol=1e-4
    )


def test_meta_tensors():
    x, table = (torch.empty(shape, device="meta", requires_grad=True) for shape in ((1, 2, 9, 4), (2, 9)))
    out = sparse_attention(x, x, x, patterns.window(9, 3).to("meta"), score_mod=lambda s, b, h, i, j: s + table[h, j])
    assert torch.autograd.grad(out.sum(), table)[0].shape == table.shape
