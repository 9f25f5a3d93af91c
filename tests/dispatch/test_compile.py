"""`torch.compile`, the custom operators behind it, and meta tensors. Inductor is slow, so few tests use it."""

import gc
import weakref

import pytest
import torch
import torch._inductor.config
from problems import BF16, EVERY_OPTION, SCORE_OPTIONS, Target, make_counts, to_csr
from reference import assert_agrees
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint
from worked import COLUMNS, EVEN, OFFSET, expect, indices, operands, results

from csr_attention import Pattern, attention_weights, merge_attention, patterns, sddmm, softmax, sparse_attention, spmm

raw_or_planned = pytest.mark.parametrize("planned", [False, True], ids=["raw", "pattern"])
auto = pytest.mark.parametrize(
    "target",
    [
        pytest.param(Target("cpu", "staged"), id="cpu-staged"),
        pytest.param(Target("cuda", "auto"), id="cuda-auto", marks=pytest.mark.gpu),
    ],
)


@pytest.fixture(autouse=True)
def fresh_compiler():
    """A third compilation of one function raises. The graph cache is off, as it misses changes to an operator."""
    torch.compiler.reset()
    with (
        torch._dynamo.config.patch(recompile_limit=2, fail_on_recompile_limit_hit=True),
        torch._inductor.config.patch(fx_graph_cache=False, compile_threads=1),
    ):
        yield


@pytest.fixture
def checked_patterns(monkeypatch):
    """A weak reference to each pattern that gets checked from here on."""
    references, check = [], Pattern._check_and_own

    def counting(self, *args):
        references.append(weakref.ref(self))
        check(self, *args)

    monkeypatch.setattr(Pattern, "_check_and_own", counting)
    return references


def compile_whole(function, backend="aot_eager"):
    return torch.compile(function, fullgraph=True, dynamic=True, backend=backend)


def with_pattern(problem):
    arguments = problem.arguments
    pattern = Pattern(arguments["offset"], arguments["columns"], arguments["key"].shape[2])
    return problem.having(offset=pattern, columns=None)


def assert_same_step(compiled, eager, leaves, *args, **tolerances):
    outs = [function(*leaves, *args) for function in (compiled, eager)]
    grad = torch.randn_like(outs[1])
    torch.testing.assert_close(*[(out, torch.autograd.grad(out, leaves, grad)) for out in outs], **tolerances)


def leaves_of(problem):
    return [problem.arguments[name].requires_grad_() for name in ("query", "key", "value")]


@raw_or_planned
def test_every_option_agrees_with_float64(target, planned):
    options = SCORE_OPTIONS if target.engine == "tile" else EVERY_OPTION
    problem = target.problem(make_counts("ragged", 70, 90, 2, 2), options, heads=4, kv_heads=2, padding=-1)
    problem = (with_pattern(problem) if planned else problem).laid_out(lambda: "node-major" if planned else "packed")
    assert_agrees(compile_whole(target.attend_with_lse), *problem)


@auto
@raw_or_planned
def test_new_patterns_neither_recompile_nor_are_baked_in(target, planned):
    compiled = compile_whole(lambda *args: target.attend(*args, scale=1.0))

    def pattern(offset, columns):
        return [Pattern(offset, columns)] if planned else [offset, columns]

    inputs = operands(target)
    expect(results(compiled(*inputs, *pattern(*indices(target))), inputs), **EVEN)
    for offset, columns, out in [(OFFSET, (0, 2, 0, 1, 2), [3.5, 0, 3]), ((0, 1, 2, 3), (2, 0, 1), [6, 1, 2])]:
        expect(results(compiled(*inputs, *pattern(*indices(target, offset, columns))), inputs), out=out)
    for size in range(40, 240, 10):
        problem = target.problem(make_counts("ragged", size, size))
        csr = pattern(problem.arguments["offset"][0, 0].clone(), problem.arguments["columns"][0, 0].clone())
        assert_same_step(compiled, lambda *args: target.attend(*args, scale=1.0), leaves_of(problem), *csr)


@auto
def test_decoding_does_not_recompile_for_each_position(target):
    def decode(query, key, value, pattern, start):
        return target.attend(query, key, value, pattern, is_causal=True, query_start=start)

    compiled = compile_whole(decode)
    inputs = list(target.problem(make_counts("full", 1, 40), heads=2).arguments.values())[:3]
    with torch.inference_mode():
        for start in range(5, 20):
            pattern = Pattern(*indices(target, (0, start + 2), range(start + 2)), start + 2)
            torch.testing.assert_close(compiled(*inputs, pattern, start), decode(*inputs, pattern, start))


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


@auto
def test_inductor_compiles_a_layer_with_top_k_a_bias_and_dropout(target):
    def layer(x, table, scores):
        query, key, value = x.permute(2, 0, 3, 1, 4)
        pattern = patterns.top_k(scores.topk(5).indices)
        return target.attend(query, key, value, pattern, bias=pattern.gather(table), is_causal=True, dropout_p=0.25)

    x, table, scores = (torch.randn(shape, device=target.device) for shape in [(2, 20, 3, 4, 32), (20, 20), (20, 20)])
    leaves, steps = [x.requires_grad_(), table.requires_grad_()], []
    with torch._inductor.config.patch(fallback_random=True):
        for function in (torch.compile(layer, fullgraph=True), layer):
            torch.manual_seed(1)
            out = function(*leaves, scores)
            steps.append((out, torch.autograd.grad(out.square().sum(), leaves)))
    torch.testing.assert_close(*steps)


@pytest.mark.gpu
@raw_or_planned
def test_inductors_cuda_graphs_do_not_replay_an_old_pattern(planned):
    def layer(query, key, value, *pattern):
        return sparse_attention(query * 2, key, value, *pattern).tanh()

    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    arguments = Target("cuda", "auto").problem(make_counts("ragged", 50, 50), heads=2).arguments
    for shift in range(5):
        leaves = [arguments[name].detach().requires_grad_() for name in ("query", "key", "value")]
        csr = arguments["offset"], (arguments["columns"] + shift) % 50
        assert_same_step(compiled, layer, leaves, *([Pattern(*csr)] if planned else csr))


@auto
def test_a_pattern_passed_in_keeps_its_plans(target, checked_patterns):
    pattern, inputs = Pattern(*indices(target)), operands(target)
    bare = pattern.nbytes
    expect(results(compile_whole(target.attend)(*inputs, pattern, scale=1.0), inputs), **EVEN)
    assert len(checked_patterns) == 1 and pattern.nbytes > bare


@auto
def test_raw_indices_are_checked_once_a_step_and_then_let_go(target, checked_patterns):
    def layers(query, key, value, offset, columns):
        return target.attend(target.attend(query, key, value, offset, columns), key, value, offset, columns)

    compiled, inputs, csr = compile_whole(layers), operands(target), indices(target)
    for step in range(1, 3):
        results(compiled(*inputs, *csr), inputs)
        gc.collect()
        assert [reference() for reference in checked_patterns] == [None] * step


@auto
def test_the_backward_survives_its_pattern_and_copied_saved_tensors(target):
    inputs = operands(target, [8], [16, 15.25], [100, 101], dtype=BF16)
    csr = indices(target, (0, 2), (0, 1))
    expected = results(target.attend(*inputs, *csr, scale=1.0), inputs)
    compiled = compile_whole(lambda *args: target.attend(*args, scale=1.0))
    for make in (lambda: csr, lambda: [Pattern(*csr, 2)]):
        torch.testing.assert_close(results(compiled(*inputs, *make()), inputs), expected)
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
            out = compiled(*inputs, *make())
        torch.testing.assert_close(results(out, inputs), expected)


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
def test_a_pattern_made_in_compiled_code_is_checked_when_it_runs(target):
    def layer(query, key, value, offset, columns):
        pattern = Pattern(offset, columns)
        return target.attend(query, key, value, pattern, scale=1.0), pattern

    compiled, inputs = compile_whole(layer), operands(target)
    with pytest.raises(ValueError, match=r"columns\[0, 0, 4\] is 3"):
        compiled(*inputs, *indices(target, columns=(0, 1, 0, 1, 3)))
    out, pattern = compiled(*inputs, *indices(target))
    expect(results(out, inputs), **EVEN)
    expect(results(target.attend(*inputs, pattern, scale=1.0), inputs), **EVEN)
    assert pattern.equal(Pattern(*indices(target)))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_entries_of_a_pattern_made_in_compiled_code_are_checked_before_they_index(backend):
    def look_up(table, offset, columns):
        pattern = Pattern(offset, columns)
        return pattern.gather(table), pattern.rows

    compiled, table = compile_whole(look_up, backend), torch.arange(12.0).view(3, 4)
    picked, rows = compiled(table, torch.tensor(OFFSET), torch.tensor(COLUMNS))
    assert picked.tolist() == [[[0, 1, 8, 9, 10]]] and rows.tolist() == [[[0, 0, 2, 2, 2]]]
    for offset, columns, message in [
        ((0, 2, 1, 5), COLUMNS, r"offset\[0, 0, 2\] is 1"),
        ((0, 2, 2, 1 << 30), COLUMNS, "past the end of columns"),
        (OFFSET, (0, -1, 0, 1, 2), r"columns\[0, 0, 1\] is -1"),
        (OFFSET, (0, 1, 0, 1, 3), r"columns\[0, 0, 4\] is 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            compiled(table, torch.tensor(offset), torch.tensor(columns))


def test_opcheck_of_the_index_checks():
    indices = torch.tensor([[OFFSET]]), torch.tensor([[COLUMNS]], dtype=torch.int32)
    assert set(torch.library.opcheck(torch.ops.csr_attention.checked_indices, (*indices, 3)).values()) == {"SUCCESS"}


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


@auto
def test_autocast(target):
    def layer(*args):
        with torch.autocast(target.device, BF16):
            return target.attend(*args, scale=1.0)

    inputs = [*operands(target)[:2], operands(target, dtype=BF16)[2]]
    found = results(compile_whole(layer)(*inputs, *indices(target)), inputs)
    assert found["out"].dtype == BF16
    expect({name: tensor.to(BF16) for name, tensor in found.items()}, **EVEN)


def everything_else(query, key, value, bias, pattern, mask):
    weights = softmax(sddmm(query, key, pattern), pattern, mask, scale=0.2)
    weights = weights + attention_weights(query, key, pattern, None, mask, bias=bias, is_causal=True, query_start=9)
    out, lse = sparse_attention(query, key, value, pattern, return_lse=True)
    return merge_attention([spmm(weights, pattern, value), out], [lse * 0.5, lse])[0]


def everything_else_arguments(target):
    problem = target.problem(make_counts("ragged", 20, 30, 2, 2), "masks bias", heads=4, kv_heads=2)
    arguments = with_pattern(problem).arguments
    return [*leaves_of(problem), arguments["bias"].requires_grad_()], arguments["offset"], arguments["key_padding_mask"]


@auto
def test_the_other_public_functions(target):
    assert_same_step(compile_whole(everything_else), everything_else, *everything_else_arguments(target))


@auto
@pytest.mark.parametrize("only", range(3))
def test_gradient_of_one_operand_alone(target, only):
    inputs = [t.requires_grad_(n == only) for n, t in enumerate(operands(target))]
    out, lse = compile_whole(target.attend_with_lse, "eager")(*inputs, *indices(target), scale=1.0)
    (gradient,) = torch.autograd.grad((out, lse), inputs[only], (torch.ones_like(out), torch.zeros_like(lse)))
    expect({"gradient": gradient[0, 0, :, 0]}, gradient=EVEN[("dq", "dk", "dv")[only]])


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "csr_attention":
            self.calls.append((function, args))
        return function(*args, **kwargs or {})


def check_operators(monkeypatch, step):
    """Runs `opcheck` on each operator that `step` reaches when it is taken for traced. Returns their names."""
    with monkeypatch.context() as patch, OperatorCalls() as recorder:
        for module in ("dispatch.attend", "dispatch.prepared", "call.checks", "dispatch.compiled.stages"):
            patch.setattr(f"csr_attention.{module}.is_traced", lambda _: True)
        step()
    for operator, args in recorder.calls:
        differentiable = "backward" not in operator.name()
        args = [
            x.detach().requires_grad_(x.requires_grad and differentiable) if torch.is_tensor(x) else x for x in args
        ]
        torch.library.opcheck(operator, args)
    return {operator.name().partition("::")[2] for operator, _ in recorder.calls}


@pytest.mark.parametrize("layout", ["contiguous", "node-major"])
def test_opcheck_of_attention(target, layout, monkeypatch):
    problem = target.problem(make_counts("ragged", 20, 30), SCORE_OPTIONS, batch=2, heads=4, kv_heads=2)
    names = check_operators(monkeypatch, lambda: target.run(problem.laid_out(lambda: layout)))
    assert names == {"attention", "attention_backward"}


@auto
def test_opcheck_of_the_other_operators(target, monkeypatch):
    (query, key, value, bias), pattern, mask = everything_else_arguments(target)

    def step():
        torch.ops.csr_attention.check_pattern(pattern.offset, pattern.columns, 30)
        weights = attention_weights(query, key, pattern, None, mask.float(), bias=bias)
        spmm(weights, pattern, value).sum().backward()

    assert check_operators(monkeypatch, step) == {"check_pattern", "screen_mask", "stage", "stage_backward"}


def test_export_leaves_the_pattern_an_input():
    class Layer(torch.nn.Module):
        def forward(self, *args):
            return sparse_attention(*args)

    target = Target("cpu", "staged")
    exported = torch.export.export(Layer(), (*operands(target), *indices(target))).module()
    inputs = operands(target)
    expect(results(exported(*inputs, *indices(target, columns=(0, 2, *COLUMNS[2:]))), inputs), out=[3.5, 0, 3])


@raw_or_planned
def test_meta_tensors_give_shapes_and_gradients(planned):
    target = Target("meta", "auto")
    problem = target.problem(make_counts("ragged", 20, 30, 2, 2), EVERY_OPTION, heads=4, kv_heads=2)
    problem = problem.having(attn_mask=problem.arguments["attn_mask"].float())
    found = target.run(with_pattern(problem) if planned else problem)
    assert found.pop("out").shape == (2, 4, 20, 32) and found.pop("lse").shape == (2, 4, 20)
    assert all(t.is_meta and t.shape == problem.arguments[name[1:]].shape for name, t in found.items())


def test_fake_tensors_trace_to_a_graph_that_takes_any_pattern():
    target = Target("cpu", "staged")
    inputs = [t.detach() for t in operands(target)]
    graph = make_fx(lambda *args: sparse_attention(*args), tracing_mode="fake")(*inputs, *indices(target))
    assert graph(*inputs, *indices(target, columns=(0, 2, 0, 1, 2))).flatten().tolist() == [3.5, 0, 3]


def test_meta_tensors_in_the_other_public_functions():
    leaves, pattern, mask = everything_else_arguments(Target("meta", "auto"))
    out = everything_else(*leaves, pattern, mask)
    assert [g.shape for g in torch.autograd.grad(out.sum(), leaves)] == [leaf.shape for leaf in leaves]
    moved = Pattern(*to_csr(make_counts("full", 2, 3)), 3).to("meta")
    assert moved.gather(torch.empty(2, 3, device="meta")).shape == (1, 1, 6)
