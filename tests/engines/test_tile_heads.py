"""Tile on wide heads, on latent ones, and on float32 as TF32."""

import pytest
import torch
from problems import BF16, F16, F32, SCORE_OPTIONS, Target, Variant, make_counts, make_problem
from reference import assert_agrees

from csr_attention import Pattern, patterns, sparse_attention

pytestmark = [pytest.mark.gpu, pytest.mark.tiles]

TILES, GATHER = Target("cuda", "tile"), Target("cuda", "gather")
TF32_ROUNDING = 100
"""It has 13 bits fewer than float32, whose tolerance is for sums that are rounded many times."""
PATTERNS = {
    "tall": lambda: patterns.causal(700),
    "thin": lambda: Pattern.from_dense(make_counts("hubs", 200, 1100)),
    "few rows": lambda: patterns.full(3, num_keys=2500),
}


def problem_on(name, variant, **sizes):
    pattern = PATTERNS[name]()
    problem = make_problem(variant, pattern.to_dense().to(torch.int8), "cuda", **{"heads": 2, **sizes})
    return problem.having(offset=pattern.to("cuda"), columns=None)


@pytest.mark.parametrize(
    "name, variant, kv_heads",
    [
        ("tall", Variant(BF16, 256, 256), 1),
        ("thin", Variant(BF16, 256, 256), 2),
        ("few rows", Variant(BF16, 256, 256), 1),
        ("tall", Variant(F16, 192, 128), 2),
        ("tall", Variant(F16, 40, 200, SCORE_OPTIONS), 2),
        ("thin", Variant(F16, 248, 136, SCORE_OPTIONS), 1),
    ],
    ids=str,
)
def test_wide_heads(name, variant, kv_heads):
    TILES.check(problem_on(name, variant, kv_heads=kv_heads))


@pytest.mark.parametrize(
    "name, variant, kv_heads",
    [
        ("tall", Variant(F32, 64, 64), 2),
        ("few rows", Variant(F32, 64, 64), 2),
        ("thin", Variant(F32, 20, 4), 1),
        ("tall", Variant(F32, 128, 128, SCORE_OPTIONS), 1),
    ],
    ids=str,
)
def test_tf32(tf32, name, variant, kv_heads):
    TILES.check(problem_on(name, variant, kv_heads=kv_heads), amplification=TF32_ROUNDING)


def test_tf32_rounds_to_nearest(tf32):
    """The tensor cores would truncate, and so shrink every output."""
    problem = problem_on("tall", Variant(F32, 64, 64))
    problem.arguments["value"].abs_()
    rounded, exact = TILES.run(problem)["out"], GATHER.run(problem)["out"]
    assert abs(rounded.sum() / exact.sum() - 1) < 2e-5 and not torch.allclose(rounded, exact, rtol=1e-5)


def test_compiled_code_follows_the_setting(tf32):
    query = torch.randn(1, 32, 2048, 64, device="cuda")
    pattern = patterns.causal(2048, device="cuda")
    attend = torch.compile(lambda x: sparse_attention(x, x, x, pattern), backend="aot_eager", fullgraph=True)
    rounded = attend(query)
    torch.set_float32_matmul_precision("highest")
    exact = GATHER.attend(query, query, query, pattern)
    torch.testing.assert_close(attend(query), exact)
    assert 1e-5 < (rounded - exact).abs().max() < 1e-2


@pytest.mark.parametrize("variant", [Variant(BF16, 256, 256), Variant(F32, 64, 64)], ids=str)
@pytest.mark.parametrize("where", ["query", "key", "value"])
def test_a_nan_reaches_just_what_it_should(tf32, variant, where):
    problem = problem_on("tall", variant, kv_heads=2 if variant.dtype == F32 else 1)
    problem.arguments[where][0, -1, 400] = torch.nan
    found, expected = TILES.run(problem), GATHER.run(problem)
    assert expected["dquery"].isnan().any() and not expected["dquery"][:, :, :400].isnan().any()
    torch.testing.assert_close(found, expected, rtol=3e-2, atol=3e-2, equal_nan=True)


def latent_problem(heads, *, is_checked=True, options=""):
    table = torch.stack([torch.randperm(400)[:150] for _ in range(9)])
    table[2], table[3, 7:] = -1, -1
    counts = patterns.top_k(table, 400).to_dense().to(torch.int8)
    problem = make_problem(Variant(BF16, 576, 512, options), counts, "cuda", heads=heads, kv_heads=1)
    if not options:
        problem = problem.having(offset=patterns.top_k(table.to("cuda"), 400, check=is_checked), columns=None)
    return problem


def check_as_one_tensor(target, problem):
    """The value is a view of the key, on our side. Its gradient goes to the copy that stands in the problem."""

    class View(torch.autograd.Function):
        forward = staticmethod(lambda ctx, value, key: key.detach()[..., :512])
        backward = staticmethod(lambda ctx, grad: (grad, None))

    def attend(key, value, **arguments):
        return target.attend_with_lse(key=key, value=View.apply(value, key), **arguments)

    assert_agrees(attend, *problem.having(value=problem.arguments["key"][..., :512].clone()))


@pytest.mark.hopper
class TestLatentHeads:
    @pytest.mark.parametrize("heads, is_checked", [(128, False), (64, True), (16, True)])
    def test_a_value_that_is_a_view_of_its_key(self, heads, is_checked):
        check_as_one_tensor(TILES, latent_problem(heads, is_checked=is_checked))

    def test_a_value_of_its_own_and_options(self):
        TILES.check(latent_problem(16, options=SCORE_OPTIONS))

    def test_one_pattern_serves_both_kinds_of_value(self):
        problem = latent_problem(16)
        check_as_one_tensor(TILES, problem)
        value = torch.randn_like(problem.arguments["key"])[..., :512]  # with the very strides of a view
        TILES.check(problem.having(value=value))

    def test_deterministic_mode_repeats(self, deterministic):
        check_as_one_tensor(TILES, problem := latent_problem(16))
        first, second = TILES.run(problem), TILES.run(problem)
        assert all(torch.equal(first[name], second[name]) for name in first)

    def test_a_nan_reaches_just_what_it_should(self):
        problem = latent_problem(16)
        problem.arguments["query"][0, 5, 3] = torch.nan
        found, expected = TILES.run(problem), GATHER.run(problem)
        assert 0 < expected["dkey"].isnan().any(3).sum() <= 7
        torch.testing.assert_close(found, expected, rtol=3e-2, atol=3e-2, equal_nan=True)


def test_gather_takes_latent_heads():
    check_as_one_tensor(GATHER, latent_problem(16))
