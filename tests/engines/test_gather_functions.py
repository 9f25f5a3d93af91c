"""The paths of `gather` that only functions and edge terms reach, against float64."""

import math

import pytest
import torch
from closures import with_words
from expressions import random_function
from problems import BF16, F16, F32, Target, Variant, make_counts, make_problem
from reference import Closure, differentiate, leaves_of, with_leaves
from torch.nn import functional

from csr_attention import EdgeProjection, Pattern, explain, patterns

pytestmark = pytest.mark.gpu

GATHER = Target("cuda", "gather")
LONG_LINES = "global", 150, 170
"""Some of its rows and keys are cut into splits."""


def problem_of(variant, words="", shape=("ragged", 30, 40), *, features=3, heads=3, **kwargs):
    problem = make_problem(variant, make_counts(*shape), GATHER.device, heads=heads, **kwargs)
    return with_words(problem, words, features=features)


def as_gat(problem):
    return problem.having(
        product_mod=lambda q, k, e, h, d: q + k, score_mod=lambda s, b, h, i, j: functional.leaky_relu(s, 0.2)
    )


@pytest.mark.parametrize("name", ["score_mod", "product_mod"])
@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(n, marks=pytest.mark.exhaustive) for n in range(3, 40))])
def test_random_expressions(name, seed):
    problem = problem_of(Variant(F32, 7, 8, "edge_key" * (seed % 2)), shape=("ragged", 14, 17), batch=2)
    function, text = random_function(seed, name, 3, problem.grad_out)
    print(text)
    GATHER.check(problem.having(**{name: function}), amplification=2)


def test_the_operations_that_those_leave_out():
    def function(s, b, h, i, j, gain):
        x, y, n = s.sigmoid() / 2 + 0.25, gain[h].sigmoid(), j - i
        names = "sqrt rsqrt reciprocal exp2 expm1 log2 log10 log1p tan asin acos sinh cosh asinh atanh"
        total = sum(getattr(x, name)() for name in names.split()) + torch.atan2(x, y) + x**y + y * x.clamp(max=y)
        steps = sum(getattr(n / 4, name)() for name in ("floor", "ceil", "round", "trunc", "sign"))
        rests = (n / 3) % 2 + torch.fmod(n / 3, 2) + (n / 3) // 2 + ((~i | j) << 1) % 3
        return (total + s * (steps / 8 + rests)) / 8

    problem = problem_of(Variant(F32, 8, 8))
    GATHER.check(problem.having(score_mod=Closure(function, torch.randn(3, device=GATHER.device))))


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("layouts", ["contiguous contiguous", "contiguous node-major", "every-second packed"])
def test_keys_of_one_number(dtype, layouts):
    problem = as_gat(problem_of(Variant(dtype, 1, 32), shape=LONG_LINES, heads=4))
    of_scores, of_values = layouts.split()
    names = iter([of_scores, of_scores, of_values, *["contiguous"] * 2, of_values, "contiguous"])
    GATHER.check(problem.laid_out(names.__next__), few_elements=True)


def test_keys_of_one_number_with_other_options():
    problem = problem_of(Variant(F32, 1, 20, "masks bias dropout"), "gatv2 projected_value", heads=4, kv_heads=2)
    GATHER.check(problem)


@pytest.mark.parametrize("dtype, value_dim, words", [(BF16, 32, "gatv2"), (F32, 20, "")])
def test_values_that_are_the_keys(dtype, value_dim, words):
    problem = problem_of(Variant(dtype, 32, value_dim), words, LONG_LINES)
    GATHER.check(problem.having(value=problem.arguments["key"][..., :value_dim]), few_elements=True)
    GATHER.check(problem, few_elements=True)


def test_a_product_never_sees_padding_or_hidden_entries():
    """Zeros stand in for both, and the function makes NaN of those."""
    problem = problem_of(Variant(F32, 5, 8, "masks"), "projected_key")
    problem.arguments["key"].abs_().add_(1)
    gain = torch.randn(5, device=GATHER.device)
    GATHER.check(problem.having(product_mod=Closure(lambda q, k, e, h, d, w: w[d] * (q + e) * k.log() / k, gain)))


@pytest.mark.parametrize(
    "variant, words, features",
    [
        (Variant(BF16, 64, 64), "projected_key shared_edges", 11),
        (Variant(BF16, 40, 24, "dropout"), "projected_key projected_value sinks", 20),
        (Variant(BF16, 32, 32), "gatv2 projected_key shared_edges", 5),
        (Variant(F16, 64, 64), "projected_key shared_edges", 11),
        (Variant(F32, 16, 16), "projected_key shared_edges", 150),
        (Variant(F32, 16, 16), "gatv2 projected_key projected_value", 37),
        (Variant(F32, 16, 16), "projected_key projected_value", 0),
        (Variant(F32, 16, 16, "edge_key"), "projected_value", 1),
    ],
    ids=str,
)
def test_projections(variant, words, features):
    problem = problem_of(variant, words, ("global", 75, 85), features=features, batch=2, heads=2, spare=3)
    for term in problem.arguments.values():
        if isinstance(term, EdgeProjection):
            term.weight.div_(math.sqrt(max(features, 1)))
    GATHER.check(problem.laid_out(lambda: "node-major"), few_elements=True)


def test_a_projection_with_a_pattern_for_each_head_and_any_strides():
    problem = problem_of(Variant(BF16, 32, 32), "projected_key", ("ragged", 30, 40, 2, 2), heads=4, kv_heads=1)
    features, weight, bias = problem.arguments["edge_key"].tensors
    strided = EdgeProjection(features.T.contiguous().T, weight.T.contiguous().T, bias.repeat_interleave(2)[::2])
    GATHER.check(problem.having(edge_key=strided), few_elements=True)


@pytest.mark.parametrize("words", ["projected_key shared_edges", "gatv2 projected_key"])
def test_a_projection_on_an_unchecked_pattern(words):
    problem = problem_of(Variant(F32, 16, 16))
    table = torch.rand(30, 40).topk(6).indices.masked_fill(torch.rand(30, 6) < 0.3, -1).to(GATHER.device)
    problem = problem.having(offset=patterns.top_k(table, 40, check=False), columns=None)
    GATHER.check(with_words(problem, words))


@pytest.mark.parametrize(
    "options, words, fixed",
    [
        ("", "projected_key shared_edges", ["edge_key.0"]),
        ("", "gatv2 projected_key", ["edge_key.0"]),
        ("", "gatv2 projected_key", ["edge_key.1", "edge_key.2"]),
        ("edge_key edge_value", "", ["edge_key"]),
        ("edge_key edge_value", "", ["edge_value"]),
    ],
    ids=str,
)
def test_an_edge_term_that_needs_no_gradient_changes_no_other(options, words, fixed):
    problem = problem_of(Variant(F32, 16, 16, options), words)
    pattern = Pattern(problem.arguments["offset"], problem.arguments["columns"], 40)
    problem = problem.having(offset=pattern, columns=None)

    def attend(**arguments):
        leaves = leaves_of(arguments)
        return GATHER.attend_with_lse(**with_leaves(arguments, {name: leaves[name].detach() for name in fixed}))

    found, expected = differentiate(attend, *problem), GATHER.run(problem)
    assert all(expected.pop(f"d{name}").any() and not found.pop(f"d{name}").any() for name in fixed)
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("words", ["projected_key shared_edges", "gatv2 projected_key"])
def test_a_row_that_sees_nothing_sends_nothing_to_a_weight(words):
    problem = problem_of(Variant(F32, 16, 16), words)
    expected, is_empty = GATHER.run(problem), problem.arguments["offset"][0, 0].diff() == 0
    problem.arguments["query"][:, :, is_empty] = problem.grad_out[:, :, is_empty] = math.nan
    assert is_empty.any()
    torch.testing.assert_close(GATHER.run(problem), expected)


def test_a_projection_repeats_bit_for_bit():
    problem = problem_of(Variant(F32, 16, 16), "projected_key shared_edges", LONG_LINES)
    torch.testing.assert_close(GATHER.run(problem), GATHER.run(problem), rtol=0, atol=0)


def test_the_weights_of_a_product_repeat_in_deterministic_mode(deterministic):
    problem = problem_of(Variant(F32, 16, 16), "gatv2", LONG_LINES)
    GATHER.check(problem)
    torch.testing.assert_close(GATHER.run(problem), GATHER.run(problem), rtol=0, atol=0)


def test_one_pattern_serves_edge_terms_that_are_one_and_two():
    problem = problem_of(Variant(F32, 32, 32, "edge_key edge_value"))
    arguments = problem.arguments
    problem = problem.having(offset=Pattern(arguments["offset"], arguments["columns"], 40), columns=None)
    for each in (problem, problem.having(edge_value=arguments["edge_key"]), problem):
        GATHER.check(each)


@pytest.mark.parametrize("words", ["gatv2", "projected_key shared_edges", "gated projected_key softcap"])
def test_auto_takes_it(words):
    assert explain(**problem_of(Variant(BF16), words, LONG_LINES).arguments).engine == "gather"
