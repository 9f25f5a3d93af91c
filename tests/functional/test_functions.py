"""`score_mod`, `product_mod`, `sink_logits` and `EdgeProjection` against float64, on every engine that names them."""

import math

import pytest
import torch
from closures import PRODUCT_MODS, SCORE_MODS, problem_with
from problems import BF16, F64, make_counts
from reference import Closure, leaves_of, with_leaves

from csr_attention import EdgeProjection, Pattern, explain, patterns, sparse_attention

EVERYTHING = "masks bias dropout hiding gatv2 sinks projected_key projected_value"


@pytest.mark.parametrize("name", SCORE_MODS)
def test_score_mod(target, name):
    target.check(problem_with(target, name, make_counts("band", 150, 170), batch=2, heads=4, kv_heads=2))


@pytest.mark.parametrize(
    "words",
    [
        *PRODUCT_MODS,
        "gatv2 edge_key",
        "gated projected_key",
        "sinks",
        "projected_key projected_value",
        "projected_key shared_edges",
        "edge_key shared_edges",
        "masks bias dropout hiding sinks",
        EVERYTHING,
    ],
)
def test_the_other_options(target, words):
    target.check(problem_with(target, words, make_counts("ragged", 50, 60, 2, 2), heads=4, kv_heads=2, spare=3))


@pytest.mark.parametrize("name", ["bias", "edge_key"])
def test_a_fixed_operand_leaves_the_other_gradients_as_they_are(target, name):
    problem = problem_with(target, name, make_counts("band", 70, 70), heads=2)
    arguments, expected = problem.arguments, target.run(problem._replace(grad_lse=None))
    leaves = {f"d{each}": arguments[each].requires_grad_() for each in ("query", "key", "value")}
    found = torch.autograd.grad(target.attend(**arguments), [*leaves.values()], problem.grad_out)
    torch.testing.assert_close(found, tuple(expected[each] for each in leaves))


@pytest.mark.parametrize("words", ["relative sinks", "gatv2 projected_key shared_edges"])
def test_a_compact_pattern_in_16_bits(target, words):
    pattern = patterns.window(300, 40, device=target.device)
    counts = pattern.to_dense().cpu().to(torch.int8).view(1, 1, 300, 300)
    problem = problem_with(target, words, counts, dtype=BF16, heads=2)
    target.check(problem.having(offset=pattern, columns=None), few_elements=True)


@pytest.mark.parametrize("name", ["empty", "diagonal"])
def test_a_sink_takes_all_of_an_empty_row_and_nothing_at_minus_infinity(target, name):
    problem = problem_with(target, "masks sinks", make_counts(name, 40, 40), heads=3)
    sinks = torch.tensor([0.5, -math.inf, 80], device=target.device)
    target.check(problem.having(sink_logits=sinks), few_elements=True)


@pytest.mark.parametrize("words", ["", "gatv2", "edge_key edge_value", "projected_key projected_value"])
def test_nothing_leaks_from_what_a_function_hides(target, words):
    problem = problem_with(target, f"softcap {words}", make_counts("band", 30, 30), heads=2)
    gain = torch.ones(30, device=target.device)
    hide = Closure(
        lambda s, b, h, i, j, gain: torch.where(j != 7, s * gain[j] * (j - 7).abs().rsqrt(), -math.inf), gain
    )
    clean = problem.having(score_mod=hide)
    expected, at_key = target.run(clean), problem.arguments["columns"][0, 0] == 7
    for name, term in problem.arguments.items():
        if name in ("key", "value"):
            term[:, :, 7] = math.nan
        elif name.startswith("edge"):
            (term.features if isinstance(term, EdgeProjection) else term)[..., at_key, :] = math.nan
    assert all(each.isfinite().all() for each in expected.values())
    torch.testing.assert_close(target.run(clean), expected, rtol=2e-3, atol=2e-3)


def test_what_a_mask_or_a_bias_hides_stays_hidden(target):
    problem = problem_with(target, "masks bias softcap", make_counts("band", 60, 60), heads=2)
    problem.arguments["bias"][..., ::3] = -math.inf
    target.check(problem)


def test_a_closure_may_change_between_calls(target):
    problem = problem_with(target, "alibi", make_counts("band", 70, 70), heads=2)
    for slopes, cap, period in [([0.1, 0.2], 5, 3), ([0.3, -0.1], 2.5, 7)]:

        def function(s, b, h, i, j, slopes, cap=cap, period=period):
            return cap * torch.tanh(s / cap) + slopes[h] * ((j - i) % period)

        target.check(problem.having(score_mod=Closure(function, torch.tensor(slopes, device=target.device))))


def test_a_function_may_ignore_the_score(target):
    problem = problem_with(target, "softcap", make_counts("band", 40, 40), heads=2)
    target.check(problem.having(score_mod=lambda s, b, h, i, j: (j - i) / 16))


def test_gradients_of_captured_tensors_repeat_in_deterministic_mode(target, deterministic):
    problem = problem_with(target, "relative sinks", make_counts("band", 400, 400), batch=2, heads=2)
    torch.testing.assert_close(target.run(problem), target.run(problem), rtol=0, atol=0)


def test_a_captured_tensor_that_changes_before_the_backward_is_noticed():
    query, table = torch.randn(1, 1, 5, 4, requires_grad=True), torch.ones(5)
    out = sparse_attention(
        query, query, query, patterns.causal(5), score_mod=lambda s, b, h, i, j: s * table[j], engine="chunked"
    )
    table += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.engines("staged", "chunked")
@pytest.mark.parametrize("words", ["masks bias hiding sinks projected_key shared_edges", "ends gatv2 edge_key"])
def test_second_derivatives(target, words):
    arguments = problem_with(target, words, make_counts("thin", 5, 6), dtype=F64, dim=2, heads=2, kv_heads=1).arguments
    leaves = {name: tensor.requires_grad_() for name, tensor in leaves_of(arguments).items()}

    def attend(*tensors):
        out, lse = target.attend_with_lse(**with_leaves(arguments, dict(zip(leaves, tensors))))
        return out, lse.clamp(min=-9)

    assert torch.autograd.gradgradcheck(attend, tuple(leaves.values()), fast_mode=True, nondet_tol=1e-12)


def test_a_large_product_mod_is_not_staged():
    x, pattern = torch.randn(1, 4, 600, 64), patterns.window(600, 20)
    assert explain(x, x, x, pattern, product_mod=lambda q, k, e, h, d: q * k).engine == "chunked"


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"score_mod": 3}, TypeError, r"score_mod must be a function of \(score, b, h, i, j\), got int"),
        ({"product_mod": lambda q, k: q * k}, TypeError, r"product_mod must take \(q, k, edge, h, d\)"),
        ({"sink_logits": torch.ones(3)}, ValueError, r"sink_logits must be \[heads\], here \[2\]"),
        ({"sink_logits": [0.0, 1.0]}, TypeError, "sink_logits must be a tensor"),
        (
            {"edge_key": EdgeProjection(torch.ones(4, 3), torch.ones(8, 3))},
            ValueError,
            "edge_key.features .* 3 entries",
        ),
        ({"edge_value": EdgeProjection(torch.ones(3, 5), torch.ones(5, 8))}, ValueError, r"value.weight .* \[8, 5\]"),
        ({"edge_key": EdgeProjection(torch.ones(3, 5), torch.ones(8, 5), torch.ones(4))}, ValueError, "edge_key.bias"),
        ({"edge_key": EdgeProjection(torch.ones(3, 5), None)}, TypeError, "edge_key.weight must be a tensor"),
        ({"edge_key": EdgeProjection(torch.ones(3, 5).double(), torch.ones(8, 5))}, TypeError, "dtypes must match"),
        ({"bias": EdgeProjection(torch.ones(3, 5), torch.ones(8, 5))}, TypeError, "bias must be a tensor"),
    ],
)
def test_bad_arguments(options, error, message):
    x = torch.randn(1, 2, 3, 4)
    with pytest.raises(error, match=message):
        sparse_attention(x, x, x, Pattern.from_dense(torch.eye(3) > 0), **options)
