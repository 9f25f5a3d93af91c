"""A new pattern waits once, for its check, whatever came before it and whatever call it serves."""

import functools
import itertools
from unittest import mock

import pytest
import torch
from problems import Target, make_counts, to_csr
from steps import waits

from csr_attention import Pattern, explain, patterns, sparse_attention
from csr_attention.engines.fused.gather import transposes
from csr_attention.engines.fused.tile import condenser, drafts, engine
from csr_attention.engines.fused.tile.plan import Geometry
from csr_attention.pattern import head_start
from csr_attention.runtime.cache import Cache

pytestmark = [pytest.mark.gpu, pytest.mark.tiles]

CUDA = "cuda"
N, SLOTS = 700, 1 << 17
USUAL = Geometry(pack=1, tall_bands=3)
LAYOUTS = ("band", "hubs", "dilated", "shuffled", "shuffled keys", "ragged", "repeats")

assert_same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


def indices(name, *, shuffle=False):
    """All of one size."""
    counts = make_counts("band" if name == "shuffled keys" else name, N, N)
    offset, columns = to_csr(counts[..., torch.randperm(N)] if name == "shuffled keys" else counts, shuffle=shuffle)
    return offset.to(CUDA), torch.nn.functional.pad(columns, (0, SLOTS - columns.shape[2])).to(CUDA)


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    def forget():
        monkeypatch.setattr(head_start, "_precedents", Cache(head_start.SIZE_CLASSES_KEPT))

    forget()
    return forget


def plans_of(pattern, geometry=USUAL):
    if condenser.refusal(pattern, geometry):
        return []
    return [condenser.forward_plan(pattern, geometry), condenser.transposed_plan(pattern, geometry)]


def contents(plans):
    """All that kernels get to see."""
    found = []
    for plan in plans:
        tiles = plan.first_tiles[-1]
        found += plan.lines, plan.first_tiles, plan.columns[:tiles], plan.bits[:tiles], plan.bands, plan.ascends
        found += plan.work.pieces, *plan.work[2:]
    return found


@pytest.mark.parametrize("shuffle", [False, True], ids=["sorted", "unsorted"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_the_check_is_the_only_wait_for_plans_of_any_geometry(name, shuffle):
    csr = indices(name, shuffle=shuffle)
    with waits() as found:
        pattern = Pattern(*csr)
        plans = [plans_of(pattern, Geometry(pack, 3, 2)) for pack in (1, 2, 16, 64)]
    assert len(found) == 1 and all(plans) == (name != "repeats")


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_pattern_that_was_moved_here_waits_once_and_gets_the_same_plans(name):
    csr = indices(name)
    moved = Pattern(*(t.cpu() for t in csr)).to(CUDA)
    with waits() as found:
        plans = plans_of(moved)
    assert len(found) == 1
    assert_same(contents(plans), contents(plans_of(Pattern(*csr))))


@pytest.mark.parametrize("is_drafted", [False, True], ids=["written", "drafted"])
@pytest.mark.parametrize("name", ["band", "shuffled", "shuffled keys"])
def test_plans_that_a_capture_asked_for_serve_replays_and_eager_calls(forget, name, is_drafted):
    expected = contents(plans_of(Pattern(*(csr := indices(name)))))
    if not is_drafted:
        forget()
    assert has_head_start(pattern := Pattern(*csr)) == is_drafted
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = plans_of(pattern)
    assert_same(contents(plans_of(pattern)), expected)
    graph.replay()
    assert_same(contents(captured), expected)


def test_bad_indices_are_surveyed_and_drafted_safely_and_named():
    offset, columns = indices("shuffled")
    plans_of(Pattern(offset, columns))
    zigzag = torch.arange(N + 1, device=CUDA) % 2 * (2**31 - 1)
    with pytest.raises(ValueError, match="offset must never decrease"):
        Pattern(zigzag.int().view(1, 1, -1), columns)
    with pytest.raises(ValueError, match=r"columns\[0, 0, 0\] is -\d+"):
        Pattern(offset, -1 - columns)


@pytest.mark.parametrize(("name", "row_bytes"), [("band", 0), ("shuffled", 8)])
def test_a_survey_keeps_nothing_but_an_order_that_helps(name, row_bytes):
    pattern = Pattern(*indices(name))
    assert pattern.nbytes == pattern.offset.nbytes + pattern.columns.nbytes + row_bytes * N


def has_head_start(pattern):
    return head_start._HeadStart in pattern.store


def late_launches(pattern, geometry=USUAL):
    """How many of its plans no draft served, and what they all hold."""
    with mock.patch.object(drafts, "_launch", wraps=drafts._launch) as launch:
        found = contents(plans_of(pattern, geometry))
    return launch.call_count, found


@pytest.mark.parametrize("geometry", [Geometry(1, 3, 2), Geometry(16, 3)], ids=["plain", "packed"])
@pytest.mark.parametrize("name", LAYOUTS[:-1])
def test_drafts_by_a_right_precedent_are_the_plans(name, geometry):
    csr = indices(name, shuffle=name == "hubs")
    (first, expected), (second, found) = (late_launches(Pattern(*csr), geometry) for _ in range(2))
    assert (first, second) == (2, 0)
    assert_same(found, expected)


def test_a_wrong_precedent_costs_no_wait_and_changes_no_plan(forget):
    csrs = [indices(name) for name in LAYOUTS]
    expected = [forget() or contents(plans_of(Pattern(*csr))) for csr in csrs]
    for earlier, place in itertools.permutations(range(len(csrs)), 2):
        plans_of(Pattern(*csrs[earlier]))
        with waits() as found:
            plans = plans_of(Pattern(*csrs[place]))
        assert len(found) == 1
        assert_same(contents(plans), expected[place])


@pytest.mark.parametrize(
    ("factors", "late"),
    [((0.3, 1), 2), ((1, 0.3), 1), ((9, 1), 2), ((1, 9), 1), ((1.2, 0.9), 0)],
    ids=["too few rows", "too few keys", "too many rows", "too many keys", "near enough"],
)
def test_a_draft_with_too_little_room_or_far_too_much_is_written_again(factors, late):
    window = patterns.window(3000, 50, 50).to(CUDA)
    _, expected = late_launches(pattern := Pattern(window.offset, window.columns), geometry := Geometry(1, 1))
    requests, items = head_start._precedents.find(pattern.size_class).begin.args
    requests = tuple(each._replace(room=int(factor * each.room)) for each, factor in zip(requests, factors))
    head_start.set_precedent(pattern.size_class, "tile", functools.partial(drafts._draft, requests, items))
    launches, found = late_launches(Pattern(window.offset, window.columns), geometry)
    assert launches == late
    assert_same(found, expected)


def test_a_precedent_lapses_if_no_pattern_renews_it():
    plans_of(Pattern(*(csr := indices("band"))))
    found = [has_head_start(Pattern(*csr)) for _ in range(head_start.PATIENCE + 1)]
    assert found == [True] * head_start.PATIENCE + [False]


@pytest.mark.parametrize("name", ["auto", "staged"])
def test_a_pattern_that_goes_to_another_engine_keeps_no_drafts(monkeypatch, name):
    monkeypatch.setattr(engine, "QUICK_SECONDS", 0)
    offset, operand = torch.arange(4097, device=CUDA) * 4, torch.empty(1, 8, 4096, 64, device=CUDA, dtype=torch.half)
    plans_of(Pattern(*(csr := (offset, (torch.randint(1024, (4096, 4)) * 4 + torch.arange(4)).flatten().to(CUDA)))))
    pattern = Pattern(*csr)
    bare, early = pattern.offset.nbytes + pattern.columns.nbytes, pattern.nbytes
    assert explain(operand, operand, operand, pattern, engine=name).engine != "tile"
    assert early > pattern.nbytes == bare and not has_head_start(Pattern(*csr))


def test_a_pattern_on_the_way_to_another_gets_no_drafts():
    for _ in range(2):
        assert not has_head_start(first := Pattern(*indices("band")))
        assert plans_of(first.with_self_loops())


@pytest.mark.parametrize("options", ["", "bias"])
def test_gather_transposes_at_once_while_that_pays(monkeypatch, options):
    monkeypatch.setattr(transposes, "FEWEST_EARLY", 0)
    target = Target(CUDA, "gather")
    problem = target.problem(make_counts("ragged", 90, 90), options, heads=2)
    for has_precedent in (False, True, True):
        pattern = Pattern(problem.arguments["offset"], problem.arguments["columns"])
        assert has_head_start(pattern) == has_precedent
        target.check(problem.having(offset=pattern, columns=None))


@pytest.mark.parametrize(("name", "options"), [("tile", ""), ("gather", "bias")], ids=["unused", "without order"])
def test_a_pattern_keeps_no_transpose_that_was_made_in_vain(monkeypatch, forget, name, options):
    monkeypatch.setattr(transposes, "FEWEST_EARLY", 0)
    target = Target(CUDA, name)
    problem = target.problem(make_counts("ragged", 90, 90), options, heads=2)
    csr, sizes = (problem.arguments["offset"], problem.arguments["columns"]), []
    for has_precedent in (False, True):
        pattern = Pattern(*csr)
        assert has_head_start(pattern) == has_precedent
        target.check(problem.having(offset=pattern, columns=None))
        sizes.append(pattern.nbytes)
        forget()
        transposes.transpose_of(Pattern(*csr), False)
    assert sizes[0] == sizes[1]


def test_an_early_transpose_that_a_capture_took_serves_replays_and_eager_calls(monkeypatch):
    monkeypatch.setattr(transposes, "FEWEST_EARLY", 0)
    csr = [t.to(CUDA) for t in to_csr(make_counts("band", N, N))]
    expected = transposes.transpose_of(Pattern(*csr), True)
    pattern = Pattern(*csr)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = [t.clone() for t in transposes.transpose_of(pattern, True)]
    assert_same(transposes.transpose_of(pattern, True), expected)
    del pattern
    graph.replay()
    assert_same(replayed, expected)


def test_an_early_transpose_of_bad_indices_changes_neither_the_error_nor_the_waits(monkeypatch):
    monkeypatch.setattr(transposes, "FEWEST_EARLY", 0)
    offset, columns = indices("ragged")
    zigzag = (torch.arange(N + 1, device=CUDA) % 2 * (2**31 - 1)).view(1, 1, -1)
    for csr, message in [((zigzag, columns), "must never decrease"), ((offset, columns + N), "there are 700 keys")]:
        transposes.transpose_of(Pattern(offset, columns), True)
        with pytest.raises(ValueError, match=message):
            Pattern(*csr)
    with waits() as found:
        assert has_head_start(Pattern(offset, columns))
    assert len(found) == 1


def as_csr(table):
    return torch.arange(len(table) + 1, device=table.device) * table.shape[1], table.flatten()


def as_edges(table):
    return torch.stack([table.flatten(), torch.arange(table.numel(), device=table.device) // table.shape[1]])


def as_matrix(table):
    values = table.new_ones(table.numel())
    return torch.sparse_csr_tensor(*as_csr(table), values, (len(table),) * 2, check_invariants=False)


MAKERS = {
    "raw": as_csr,
    "pattern": lambda table: [Pattern(*as_csr(table))],
    "top_k": lambda table: [patterns.top_k(table)],
    "edges": lambda table: [Pattern.from_edge_index(as_edges(table), len(table))],
    "matrix": lambda table: [Pattern.from_sparse(as_matrix(table))],
    "moved": lambda table: [Pattern(*as_csr(table)).pin_memory().to(CUDA, non_blocking=True)],
}


def waits_of_step(kind, rows, per_row, expected_engine, **options):
    """On rows that pick unsorted keys from a band."""
    table = (torch.arange(rows)[:, None] + torch.rand(rows, 300).argsort()[:, :per_row]) % rows
    table = table if kind == "moved" else table.to(CUDA)
    qkv = [torch.randn(1, 16, rows, 64, device=CUDA, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    with waits() as found:
        given = MAKERS[kind](table)
        torch.autograd.grad(sparse_attention(*qkv, *given, **options).sum(), qkv)
    assert explain(*qkv, *given, **options).engine == expected_engine
    return found


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("kind", MAKERS)
def test_a_step_on_a_new_pattern_waits_once(kind):
    sizes = [(3996, 200, "tile"), (9000, 1, "gather"), (12_000, 290, "tile")]
    steps = [waits_of_step(kind, *each) for each in sizes]
    assert list(map(len, steps)) == [1, 1, 1], steps


@pytest.mark.parametrize("kind", ["raw", "top_k"], ids=["unsorted", "sorted"])
def test_a_bias_on_tile_waits_for_nothing_but_the_check(kind):
    bias = torch.randn(1, 16, 900 * 100, device=CUDA)
    assert len(waits_of_step(kind, 900, 100, "tile", bias=bias, engine="tile")) == 1


@pytest.mark.parametrize("kind", ["raw", "top_k", "edges"])
def test_dropout_on_gather_waits_for_nothing_but_the_check(kind):
    assert len(waits_of_step(kind, 3900, 10, "gather", dropout_p=0.1, engine="gather")) == 1


@pytest.mark.parametrize("per_row", [40, 120], ids=["few", "many"])
def test_bad_edges_are_surveyed_and_drafted_safely_and_named(per_row):
    edge_index = as_edges((torch.arange(N)[:, None] + torch.arange(per_row)).to(CUDA) % N)
    for end, stray in [(0, -1), (0, N), (1, -(2**40)), (1, 2**62)]:
        plans_of(Pattern.from_edge_index(edge_index, N))
        broken = edge_index.clone()
        broken[end, ::7] = stray
        with pytest.raises(ValueError, match=rf"edge_index\[{end}\] .* holds {stray},"):
            Pattern.from_edge_index(broken, N)
