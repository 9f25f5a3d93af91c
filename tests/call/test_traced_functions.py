"""What becomes of a function: a program, a tape that plain PyTorch plays, or an error."""

import gc
import math
import warnings
import weakref

import pytest
import torch
from expressions import random_function
from problems import F32, F64, Variant, make_counts, make_problem
from reference import Closure
from torch.nn import functional

from csr_attention import attention_weights, explain, patterns, sparse_attention
from csr_attention.call.functions import PRODUCT, SCORE, Program, taped, trace, translated

CPU = torch.device("cpu")
in_plain_pytorch = pytest.mark.parametrize("engine", ["staged", "chunked"])


@pytest.fixture(autouse=True)
def not_yet_warned(monkeypatch):
    monkeypatch.setattr("csr_attention.dispatch.fallback._warned", set())


def small_problem(device="cpu", dtype=F64, options=""):
    return make_problem(Variant(dtype, 8, 8, options), make_counts("ragged", 14, 17), device, batch=2, heads=3)


def attend(**options):
    x = torch.ones(1, 2, 5, 4)
    return sparse_attention(x, x, x, patterns.causal(5), **options)


@pytest.mark.engines("staged", "chunked")
@pytest.mark.parametrize("name", ["score_mod", "product_mod"])
def test_random_expressions(target, name):
    for seed in range(40 if target.device == "cpu" else 3):
        problem = small_problem(target.device, options="edge_key" * (seed % 2))
        function, text = random_function(seed, name, 3, problem.grad_out)
        print(seed, text)
        target.check(problem.having(**{name: function}))


@pytest.mark.parametrize("signature", [SCORE, PRODUCT], ids=lambda signature: signature.name)
def test_a_tape_gives_a_program_like_that_of_symbols(signature):
    for seed in range(100):
        function, text = random_function(seed, signature.name, 3, torch.ones(()))
        both = trace(function, signature, F32, CPU), translated(taped(function, signature, F32, CPU), F32, CPU)
        assert all(isinstance(each.program, Program) for each in both), text
        inputs = [*torch.randn(len(signature.reals), 50), *torch.randint(9, (len(signature.indices), 50))]
        torch.testing.assert_close(*[each.evaluate(inputs) for each in both], msg=text)


def leak_in_place(s, b, h, i, j):
    functional.leaky_relu(s, 0.25, inplace=True)
    return s


def add_under_another_name(s, b, h, i, j):
    alias, copy, power = s, s.clone(), s**1
    alias += i
    copy *= 2
    power -= j
    return s * copy + power


SLOPES = torch.tensor([0.5, 0.25, 2.0])
SLOPE = SLOPES[1]
AS_IN_TORCH = {
    "an activation in place": leak_in_place,
    "an assignment in place": add_under_another_name,
    "a slope in a tensor": lambda s, b, h, i, j: 3 * functional.leaky_relu(s, SLOPE),
    "a slope for each head": lambda s, b, h, i, j: 3 * functional.leaky_relu(s, SLOPES[h]),
}


@pytest.mark.parametrize("name", AS_IN_TORCH)
def test_a_program_computes_what_torch_does(name):
    function, inputs = AS_IN_TORCH[name], [torch.randn(20), *torch.randint(3, (4, 20))]
    expected = torch.stack([function(*(x.clone() for x in point)) for point in zip(*inputs)])
    for traced in (trace(function, SCORE, F32, CPU), translated(taped(function, SCORE, F32, CPU), F32, CPU)):
        assert isinstance(traced.program, Program)
        torch.testing.assert_close(traced.evaluate(inputs), expected)


def test_other_tensors_and_numbers_give_the_same_program():
    def program(cap, slopes):
        return trace(lambda s, b, h, i, j: cap * torch.tanh(s / cap) + slopes[h] * (j - i), SCORE, F32, CPU).program

    assert program(50, torch.ones(4)) is program(2.5, torch.zeros(16))


def test_a_trace_lets_go_of_its_tensors_without_the_garbage_collector():
    table = torch.ones(2)
    watched = weakref.ref(table)
    gc.disable()
    try:
        trace(Closure(lambda s, b, h, i, j, table: s + table[h], table), SCORE, F32, CPU)
        del table
        assert watched() is None
    finally:
        gc.enable()


def test_a_tape_lets_go_of_its_arguments_without_the_garbage_collector():
    function, scores = taped(lambda s, b, h, i, j: torch.i0(s), SCORE, F32, CPU), torch.ones(3)
    watched = weakref.ref(scores)
    gc.disable()
    try:
        function.program.play([scores] * 5, (), (), lambda entry: entry.args[0])
        del scores
        assert watched() is None
    finally:
        gc.enable()


BEYOND_KERNELS = {
    "i0": lambda s, b, h, i, j, t: s + torch.i0(t[h, j % 4]),
    "indexing": lambda s, b, h, i, j, t: s * t[h, 1:3].sum(),
    "more than 24 Python numbers": lambda s, b, h, i, j, t: sum((s * t[h, 0] + n / 9).sin() for n in range(30)) / 9,
}


@in_plain_pytorch
@pytest.mark.parametrize("cause", BEYOND_KERNELS)
def test_what_kernels_cannot_hold_runs_with_one_warning(engine, cause):
    problem, table = small_problem(options="masks"), torch.rand(3, 4, dtype=F64, requires_grad=True)
    arguments, function = problem.arguments, Closure(BEYOND_KERNELS[cause], table)
    rows, columns = arguments["offset"][0, 0].diff().long(), arguments["columns"][0, 0].long()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found, _ = [sparse_attention(**arguments, score_mod=function, engine=engine) for _ in range(2)]
    (warning,) = caught
    assert f"score_mod uses {cause}" in str(warning.message) and warning.filename == __file__

    rows = torch.repeat_interleave(rows)
    scores = (arguments["query"][:, :, rows] * arguments["key"][:, :, columns]).sum(3) / math.sqrt(8)
    places = torch.cartesian_prod(*map(torch.arange, scores.shape))
    modified = torch.stack([function(scores[b, h, e], b, h, rows[e], columns[e]) for b, h, e in places])
    expected = sparse_attention(**arguments, bias=modified.view(scores.shape), scale=0.0)
    torch.testing.assert_close(*[(out, torch.autograd.grad(out.square().sum(), table)) for out in (found, expected)])


@in_plain_pytorch
@pytest.mark.parametrize("operation", [torch.sin, torch.i0])
@pytest.mark.filterwarnings("ignore:score_mod uses")
def test_transforms_and_second_derivatives_reach_captured_tensors(engine, operation):
    def loss(table):
        function = lambda s, b, h, i, j: s * operation(table[h, i - j])  # noqa: E731
        return sparse_attention(x, x, x, patterns.window(6, 2), score_mod=function, engine=engine).square().sum()

    x, tables = torch.randn(1, 2, 6, 3, dtype=F64), torch.randn(4, 2, 3, dtype=F64, requires_grad=True)
    (expected,) = torch.autograd.grad(sum(map(loss, tables)), tables)
    torch.testing.assert_close(torch.vmap(torch.func.grad(loss))(tables), expected)
    torch.testing.assert_close(torch.func.jacfwd(loss)(tables[0]), expected[0])
    assert torch.autograd.gradgradcheck(loss, tables[0])


@pytest.mark.parametrize("engine", ["gather", "tile"])
def test_a_named_fused_engine_raises_instead(engine):
    x, options = torch.ones(1, 2, 5, 4), {"score_mod": lambda s, b, h, i, j: torch.i0(s), "engine": engine}
    for function in (sparse_attention, explain):
        with pytest.raises(ValueError, match=f"engine='{engine}' cannot serve this call: score_mod uses i0"):
            function(x, x, x, patterns.causal(5), **options)


def test_explain_names_the_operation_and_nothing_warns():
    x, pattern = torch.ones(1, 2, 5, 4), patterns.causal(5)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert "score_mod uses i0" in explain(x, x, x, pattern, score_mod=lambda s, b, h, i, j: torch.i0(s)).reason
        attention_weights(x, x, pattern, score_mod=lambda s, b, h, i, j: torch.i0(s))


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda s, b, h, i, j: s if i > j else -s, "torch.where"),
        (lambda s, b, h, i, j: max(s, 0), "torch.where"),
        (lambda s, b, h, i, j: s * (i > 0 and j > 0), "torch.where"),
        (lambda s, b, h, i, j: math.tanh(s), "torch.where"),
        (lambda s, b, h, i, j: s * [1.0, 2.0][h], "torch.where"),
        (lambda s, b, h, i, j: s + torch.ones(2, 3)[h], "must return one number"),
        (lambda s, b, h, i, j: None, "must return one number"),
        (lambda s, b, h, i, j: s + torch.ones(5)[i / 2], "not an integer"),
    ],
)
def test_what_no_engine_can_run(function, message):
    with pytest.raises(TypeError, match=message):
        attend(score_mod=function)


def test_a_functions_own_error_comes_through():
    with pytest.raises(KeyError, match="slope"):
        attend(score_mod=lambda s, b, h, i, j: s * {}["slope"])


def test_a_captured_tensor_must_be_on_the_device():
    table = torch.ones(2, device="meta")
    with pytest.raises(ValueError, match="a tensor that score_mod captures"):
        attend(score_mod=lambda s, b, h, i, j: s + table[h])
