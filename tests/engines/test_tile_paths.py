"""Ways of launching the tile kernels that small problems may miss. Each test also checks that its way was taken."""

import operator
from typing import NamedTuple

import pytest
import torch
from problems import BF16, F16, F64, SCORE_OPTIONS, Target, Variant, make_counts, make_problem
from reference import assert_agrees, attention, differentiate

from csr_attention import Pattern, patterns
from csr_attention.engines.fused.tile import launches as launcher
from csr_attention.engines.fused.tile.plan import TILE, Geometry, Plan
from csr_attention.engines.fused.variants import Pass
from csr_attention.runtime import gpus, launch, tensor_maps

pytestmark = [pytest.mark.gpu, pytest.mark.tiles]

TARGET = Target("cuda", "tile")
on_hopper = pytest.mark.hopper


class Launch(NamedTuple):
    which: Pass
    scatter: bool
    plan: Plan
    tasks: int  # before the tail is cut
    workers: int
    tail: int
    tail_splits: int


@pytest.fixture
def launches(monkeypatch, declared_afresh):
    """The last launch of each pass that was added to a recipe."""
    found, tails, add_pass, find_tail = [], [], launcher.add_pass, launcher._tail

    def watched_tail(*args):
        tails.append((*args, *find_tail(*args)))
        return tails[-1][-2:]

    def watched_pass(job, which, plan, *args, scatter=False):
        add_pass(job, which, plan, *args, scatter=scatter)
        found[:] = [each for each in found if each.which < which]
        found.append(Launch(which, scatter, plan, *tails.pop()[1:]))

    monkeypatch.setattr(launcher, "_tail", watched_tail)
    monkeypatch.setattr(launcher, "add_pass", watched_pass)
    return found


@pytest.fixture
def use_multiprocessors(monkeypatch, declared_afresh):
    """Launches on only some of the GPU, so that a small problem takes several rounds. None means all of it."""

    def use(count):
        if count is not None:
            part = gpus.describe(torch.device("cuda", 0))._replace(multiprocessors=count)
            monkeypatch.setattr(gpus, "describe", lambda device: part)

    return use


def scattered(rows, keys, density):
    return (torch.rand(1, 1, rows, keys) < density).to(torch.int8)


def check_with_nan(problem, counts, where, rows):
    """With NaN in these rows of the last head, just what depends on them is NaN, and the rest is as exact as ever."""
    query, grad_out = problem.arguments["query"].clone(), problem.grad_out.clone()
    {"query": query, "grad_out": grad_out}[where][0, -1, rows] = torch.nan
    found = TARGET.run(problem.having(query=query)._replace(grad_out=grad_out))
    exact, plain = (differentiate(attention, *problem, dtype=dtype) for dtype in (F64, None))

    keys = counts[0, 0, rows].any(0).nonzero()[:, 0]
    assert 0 < len(keys) < 0.7 * counts.shape[3]
    forward_rows = rows if where == "query" else []
    for name, lines in {"out": forward_rows, "dquery": rows, "dkey": keys, "dvalue": keys}.items():
        spoiled = torch.zeros_like(found[name], dtype=torch.bool)
        spoiled[0, -1, lines] = True
        assert torch.equal(found[name].isnan(), spoiled), name
        ours, theirs = ((t[name] - exact[name])[~spoiled].abs().max() for t in (found, plain))
        assert ours <= 2 * theirs + torch.finfo(query.dtype).eps / 2 * max(exact[name].abs().max(), 1), name


@pytest.mark.parametrize("nan", [None, "query", "grad_out"])
@pytest.mark.parametrize(
    "size, density, bands, multiprocessors",
    [(1590, 0.02, 1, 3), (1590, 0.02, 1, None), (1000, 0.9, 3, 4), (1000, 0.9, 3, None)],
    ids=["short-last-round", "short-only-round", "tall-last-round", "tall-only-round"],
)
@on_hopper
def test_the_last_tasks_are_cut(launches, use_multiprocessors, size, density, bands, multiprocessors, nan):
    use_multiprocessors(multiprocessors)
    counts, rows = scattered(size, size, density), torch.arange(5, size, 50)
    counts[:, :, rows] = scattered(len(rows), size, 0.02)
    problem = TARGET.problem(counts, heads=3)
    if nan:
        check_with_nan(problem, counts, nan, rows)
    else:
        TARGET.check(problem)
    assert [(each.which, each.plan.bands) for each in launches] == [(which, bands) for which in Pass]
    for each in launches:
        assert each.tail > 0 and each.tail_splits > 1 and (each.tail < each.tasks) == (multiprocessors is not None)


def test_the_last_tasks_are_cut_on_any_gpu(launches):
    TARGET.check(TARGET.problem(scattered(1000, 1000, 0.9), heads=3))
    assert len(launches) == 3 and all(each.tail > 0 and each.tail_splits > 1 for each in launches)


@pytest.mark.parametrize("rows", ["forwards", "backwards"])
@on_hopper
def test_bands_of_tall_windows_skip_tiles(launches, rows):
    counts = make_counts("causal", 2112, 2112)
    counts = counts if rows == "forwards" else counts.flip(2, 3)
    counts[:, :, 1024:1088], counts[..., 1024:1088] = 0, 0  # a band with nothing at all
    TARGET.check(TARGET.problem(counts, heads=2))
    assert [each.which for each in launches] == list(Pass)
    for each in launches:
        plan = each.plan
        assert plan.bands > 1 and plan.work.split_count > 0
        is_idle = ~plan.bits[: plan.first_tiles[-1]].view(-1, plan.bands, TILE).any(2)
        first, end = plan.first_tiles[:-1], plan.first_tiles[1:]
        assert is_idle[first].any() and is_idle[end - 1].any()


@pytest.mark.parametrize(
    "name, options, bands",
    [("causal", "", [3, 3, 2]), ("blocks", "", [2, 2, 2]), ("causal", SCORE_OPTIONS, [2, 2, 2])],
    ids=["causal", "blocks", "options"],
)
@on_hopper
def test_wide_heads_in_tall_windows(launches, use_multiprocessors, name, options, bands):
    use_multiprocessors(5)
    blocks = torch.eye(9, dtype=torch.int8).kron(torch.ones(128, 128, dtype=torch.int8))[None, None]
    counts = blocks if name == "blocks" else make_counts(name, 1150, 1150)
    TARGET.check(make_problem(Variant(BF16, 128, 128, options), counts, TARGET.device, heads=2))
    assert [each.plan.bands for each in launches] == bands


@pytest.mark.parametrize("dim, options, nan", [(80, "", None), (128, "masks", None), (128, "", "query")])
@on_hopper
def test_two_bands_finish_a_tile_before_they_skip_one(launches, use_multiprocessors, monkeypatch, dim, options, nan):
    """Their forward leaves each tile's last products running."""
    use_multiprocessors(3)
    monkeypatch.setattr(Geometry, "tallest", lambda *_: 2)
    counts = make_counts("causal", 1150, 1150)
    problem = make_problem(Variant(BF16, dim, dim, options), counts, TARGET.device, heads=2)
    if nan:
        check_with_nan(problem, counts, nan, torch.tensor([5, 700]))
    else:
        TARGET.check(problem)
    plan = launches[0].plan
    assert plan.bands == 2 and (~plan.bits[: plan.first_tiles[-1]].view(-1, 2, TILE).any(2)).any()


@pytest.fixture
def maps(monkeypatch, declared_afresh):
    """Every tensor map that is asked for."""
    found, encode = [], tensor_maps.tensor_map
    monkeypatch.setattr(tensor_maps, "tensor_map", lambda *args: found.append(encode(*args)) or found[-1])
    return found


def runs_and_holes():
    """Most of a tall window's columns are consecutive, from any start."""
    counts = scattered(570, 570, 0.9)
    counts[..., [3, 100, 101, 290]], counts[:, :, [50, 333]] = 0, 0
    return counts


@pytest.mark.parametrize("layout", ["contiguous", "packed", "shared by the batch"])
@pytest.mark.parametrize(
    "variant", [Variant(F16), Variant(F16, 17, 17), Variant(BF16, 64, 64), Variant(BF16, 72, 24)], ids=str
)
@on_hopper
def test_tma_fetches_runs_of_lines(maps, variant, layout):
    problem = make_problem(variant, runs_and_holes(), TARGET.device, batch=2, heads=6, kv_heads=2)
    if layout == "shared by the batch":
        problem = problem.having(key=problem.arguments["key"][:1], value=problem.arguments["value"][:1])
    TARGET.check(problem.laid_out(lambda: layout))
    assert len(maps) >= 6 and all(maps)


@on_hopper
def test_tall_windows_without_tma(launches, monkeypatch):
    monkeypatch.setattr(tensor_maps, "tensor_map", lambda *args: None)
    TARGET.check(TARGET.problem(runs_and_holes(), heads=2))
    assert [each.plan.bands for each in launches] == [3, 3, 3]


@pytest.mark.parametrize("name, bands", [("hubs", 1), ("causal", 3)])
@on_hopper
def test_more_tasks_than_pipelines(launches, use_multiprocessors, name, bands):
    use_multiprocessors(2)
    problem = TARGET.problem(make_counts(name, 1500, 1500), heads=3)
    TARGET.check(problem)
    assert len(launches) == 3
    assert all(
        each.tasks > 8 * each.workers and each.plan.bands == bands and each.plan.work.split_count for each in launches
    )
    first, second = TARGET.run(problem), TARGET.run(problem)  # whichever pipeline draws a task, the sums are the same
    assert all(torch.equal(first[name], second[name]) for name in first)


@on_hopper
def test_more_tasks_than_the_whole_gpu_has_pipelines(launches):
    TARGET.check(TARGET.problem(make_counts("gaps", 1500, 1500), batch=6, heads=8))
    assert len(launches) == 3 and all(each.tasks > 2 * each.workers for each in launches)


def assert_scattered(launches, pack):
    found = [(each.which, each.scatter, TILE // each.plan.height) for each in launches]
    assert found == [(Pass.FORWARD, False, pack), (Pass.QUERY, True, pack)]


@pytest.mark.parametrize("nan", [None, "query", "grad_out"])
def test_the_scatter_backward(launches, nan):
    counts = scattered(150, 3000, 0.015)
    counts[:, :, 8:12], counts[:, :, 77] = 0, scattered(1, 3000, 0.5)[:, :, 0]  # an empty window, and one that is cut
    problem = make_problem(Variant(BF16, 128, 128), counts, TARGET.device, heads=32, kv_heads=2)
    if nan:
        check_with_nan(problem, counts, nan, [1, 77, 149])
    else:
        TARGET.check(problem)
    assert_scattered(launches, 16)
    assert launches[1].plan.work.split_count > 0


def test_the_scatter_backward_ignores_nan_in_a_masked_key(launches):
    counts, visible = scattered(150, 3000, 0.01), torch.rand(2, 3000, device=TARGET.device) < 0.97
    problem = TARGET.problem(counts, batch=2, heads=8, kv_heads=1).having(key_padding_mask=visible)

    def attend(key, value, **arguments):
        poison = torch.where(visible, 0, torch.nan)[:, None, :, None].to(key.dtype)
        return TARGET.attend_with_lse(key=key + poison, value=value + poison, **arguments)

    assert_agrees(attend, *problem)
    assert_scattered(launches, 8)


@pytest.mark.parametrize("multiprocessors", [3, None])
@on_hopper
def test_the_scatter_backward_keeps_pace_beyond_the_cache(launches, use_multiprocessors, monkeypatch, multiprocessors):
    cleared, clear = [], launcher.cleared_scratch
    monkeypatch.setattr(launcher, "cleared_scratch", lambda *args: cleared.append(args) or clear(*args))
    monkeypatch.setattr(launcher, "UNPACED_SHARE", 0)
    use_multiprocessors(multiprocessors)
    counts = (torch.rand(1, 1, 80, 3000).argsort(-1) < 100).to(torch.int8)
    TARGET.check(make_problem(Variant(BF16, 128, 128), counts, TARGET.device, heads=16, kv_heads=1))
    assert_scattered(launches, 16)
    assert cleared


def test_more_keys_than_one_sweep_of_the_planner(launches):
    keys = 300_000
    pattern = patterns.top_k(torch.randint(keys, (200, 100), device=TARGET.device), keys)
    query, key, value, grad_out = (torch.randn(1, 2, n, 32).to(TARGET.device, F16) for n in (200, keys, keys, 200))
    arguments = {"query": query, "key": key, "value": value, "offset": pattern}
    found = differentiate(TARGET.attend_with_lse, arguments, grad_out)
    exact = differentiate(TARGET._replace(engine="staged").attend_with_lse, arguments, grad_out, dtype=F64)
    for name, expected in exact.items():
        error, eps = found[name] - expected, torch.finfo(F16).eps
        assert error.norm() <= eps * expected.norm() and error.abs().max() <= 2 * eps * expected.abs().max(), name
    assert len(launches) == 3 and launches[0].plan.columns.max() > 2 * 131_072


def test_one_recipe_for_each_layout_serves_other_numbers_and_addresses(launches):
    counts = make_counts("band", 300, 300)
    pattern, made = Pattern.from_dense(counts).to(TARGET.device), []
    for scale, query_start, dropout_p, layout in [
        (0.2, 0, 0.5, "contiguous"),
        (0.05, 40, 0.5, "contiguous"),
        (0.2, -30, 0.75, "contiguous"),
        (0.3, 7, 0.1, "misaligned"),
        (0.1, 9, 0.3, "misaligned"),
    ]:
        problem = TARGET.problem(counts, SCORE_OPTIONS, heads=2)
        problem = problem.having(bias=problem.arguments["bias"].float(), offset=pattern, columns=None)
        problem = problem.having(scale=scale, query_start=query_start, dropout_p=dropout_p)
        problem = problem.laid_out(lambda layout=layout: layout)
        assert (problem.arguments["query"].data_ptr() % 16 != 0) == (layout == "misaligned")
        seen = launches[:]
        TARGET.check(problem)
        made.append(len(seen) < 3 or any(map(operator.is_not, seen, launches)))
    assert made == [True, False, False, True, False]


@pytest.mark.parametrize("engine", ["tile", "gather", "staged"])
def test_new_lengths_and_entry_counts_compile_nothing(monkeypatch, engine):
    target = TARGET._replace(engine=engine)

    def check(size, width, **sizes):
        counts = patterns.window(size, width, width).to_dense().to(torch.int8)
        target.check(make_problem(Variant(F16), counts, target.device, **sizes))

    check(300, 20)
    monkeypatch.setattr(launch, "compiled_file", lambda *args: pytest.fail(f"asked for another kernel: {args}"))
    check(129, 9, heads=3)
    check(1025, 31, batch=2, spare=5)
