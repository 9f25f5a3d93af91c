"""A new pattern that is planned during its check waits once, and gets the very plans that it would have got later."""

import functools

import pytest
import torch
from problems import Target, make_counts, to_csr
from steps import waits

from csr_attention import Pattern, explain, patterns, sparse_attention
from csr_attention.engines.fused.gather import transposes
from csr_attention.engines.fused.tile import condenser, cuts, drafter, engine, precedents, sources
from csr_attention.engines.fused.tile.plan import Geometry
from csr_attention.pattern.head_start import Precedents
from csr_attention.pattern.storage.readback import PAGE, Readback

pytestmark = [pytest.mark.gpu, pytest.mark.tiles]

CUDA = "cuda"
N, SLOTS = 700, 1 << 17
USUAL = Geometry(pack=1, tall_bands=3)


def indices(name, *, shuffle=False):
    """All of one size class."""
    counts = make_counts("band" if name == "shuffled keys" else name, N, N)
    offset, columns = to_csr(counts[..., torch.randperm(N)] if name == "shuffled keys" else counts, shuffle=shuffle)
    return offset.to(CUDA), torch.nn.functional.pad(columns, (0, SLOTS - columns.shape[2])).to(CUDA)


def thick_indices():
    """Whose transposed plan is full."""
    return [t.to(CUDA) for t in to_csr((torch.rand(2, 12, 570, 570) < 0.3).long())]


@pytest.fixture(autouse=True)
def forget(monkeypatch):
    def forget():
        monkeypatch.setattr(precedents, "_precedents", Precedents(precedents.PATIENCE))

    forget()
    return forget


@pytest.fixture
def readings(monkeypatch):
    """Grows by one whenever numbers are fetched from the device."""
    found, fetch = [], Readback.fetch
    monkeypatch.setattr(Readback, "fetch", lambda *arguments: found.append(fetch(*arguments)))
    return found


def planned(csr, geometry=USUAL, *, is_moved=False):
    return plans_of(Pattern(*(t.cpu() for t in csr)).to(CUDA) if is_moved else Pattern(*csr), geometry)


def plans_of(pattern, geometry=USUAL):
    """All that kernels and the choice of engine get to see."""
    found = [condenser.tiling(pattern, geometry), condenser.unpacked_tiles(pattern, geometry)]
    if condenser.refusal(pattern, geometry):
        return found
    for plan in (condenser.forward_plan(pattern, geometry), condenser.transposed_plan(pattern, geometry)):
        pieces, siblings, piece_count, split_count, even_tiles = plan.work
        columns = plan.columns[: plan.first_tiles[-1]]
        found += plan.lines, plan.first_tiles, columns, plan.trimmed().bits, plan.bands, plan.ascends
        found += pieces[:piece_count], siblings[:split_count], even_tiles
    return found


assert_same = functools.partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.mark.parametrize("geometry", [Geometry(1, 3, 2), Geometry(16, 3)], ids=["plain", "packed"])
@pytest.mark.parametrize("name", ["band", "hubs", "dilated", "shuffled", "shuffled keys", "repeats"])
def test_a_precedent_saves_every_wait_but_the_checks(readings, name, geometry):
    csr = indices(name, shuffle=name in ("hubs", "repeats"))
    expected = planned(csr, geometry)
    assert len(readings) > 2
    readings.clear()
    assert_same(planned(csr, geometry), expected)
    assert len(readings) == 1


@pytest.mark.parametrize("is_moved", [False, True], ids=["checked here", "moved here"])
def test_a_wrong_precedent_changes_no_plan(forget, is_moved):
    """Each pattern follows one with another order, or with too few tiles, or too many."""
    csrs = [indices(name) for name in ("band", "hubs", "shuffled", "ragged", "shuffled keys", "repeats", "dilated")]
    expected = [forget() or planned(csr) for csr in csrs]
    for place in [*range(len(csrs)), *reversed(range(len(csrs))), 3, 0, 4]:
        assert_same(planned(csrs[place], is_moved=is_moved), expected[place])


@pytest.mark.parametrize("is_moved", [False, True], ids=["checked here", "moved here"])
def test_a_full_transposed_plan_is_made_early_and_never_read(forget, readings, is_moved):
    """A band of the same size class comes between, for which it is made in vain."""
    band = ((torch.arange(570)[:, None] - torch.arange(570)).abs() < 90).expand(2, 12, -1, -1).long()
    csrs = thick_indices(), [t.to(CUDA) for t in to_csr(band)]
    expected = [forget() or planned(csr, is_moved=is_moved) for csr in csrs]
    for place in (0, 1, 0):
        readings.clear()
        assert_same(planned(csrs[place], is_moved=is_moved), expected[place])
    assert len(readings) == 1
    if not is_moved:
        assert any(cut.is_full for cut in Pattern(*csrs[0]).derived(drafter.Drafter, None).drafts)


@pytest.mark.parametrize("together", [1, PAGE], ids=["one by one", "at once"])
def test_findings_that_outgrow_a_page_come_back_with_one_wait(readings, together):
    rows, sample = sources.rows_of(Pattern(*indices("band"))), (cuts.Cut("as given", 64),)
    readback, parts = Readback(rows.device), []
    readings.clear()
    for count in (1, *[together] * (PAGE // together), 1):
        address, own = readback.reserve(*[2] * count)
        cuts.launch(rows, {}, {}, [sample] * count, address)
        parts += own
    found = {tuple(reading()) for reading in parts}
    assert len(readings) == len(found) == 1 and min(*found) > 0


def expect_tiles(csr, factors):
    """Of the forward's plan, and of its transpose."""
    habits = precedents._precedents.follow(Pattern(*csr).size_class)._habits
    for cut, (asker, *rates) in habits.items():
        if isinstance(cut, cuts.Cut):
            habits[cut] = precedents._Habit(asker, *(rate * factors[cut.of is not None] for rate in rates))


@pytest.mark.parametrize("factors", [(0.3, 1), (1, 0.3)], ids=["forward", "transposed"])
def test_a_plan_without_room_is_written_again(monkeypatch, readings, factors):
    monkeypatch.setattr(drafter, "SPARE_TILES", 0)
    expected = planned(csr := indices("shuffled keys"))
    expect_tiles(csr, factors)
    readings.clear()
    assert_same(planned(csr), expected)
    assert len(readings) > 1


def test_layers_with_few_and_many_tiles_take_turns(readings):
    tables = [torch.rand(1024, among).argsort()[:, :120].flatten() for among in (256, 1024)]
    for table in tables * 2:
        readings.clear()
        condenser.forward_plan(Pattern(torch.arange(1025, device=CUDA) * 120, table.to(CUDA)), Geometry(1, 1))
    assert len(readings) == 1


LAYOUTS = ("band", "dilated", "shuffled", "shuffled keys")


@pytest.mark.parametrize("made_ahead", [False, True], ids=["in turn", "made ahead"])
def test_layers_with_other_layouts_take_turns(forget, readings, made_ahead):
    csrs = [indices(name) for name in LAYOUTS]
    expected = [forget() or planned(csr) for csr in csrs]
    for _ in range(2):
        readings.clear()
        made = (Pattern(*csr) for csr in csrs)
        assert_same([plans_of(pattern) for pattern in (list(made) if made_ahead else made)], expected)
    assert len(readings) == len(csrs)


def test_drafts_for_other_layouts_go_once_a_pattern_is_planned_and_stop_when_those_do():
    for name in LAYOUTS:
        planned(indices(name))
    drafted = []
    for _ in range(precedents.PATIENCE + 1):
        drafts = (pattern := Pattern(*indices("band"))).derived(drafter.Drafter, None).drafts
        drafted.append(len(drafts))
        plans_of(pattern)
        assert not drafts
    assert drafted[0] > drafted[-1] == 2


def test_one_pattern_for_two_geometries_waits_once(readings):
    for _ in range(2):
        readings.clear()
        pattern = Pattern(*indices("band"))
        plans_of(pattern, Geometry(1, 1)), plans_of(pattern, Geometry(4, 3))
    assert len(readings) == 1


@pytest.mark.parametrize(("rows", "is_near"), [(1000, True), (2100, True), (9000, False)])
def test_the_first_of_a_size_goes_by_a_neighbouring_size(readings, rows, is_near):
    for count in (2000, rows):
        window = patterns.window(count, 100)
        readings.clear()
        planned([window.offset.to(CUDA), window.columns.to(CUDA)])
    assert (len(readings) == 1) == is_near


def test_far_too_much_room_is_given_back():
    window = patterns.window(N, 8).to(CUDA)
    planned(csr := (window.offset, window.columns))
    expect_tiles(csr, (100, 100))
    roomy = [t for t in planned(csr) if torch.is_tensor(t) and t.dtype == torch.int64]
    assert [bits.untyped_storage().nbytes() for bits in roomy] == [bits.nbytes for bits in roomy]


@pytest.mark.parametrize("kind", ["full", "roomy"])
def test_a_plan_that_a_capture_asked_for_serves_eager_calls_without_a_replay(forget, kind):
    window = patterns.window(N, 8).to(CUDA)
    csr = thick_indices() if kind == "full" else (window.offset, window.columns)
    expected = planned(csr)
    if kind == "full":
        forget()
        condenser.forward_plan(pattern := Pattern(*csr), USUAL)
    else:
        expect_tiles(csr, (100, 100))
        pattern = Pattern(*csr)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.zeros(1, device=CUDA)  # or the graph might be empty
        condenser.transposed_plan(pattern, USUAL)
    assert_same(plans_of(pattern), expected)


def test_bad_indices_are_named_as_ever():
    planned(csr := indices("shuffled"))
    zigzag = torch.arange(N + 1, device=CUDA) % 2 * (2**31 - 1)
    with pytest.raises(ValueError, match="offset must never decrease"):
        Pattern(zigzag.int().view(1, 1, -1), csr[1])
    with pytest.raises(ValueError, match=r"columns\[0, 0, 0\] is -\d+"):
        Pattern(csr[0], -1 - csr[1])


def test_a_precedent_lapses_if_nothing_asks():
    planned(csr := indices("band"))
    sizes = [Pattern(*csr).nbytes for _ in range(precedents.PATIENCE + 1)]
    assert sizes[-2] > sizes[-1] == csr[0].nbytes + csr[1].nbytes


def test_a_pattern_that_goes_to_gather_keeps_no_drafts(monkeypatch):
    monkeypatch.setattr(engine, "QUICK_SECONDS", 0)
    offset, operand = torch.arange(4097, device=CUDA) * 4, torch.empty(1, 8, 4096, 64, device=CUDA, dtype=torch.half)
    planned(csr := (offset, (torch.randint(1024, (4096, 4)) * 4 + torch.arange(4)).flatten().to(CUDA)))
    pattern = Pattern(*csr)
    bare, early = pattern.offset.nbytes + pattern.columns.nbytes, pattern.nbytes
    assert explain(operand, operand, operand, pattern).engine == "gather"
    assert early > pattern.nbytes == bare


@pytest.mark.parametrize("options", ["", "bias"])
def test_gather_transposes_at_once_while_that_pays(monkeypatch, options):
    monkeypatch.setattr(transposes, "FEWEST_EARLY", 0)
    monkeypatch.setattr(transposes, "_with_order", Precedents(patience=1))
    target = Target(CUDA, "gather")
    problem = target.problem(make_counts("ragged", 90, 90), options, heads=2)
    for has_precedent in (False, True, True):
        pattern = Pattern(problem.arguments["offset"], problem.arguments["columns"])
        assert (pattern.nbytes > pattern.offset.nbytes + pattern.columns.nbytes) == has_precedent
        target.check(problem.having(offset=pattern, columns=None))


@pytest.mark.parametrize(("name", "options"), [("tile", ""), ("gather", "bias")], ids=["unused", "without order"])
def test_a_pattern_keeps_no_transpose_that_was_made_in_vain(monkeypatch, forget, name, options):
    monkeypatch.setattr(transposes, "FEWEST_EARLY", 0)
    monkeypatch.setattr(transposes, "_with_order", Precedents(patience=1))
    target = Target(CUDA, name)
    problem = target.problem(make_counts("ragged", 90, 90), options, heads=2)
    csr, sizes = (problem.arguments["offset"], problem.arguments["columns"]), []
    for has_precedent in (False, True):
        pattern = Pattern(*csr)
        assert (pattern.nbytes > pattern.offset.nbytes + pattern.columns.nbytes) == has_precedent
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
        assert transposes._transpose_early in Pattern(offset, columns).store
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
def test_a_loop_on_new_patterns_waits_once_a_step(kind):
    steps = [waits_of_step(kind, rows, 200, "tile") for rows in (3996, 3800, 4200)]
    assert list(map(len, steps[1:])) == [1, 1], steps


@pytest.mark.parametrize("kind", ["raw", "top_k", "edges"])
def test_dropout_on_gather_waits_for_nothing_but_the_check(kind):
    assert len(waits_of_step(kind, 3900, 10, "gather", dropout_p=0.1, engine="gather")) == 1


def test_a_pattern_on_the_way_to_another_is_not_planned():
    for _ in range(2):
        first = Pattern(*indices("band"))
        assert first.nbytes == first.offset.nbytes + first.columns.nbytes
        assert condenser.forward_plan(first.with_self_loops(), USUAL) is not None


@pytest.mark.parametrize("per_row", [40, 120], ids=["few", "many"])
def test_bad_edges_are_named_as_ever(per_row):
    edge_index = as_edges((torch.arange(N)[:, None] + torch.arange(per_row)).to(CUDA) % N)
    for end, stray in [(0, -1), (0, N), (1, -(2**40)), (1, 2**62)]:
        condenser.transposed_plan(Pattern.from_edge_index(edge_index, N), USUAL)
        broken = edge_index.clone()
        broken[end, ::7] = stray
        with pytest.raises(ValueError, match=rf"edge_index\[{end}\] .* holds {stray},"):
            Pattern.from_edge_index(broken, N)
