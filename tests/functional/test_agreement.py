"""Every engine against dense float64, over variants, patterns, heads, shapes and strides."""

import pytest
import torch
from problems import (
    BF16,
    EVERY_OPTION,
    LAYOUTS,
    PATTERNS,
    SCORE_OPTIONS,
    TARGETS,
    VARIANTS,
    Variant,
    make_counts,
    make_problem,
)
from reference import assert_agrees

from csr_attention import Pattern

SERVED = [
    pytest.param(t.values[0], variant, id=f"{t.id}-{variant}", marks=t.marks)
    for variant in VARIANTS
    for t in TARGETS
    if t.values[0].serves(variant)
]
plain_and_with_options = pytest.mark.parametrize("options", ["", SCORE_OPTIONS], ids=["plain", "options"])


@pytest.mark.parametrize("target, variant", SERVED)
def test_variant(target, variant):
    """Nearly full tiles, then thin ones, both several to a row."""
    size = 90 if "edge" in variant.options else 140 if target.device == "cpu" else 333
    for name in ("band", "thin"):
        target.check(make_problem(variant, make_counts(name, size, size), target.device, heads=2))


@plain_and_with_options
@pytest.mark.parametrize("name", [name for name in PATTERNS if name != "repeats"])
def test_pattern(target, name, options):
    size = 1100 if name in ("hubs", "global", "dilated", "grid") else 450
    target.check(target.problem(make_counts(name, size, size), options, shuffle=bool(options)))


@pytest.mark.parametrize("name", ["hubs", "dilated", "shuffled"])
def test_pattern_in_bfloat16_with_grouped_heads(target, name):
    size = 300 if target.device == "cpu" else 700
    counts = make_counts(name, size, size)
    target.check(make_problem(Variant(BF16, 64, 64), counts, target.device, heads=4, kv_heads=2))


@pytest.mark.engines("staged", "chunked", "gather", "auto")
@pytest.mark.parametrize("options", ["", EVERY_OPTION], ids=["plain", "options"])
def test_repeated_columns(target, options):
    counts = make_counts("repeats", 70, 50, 2, 2)
    counts[:, :, 9] = 40
    target.check(target.problem(counts, options, heads=4, shuffle=True))


@pytest.mark.engines("staged")
@pytest.mark.parametrize("name", ["repeats", "full"])
@pytest.mark.parametrize("keys, dim", [(1, 512), (9, 256), (70, 256)])
def test_wide_heads_on_a_fairly_full_pattern(target, name, keys, dim):
    """Here cuSPARSE changes to a method of its own, which goes wrong on repeats."""
    counts = make_counts(name, 700, keys) * (2 if (name, keys) == ("full", 70) else 1)
    target.check(make_problem(Variant(torch.float32, dim, dim), counts, target.device, shuffle=True), few_elements=True)


@plain_and_with_options
@pytest.mark.parametrize("name", ["band", "thin"])
@pytest.mark.parametrize(
    "heads, kv_heads, pattern_heads",
    [(4, 4, 4), (4, 4, 2), (4, 2, 2), (4, 2, 4), (4, 2, 1), (4, 1, 2), (6, 2, 3), (6, 3, 2), (7, 1, 1), (16, 2, 2)],
)
def test_grouped_heads(target, heads, kv_heads, pattern_heads, name, options):
    counts = make_counts(name, 70, 200, 1 if pattern_heads == 1 else 2, pattern_heads)
    target.check(target.problem(counts, options, batch=2, heads=heads, kv_heads=kv_heads, padding=-1))


def test_more_grouped_heads_than_a_window_has_rows(target):
    target.check(target.problem(make_counts("ragged", 9, 150), heads=71, kv_heads=1))


@pytest.mark.parametrize("name", ["band", "thin"])
def test_grouped_heads_under_deterministic_algorithms(target, name, deterministic):
    target.check(target.problem(make_counts(name, 130, 700, 1, 2), heads=16, kv_heads=2))


@plain_and_with_options
@pytest.mark.parametrize("rows, keys", [(1, 1), (1, 700), (700, 1), (63, 65), (64, 64), (65, 63), (129, 257)])
def test_rectangles(target, rows, keys, options):
    target.check(target.problem(make_counts("full", rows, keys), options, batch=2, heads=2), few_elements=True)


@plain_and_with_options
@pytest.mark.parametrize("rows, keys", [(5, 20_011), (20_011, 5)], ids=["rows", "columns"])
def test_very_long_rows_and_columns(target, rows, keys, options):
    counts = make_counts("full", rows, keys)
    counts[..., 2, 3:] = counts[..., 3:, 2] = 0
    problem = target.problem(counts, options, batch=2, heads=2, kv_heads=1, shuffle=True)
    target.check(problem, few_elements=True)


@pytest.mark.engines("gather")
@plain_and_with_options
@pytest.mark.parametrize("rows, keys", [(3001, 40), (40, 3001)], ids=["rows", "columns"])
def test_thousands_of_uneven_lines(target, rows, keys, options):
    """They are visited in runs sorted by length, which here cross from one head's pattern into the next."""
    counts = make_counts("ragged", 3001, 40, 1, 3)
    counts = counts if rows > keys else counts.mT.contiguous()
    target.check(target.problem(counts, options, batch=2).laid_out(lambda: "node-major"))


@pytest.mark.engines("staged", "chunked", "gather", "auto")
def test_long_rows_and_columns_with_edge_features(target):
    target.check(target.problem(make_counts("hubs", 1300, 1300), EVERY_OPTION, heads=2, kv_heads=1))


@plain_and_with_options
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(target, layout, options):
    problem = target.problem(make_counts("ragged", 70, 90, 2, 2), options, heads=4, kv_heads=2)
    target.check(problem.laid_out(lambda: layout))


@pytest.mark.parametrize("name", ["query", "key", "value"])
def test_operands_may_differ_in_layout(target, name):
    problem = target.problem(make_counts("ragged", 70, 90), batch=2, heads=4, kv_heads=2)
    target.check(problem.having(**{name: problem.laid_out(lambda: "node-major").arguments[name]}))


@pytest.mark.parametrize("dim", range(4))
def test_expanded_operands_and_gradients(target, dim):
    problem = target.problem(make_counts("ragged", 70, 90), batch=2, heads=2)
    value, grad_out = (t.narrow(dim, 0, 1).expand_as(t) for t in (problem.arguments["value"], problem.grad_out))
    grad_lse = problem.grad_lse[:1, :1, :1].expand_as(problem.grad_lse)
    target.check(problem.having(value=value)._replace(grad_out=grad_out, grad_lse=grad_lse), few_elements=True)


@pytest.mark.parametrize(
    "name, dims",
    [
        *[("query", [0]), ("key", [0]), ("value", [0, 1]), ("key", [1]), ("key_padding_mask", [0])],
        *[("attn_mask", [d]) for d in range(4)],
        *[("bias", dims) for dims in ([0], [1], [0, 1])],
        *[("query_start", [0]), ("offset", [0]), ("columns", [1])],
    ],
    ids=str,
)
def test_dimensions_of_size_one_broadcast(target, name, dims):
    counts = make_counts("ragged", 70, 90).expand(2, 2, -1, -1)
    problem = target.problem(counts, SCORE_OPTIONS, heads=4, kv_heads=2)
    tensor = problem.arguments[name]
    for dim in dims:
        tensor = tensor.narrow(dim, 0, 1)
    target.check(problem.having(**{name: tensor}))


def test_one_dimensional_pattern_and_bias_with_a_two_dimensional_mask(target):
    problem = target.problem(make_counts("ragged", 70, 90), SCORE_OPTIONS, batch=2, heads=2)
    flat = {name: problem.arguments[name][0, 0] for name in ("offset", "columns", "bias", "attn_mask")}
    target.check(problem.having(**flat))


@pytest.mark.parametrize("names", ["key_padding_mask", "attn_mask", "is_causal query_start"])
def test_each_mask_alone(target, names):
    masked = target.problem(make_counts("full", 200, 200), "masks", batch=2, heads=2)
    kept = ["query", "key", "value", "offset", "columns", *names.split()]
    target.check(masked._replace(arguments={name: masked.arguments[name] for name in kept}))


@pytest.mark.parametrize("start", [None, 0, 1, -70, 64, 10**12, -(10**12)])
def test_query_start(target, start):
    problem = target.problem(make_counts("full", 150, 150), batch=2)
    target.check(problem.having(is_causal=True, query_start=start))
    if start is not None:
        target.check(problem.having(is_causal=True, query_start=torch.tensor([start, 5], device=target.device)))


@plain_and_with_options
@pytest.mark.parametrize("extra", [1, 5000])
def test_more_keys_than_the_pattern(target, options, extra):
    counts = torch.nn.functional.pad(make_counts("ragged", 70, 90), (0, extra))
    problem = target.problem(counts, options, batch=2, heads=2)
    pattern = Pattern(problem.arguments["offset"], problem.arguments["columns"], 90)
    for name in ("key", "value"):
        problem.arguments[name][:, :, 90:] = torch.nan
    target.check(problem.having(offset=pattern, columns=None))


@pytest.mark.parametrize("masked", [False, True])
def test_decoding_from_a_large_cache(target, masked):
    problem = target.problem(make_counts("thin", 2, 6000), "masks" if masked else "", batch=2, heads=8, kv_heads=2)
    target.check(problem.having(attn_mask=None, is_causal=False, query_start=None), few_elements=True)


def test_one_pattern_serves_calls_of_many_shapes(target):
    counts = make_counts("global", 150, 150)
    pattern = None
    for batch, heads, kv_heads in [(1, 1, 1), (2, 4, 1), (1, 4, 2), (3, 2, 2), (1, 8, 1), (1, 1, 1)]:
        problem = target.problem(counts, batch=batch, heads=heads, kv_heads=kv_heads)
        pattern = pattern or Pattern(problem.arguments["offset"], problem.arguments["columns"])
        target.check(problem.having(offset=pattern, columns=None))


@pytest.mark.parametrize("only", ["query", "key", "value", "bias"])
def test_gradient_of_one_operand_alone(target, only):
    problem = target.problem(make_counts("ragged", 70, 90), "bias", heads=2)._replace(grad_lse=None)
    leaf = problem.arguments[only].clone().requires_grad_()
    target.attend(**problem.having(**{only: leaf}).arguments).backward(problem.grad_out)
    torch.testing.assert_close(leaf.grad, target.run(problem)[f"d{only}"])


def test_gradient_of_lse_alone(target):
    def lse_only(**arguments):
        out, lse = target.attend_with_lse(**arguments)
        return out.detach().requires_grad_(), lse

    problem = target.problem(make_counts("ragged", 70, 90), heads=2)
    assert_agrees(lse_only, *problem._replace(grad_out=torch.zeros_like(problem.grad_out)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_forward_without_gradients_then_training(target, mode):
    problem = target.problem(make_counts("hubs", 600, 600), heads=2)
    with mode():
        out = target.attend(**problem.arguments)
    torch.testing.assert_close(out, target.run(problem)["out"])
    target.check(problem)
