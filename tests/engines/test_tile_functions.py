"""`score_mod`, sinks and a bias on the ways through the tile kernels that small problems miss."""

import pytest
import torch
from closures import with_words
from problems import BF16, F16, Target, Variant, make_counts, make_problem
from reference import Closure
from steps import planned

from csr_attention import patterns
from csr_attention.engines.fused.tile import launches as launcher
from csr_attention.engines.fused.tile.plan import CondensedPlan, ListedPlan, MarkedPlan

pytestmark = [pytest.mark.gpu, pytest.mark.tiles]

TILES, GATHER = Target("cuda", "tile"), Target("cuda", "gather")


@pytest.fixture
def passes(monkeypatch, declared_afresh):
    """The format of each pass's plan, and whether the query pass scatters."""
    found, add_pass = {}, launcher.add_pass

    def watched(job, which, plan, *args, scatter=False):
        found[which.name] = type(plan), scatter
        add_pass(job, which, plan, *args, scatter=scatter)

    monkeypatch.setattr(launcher, "add_pass", watched)
    return found


def on_pattern(pattern, variant, words, **sizes):
    problem = make_problem(variant, pattern.to_dense().cpu().to(torch.int8), "cuda", **sizes)
    return with_words(problem, words).having(offset=pattern, columns=None)


def thin_and_packed(words):
    counts = (torch.rand(1, 1, 60, 1500) < 0.015).to(torch.int8)
    return with_words(make_problem(Variant(F16), counts, "cuda", heads=16, kv_heads=1), words)


@pytest.mark.parametrize("variant", [Variant(BF16, 128, 128), Variant(F16, 256, 256)], ids=str)
def test_long_rows_that_are_cut(passes, variant):
    pattern = patterns.causal(1200, device="cuda")
    TILES.check(on_pattern(pattern, variant, "relative sinks", heads=2, kv_heads=1), few_elements=True)
    assert passes["KEY"] == (MarkedPlan, False)


def test_the_query_pass_scatters(passes):
    TILES.check(thin_and_packed("relative sinks"), few_elements=True)
    assert passes["QUERY"] == (CondensedPlan, True)


def test_the_key_pass_scatters_unless_a_tensor_is_learnt(passes):
    pattern = patterns.blocks(torch.randint(40, (1, 1, 100, 1), device="cuda"), (1, 64), num_keys=2560)
    problem = on_pattern(pattern, Variant(F16), "sinks", heads=16, kv_heads=1)
    TILES.check(problem.having(score_mod=lambda s, b, h, i, j: s * (h % 5 + 1) / 4 + (i + j) % 3), few_elements=True)
    assert passes.pop("KEY") == (ListedPlan, False) and "QUERY" not in passes
    TILES.check(with_words(problem, "relative"), few_elements=True)
    assert "KEY" not in passes


@pytest.mark.parametrize("scatters", [False, True])
@pytest.mark.parametrize("fault", ["huge rows", "hidden NaN"])
def test_rows_that_are_repaired_teach_a_table_once(scatters, fault):
    problem = thin_and_packed("") if scatters else TILES.problem(make_counts("band", 200, 300), heads=2)
    (_, heads, rows, _), value = problem.arguments["query"].shape, problem.arguments["value"]
    shift = torch.zeros(rows, dtype=torch.int32, device="cuda")
    if fault == "huge rows":
        shift[::7] = 1 << 18
    else:
        value[:, :, ::50] = torch.nan

    def function(s, b, h, i, j, table):
        return torch.where(j % 50 > 0, table[h, j % 8] + shift[i], -torch.inf)

    problem = problem.having(score_mod=Closure(function, torch.randint(-8, 8, (heads, 8), device="cuda") / 8))
    found, expected = TILES.run(problem), GATHER.run(problem)
    assert all(each.isfinite().all() for name, each in expected.items() if name != "lse")
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("target", [TILES, GATHER], ids=["tile", "gather"])
def test_a_bias_may_be_fixed_in_one_step_and_learnt_in_the_next(target):
    problem = planned(target.problem(make_counts("band", 200, 300), "bias", heads=2))
    problem.arguments["bias"][..., ::3] = -torch.inf
    query = problem.arguments["query"].detach().requires_grad_()
    (found,) = torch.autograd.grad(target.attend(**problem.having(query=query).arguments), query, problem.grad_out)
    assert torch.equal(found, target.run(problem._replace(grad_lse=None))["dquery"])
    target.check(problem)


BY_DISTANCE = {
    "table": lambda s, b, h, i, j, table: s + table[h, (i - j).clamp(-3, 90)],
    "two terms": lambda s, b, h, i, j, table: table[h, 0] * (j - i) / 99 + s - table[h, (j - i) % 7],
    "slopes": lambda s, b, h, i, j, table: s * table[h, (i - j) % 5],
    "not only": lambda s, b, h, i, j, table: s + table[h, (i - j + j % 3) % 50],
    "subtracted": lambda s, b, h, i, j, table: table[h, i - j] - s,
}


@pytest.mark.parametrize("name, dim", [*((name, 64) for name in BY_DISTANCE), ("table", 256)])
def test_functions_of_distance_on_consecutive_keys(passes, name, dim):
    problem = on_pattern(patterns.window(443, 400, 300, device="cuda"), Variant(F16, dim, dim), "", heads=2)
    function = Closure(BY_DISTANCE[name], torch.randn(2, 401, device="cuda"))
    TILES.check(problem.having(score_mod=function), few_elements=True)
    assert set(passes.values()) == {(MarkedPlan, False)}


@pytest.mark.parametrize("fault", ["huge rows", "hidden NaN"])
def test_rows_that_are_repaired_teach_a_table_of_distances_once(passes, fault):
    problem = on_pattern(patterns.window(443, 400, 300, device="cuda"), Variant(F16), "", heads=2)
    table = torch.randn(2, 800, device="cuda")
    if fault == "huge rows":
        table[:, 150] = 1 << 18
    else:
        problem.arguments["value"][:, :, 0] = torch.nan
        problem = problem.having(key_padding_mask=torch.arange(443, device="cuda")[None] > 0)
    problem = problem.having(score_mod=Closure(lambda s, b, h, i, j, table: s + table[h, i - j], table))
    found, expected = TILES.run(problem), GATHER.run(problem)
    assert all(each.isfinite().all() for each in expected.values()) and passes["QUERY"] == (MarkedPlan, False)
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-2)
