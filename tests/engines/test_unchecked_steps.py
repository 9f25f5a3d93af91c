"""Steps on patterns made with `check=False`: they are exact, never wait for the GPU, and can be captured."""

import pytest
import torch
from problems import BF16, EVERY_OPTION, F16, F32, SCORE_OPTIONS, Target, Variant, make_problem
from reference import assert_agrees, attention
from steps import plans_in, step, waits
from unchecked_samples import SMALL, Sample

from csr_attention import Pattern, attention_weights, explain, patterns, sddmm, sparse_attention
from csr_attention.engines.fused.tile.plan import CondensedPlan, ListedPlan, MarkedPlan

CUDA = "cuda"
TILES, GATHER = Target(CUDA, "tile"), Target(CUDA, "gather")
on_gpu = pytest.mark.gpu
fused = pytest.mark.engines("gather", "tile")

LARGER = {
    "top_k": (Sample("top_k", (1, 2), 200, 330, 40), CondensedPlan),
    "large blocks": (Sample("blocks", (2, 1), 500, 700, 3, height=128, width=128), MarkedPlan),
    "odd blocks": (Sample("blocks", (1, 1), 300, 420, 2, height=100, width=150), MarkedPlan),
    "small blocks": (Sample("blocks", (1, 2), 150, 900, 3, height=8, width=5), CondensedPlan),
    "ranges": (Sample("ranges", (1, 2), 200, 330, 2, width=90), MarkedPlan),
    "few rows": (Sample("top_k", (2, 2), 1, 4000, 2500), CondensedPlan),
    "pages": (Sample("ranges", (2, 1), 2, 4000, 60, height=2, width=16), MarkedPlan),
    "few keys": (Sample("blocks", (1, 1), 2300, 70, 1, height=64, width=64), MarkedPlan),
}


def problem_for(sample, target, variant=None, **sizes):
    """A hostile table, and a problem for the CSR of its keys that has as many slots as the table's pattern."""
    table = sample.table(target.device)
    counts = sample.mask(table).to(torch.int8)
    spare = sample.build(table).num_slots - int(counts.sum((2, 3)).max())
    sizes = {"heads": 2, **sizes}
    return table, make_problem(variant or Variant(target.dtype), counts, target.device, spare=spare, **sizes)


def check(target, pattern, problem):
    def attend(offset, columns, **arguments):
        return target.attend_with_lse(offset=pattern, **arguments)

    assert_agrees(attend, *problem, few_elements=True)


def on(problem, pattern):
    return problem.having(offset=pattern, columns=None)


def formats(pattern):
    return {type(plan) for plan in plans_in(pattern)}


@pytest.mark.parametrize("options", ["", SCORE_OPTIONS], ids=["plain", "options"])
@pytest.mark.parametrize("name", SMALL)
def test_every_engine(target, name, options):
    table, problem = problem_for(SMALL[name], target, Variant(target.dtype, options=options), batch=2)
    check(target, SMALL[name].build(table), problem)


@on_gpu
@pytest.mark.tiles
@pytest.mark.parametrize("options", ["", "dropout", SCORE_OPTIONS], ids=["plain", "dropout", "options"])
@pytest.mark.parametrize("name", LARGER)
def test_tile_plans_from_the_shapes(name, options):
    sample, kind = LARGER[name]
    table, problem = problem_for(sample, TILES, Variant(F16, options=options))
    check(TILES, pattern := sample.build(table), problem)
    assert formats(pattern) == {kind}


@on_gpu
@pytest.mark.parametrize("options", ["", EVERY_OPTION], ids=["plain", "options"])
@pytest.mark.parametrize("name", LARGER)
def test_gather_plans_from_the_shapes(name, options):
    sample = LARGER[name][0]
    table, problem = problem_for(sample, GATHER, Variant(F32, options=options))
    check(GATHER, sample.build(table), problem)


@fused
@pytest.mark.parametrize("fill", ["every slot a new key", "one key for all", "nothing"])
def test_the_bounds_hold_for_extreme_tables(target, fill):
    """Distinct keys make the most tiles, and one key makes the longest line of the transpose."""
    rows, picks = (70, 30) if fill == "every slot a new key" else (2200, 1)
    sample = Sample("top_k", (1, 1), rows, 2100, picks)
    table = torch.arange(rows * picks).view(picks, rows).T[None, None]
    table = {"every slot a new key": table, "one key for all": table * 0, "nothing": table * 0 - 1}[fill]
    problem = target.problem(sample.mask(table).to(torch.int8), heads=2)
    check(target, sample.build(table.to(target.device)), problem)


@fused
@pytest.mark.parametrize("name", ["top_k", "large blocks", "small blocks", "ranges", "few rows", "pages"])
def test_a_new_table_never_waits_and_gets_its_own_result(target, name):
    sample = LARGER[name][0]
    for _ in range(2):
        table, problem = problem_for(sample, target, Variant(target.dtype, options="masks"))
        with waits() as found:
            results = step(target, on(problem, sample.build(table)))
        assert not found
        torch.testing.assert_close(results, step(target, problem), rtol=4e-3, atol=4e-3)
        assert all(map(torch.equal, results, step(target, on(problem, sample.build(table)))))


def other_operators(sample, table, query, key):
    pattern = sample.build(table).without_self_loops().with_self_loops()
    values = attention_weights(query, key, pattern, is_causal=True) + sddmm(query, key, pattern)
    values = pattern.align(pattern.unalign(values)) if sample.builder == "top_k" else values
    return values.detach(), *torch.autograd.grad(values.square().sum(), (query, key))


@pytest.mark.parametrize("name", SMALL)
def test_the_other_operators(device, name):
    sample = SMALL[name]._replace(keys=37)
    table, query, key = sample.table(device), torch.randn(2, 4, 37, 5), torch.randn(2, 2, 37, 5)
    query, key = (t.to(device, torch.float64).requires_grad_() for t in (query, key))
    pattern = sample.build(table).with_self_loops()
    with waits() as found:
        other_operators(sample, table, query, key)
        results = attention_weights(query, key, pattern), sddmm(query, key, pattern)
    assert not found

    scores = query @ key.repeat_interleave(2, 1).mT
    expected = attention(query, key, key, pattern)[2], pattern.gather(scores)
    grads = [torch.randn_like(each) for each in expected]
    found, exact = ((each, torch.autograd.grad(each, (query, key), grads)) for each in (results, expected))
    torch.testing.assert_close(found, exact)


@fused
@pytest.mark.parametrize("name", ["top_k", "large blocks", "ranges", "few rows"])
def test_a_replay_reads_the_new_table(target, name):
    sample = LARGER[name][0]
    table, problem = problem_for(sample, target)
    step(target, on(problem, sample.build(table)))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step(target, on(problem, pattern := sample.build(table)))
    for _ in range(3):
        table.copy_(sample.table())
        graph.replay()
        expected = Pattern.from_dense(sample.mask(table).to(CUDA))
        torch.testing.assert_close(captured, step(target, on(problem, expected)), rtol=4e-3, atol=4e-3)
        assert all(map(torch.equal, captured, step(target, on(problem, pattern))))
        assert pattern.nnz == expected.nnz


@on_gpu
@pytest.mark.parametrize("name", SMALL)
def test_a_replay_of_the_other_operators(name):
    sample = SMALL[name]._replace(keys=37)
    arguments = sample, sample.table(CUDA), *torch.randn(2, 2, 2, 37, 8, device=CUDA).unbind()
    for leaf in arguments[2:]:
        leaf.requires_grad_()
    other_operators(*arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = other_operators(*arguments)
    arguments[1].copy_(sample.table())
    graph.replay()
    torch.testing.assert_close(captured, other_operators(*arguments))


@fused
def test_what_a_capture_plans_belongs_to_its_graph(target):
    sample = LARGER["large blocks"][0]
    table, problem = problem_for(sample, target)
    expected, problem = step(target, on(problem, sample.build(table))), on(problem, sample.build(table))
    first, second = torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()
    with torch.cuda.graph(first):
        step(target, problem)
    with torch.cuda.graph(second):
        captured = step(target, problem)
    second.replay()
    assert all(map(torch.equal, captured, expected)) and all(map(torch.equal, step(target, problem), expected))


@on_gpu
@pytest.mark.parametrize("ask", [lambda p: p.nnz, repr, lambda p: p | p, Pattern.transpose, Pattern.to_dense])
def test_what_must_wait_raises_during_a_capture(ask):
    pattern = SMALL["blocks"].build(SMALL["blocks"].table(CUDA))
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="check=False.*captured"):
        torch.zeros(1, device=CUDA)
        ask(pattern)


@on_gpu
@pytest.mark.tiles
@pytest.mark.parametrize(
    "sample, rows, engine",
    [
        (Sample("blocks", (1, 2), 8192, 8192, 8, 128, 128), 8192, "tile"),
        (Sample("ranges", (1, 1), 8192, 8192, 1), 8192, "tile"),
        (Sample("top_k", (1, 2), 8192, 65_536, 16), 8192, "gather"),
        (Sample("ranges", (2, 1), 1, 200_000, 500, width=16), 1, "gather"),
    ],
    ids=["blocks", "long ranges", "thin top_k", "pages"],
)
def test_the_choice_goes_by_the_shapes(sample, rows, engine):
    query, key = torch.empty(2, 8, rows, 64, dtype=BF16, device=CUDA), torch.empty(1, 2, 1, 64, dtype=BF16, device=CUDA)
    key = key.expand(-1, -1, sample.keys, -1)
    with waits() as found:
        explanation = explain(query, key, key, sample.build(torch.zeros_like(sample.table(), device=CUDA)))
    assert explanation.engine == engine and "at most" in explanation.pattern and not found


@on_gpu
@pytest.mark.tiles
class TestRowsThatPickWholeTiles:
    """With many packed heads, the key pass finds all three gradients."""

    SAMPLE = Sample("blocks", (1, 2), 150, 2500, 1, width=64)

    @pytest.mark.parametrize(
        "variant, heads, kv_heads",
        [(Variant(BF16, 128, 128), 32, 2), (Variant(F16, options="masks"), 16, 2), (Variant(F16, 24, 40), 128, 1)],
        ids=["16 heads", "8 heads", "twice 32 heads"],
    )
    def test_values(self, monkeypatch, variant, heads, kv_heads):
        monkeypatch.setattr("csr_attention.engines.fused.tile.lister.CHUNK_ROWS", 1)
        monkeypatch.setattr("csr_attention.engines.fused.tile.lister.SHORTEST_LIST", 1)
        monkeypatch.setattr("csr_attention.engines.fused.tile.lister.LONGEST_PIECE", 2)
        sample = self.SAMPLE._replace(rows=150 if heads < 128 else 100)
        table, problem = problem_for(sample, TILES, variant, heads=heads, kv_heads=kv_heads)
        if "is_causal" in problem.arguments:
            problem = problem.having(query_start=1200, attn_mask=None)
        check(TILES, pattern := sample.build(table), problem)
        assert formats(pattern) == {MarkedPlan, ListedPlan}

    def test_a_checked_table_takes_the_same_way(self):
        table = self.SAMPLE.table(CUDA, hostile=False)
        problem = TILES.problem(self.SAMPLE.mask(table).to(torch.int8), batch=2, heads=32, kv_heads=2)
        check(TILES, pattern := self.SAMPLE.build(table, check=True), problem)
        assert ListedPlan in formats(pattern)

    def test_deterministic_mode_does_not(self, deterministic):
        table, problem = problem_for(self.SAMPLE, TILES, heads=16, kv_heads=2)
        check(TILES, pattern := self.SAMPLE.build(table), problem)
        assert formats(pattern) == {MarkedPlan}

    @pytest.mark.parametrize("where", ["query", "key", "value", "huge query"])
    def test_a_nan_or_a_huge_score_reaches_just_what_it_should(self, where):
        table, problem = problem_for(self.SAMPLE, TILES, Variant(F16, options="masks"), heads=16, kv_heads=2)
        problem = problem.having(query_start=2400, attn_mask=None)
        if where == "huge query":
            problem.arguments["query"][0, 3, ::9] *= 3000
        else:
            problem.arguments[where][0, 1, ::97] = torch.nan
        found, expected = TILES.run(on(problem, pattern := self.SAMPLE.build(table))), GATHER.run(problem)
        assert ListedPlan in formats(pattern) and not expected["dquery"][0, 8:].isnan().all()
        if where == "huge query":  # whose own gradients with the keys are all rounding
            del found["dkey"], expected["dkey"]
        torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-2, equal_nan=True)


@on_gpu
@pytest.mark.tiles
@pytest.mark.parametrize(
    "build",
    [lambda: patterns.documents([900, 3, 850], causal=True, device=CUDA), lambda: patterns.causal(1753, device=CUDA)],
)
def test_a_new_band_never_waits(build):
    query, key, value = (torch.randn(1, 2, 1753, 32, dtype=F16, device=CUDA, requires_grad=True) for _ in range(3))
    with waits() as found:
        sparse_attention(query, key, value, build(), engine="tile").sum().backward()
    assert not found and key.grad.isfinite().all()
