"""The kernels that check, transpose and sort new indices, against the torch code that does the same on the CPU."""

import pytest
import torch
from problems import make_counts, to_csr
from steps import waits
from torch.testing._internal.two_tensor import TwoTensor

from csr_attention import Pattern, patterns
from csr_attention.pattern import checks, edge_lists
from csr_attention.pattern.storage import csr, edges, few_edges, radix, tables
from csr_attention.pattern.storage import cuda as indices
from csr_attention.runtime import recipe
from csr_attention.runtime.cache import Cache

pytestmark = pytest.mark.gpu

CUDA = "cuda"
I32, I64 = torch.int32, torch.int64
CASES = {
    "one entry": ("full", 1, 1),
    "no rows": ("full", 0, 5),
    "no entries": ("empty", 9, 9, 1, 2),
    "heads": ("ragged", 130, 77, 2, 3),
    "repeats": ("repeats", 300, 500),
    "empty lines": ("gaps", 700, 700, 1, 2),
    "more than a launch's threads": ("causal", 1100, 1100),
}


def copy_checked(offset, columns, keys):
    check = indices.copy_checked(offset.to(CUDA), columns.to(CUDA), keys)
    summary = check.summary()
    assert summary or not check.offset.any()
    return summary and (check.offset, check.columns, *summary)


@pytest.mark.parametrize("dtypes", [(I32, I32), (I64, I64), (I64, I32)], ids=["int32", "int64", "mixed"])
@pytest.mark.parametrize("case", CASES)
def test_copy_checked(case, dtypes):
    counts = make_counts(*CASES[case])
    offset, columns = (t.to(dtype) for t, dtype in zip(to_csr(counts, shuffle=True, spare=3, padding=-1), dtypes))
    own_offset, own_columns, *summary = copy_checked(offset, columns, counts.shape[3])
    expected = checks.checked_copies(offset, columns, counts.shape[3])
    torch.testing.assert_close((own_offset.cpu(), own_columns.cpu()), expected[:2], rtol=0, atol=0)
    assert tuple(summary) == expected[2]


@pytest.mark.parametrize("head", [0, 2])
def test_copy_checked_finds_one_fault_anywhere(head):
    offset, columns = to_csr(make_counts("band", 200, 200, 1, 3), spare=2, dtype=I64)
    last = int(offset[0, head, -1]) - 1
    faults = [("offset", 0, 1), ("offset", 0, -1), ("offset", 100, 3), ("offset", 200, columns.shape[2] + 1)]
    faults += [("offset", 200, 2**32 + last + 1), ("offset", 200, -(2**63))]
    faults += [("columns", place, value) for place in (0, 5000, last) for value in (-1, 200, 2**32 + 1)]
    for name, place, value in faults:
        broken = {"offset": offset.clone(), "columns": columns.clone()}
        broken[name][0, head, place] = value
        assert copy_checked(**broken, keys=200) is None, (name, place, value)
        with pytest.raises(ValueError, match=name):
            checks.check_values(**broken, num_keys=200)

    columns[0, head, last + 1] = 2**40
    assert copy_checked(offset, columns, 200)[1][0, head, last + 1] == 0


def assert_transposes(offset, columns, keys):
    for with_order in (False, True):
        found = radix.transposed(offset.to(CUDA), columns.to(CUDA), keys, with_order)
        expected = csr.transposed(offset, columns, keys, with_order)
        torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("spare", [0, 5])
@pytest.mark.parametrize("case", CASES)
def test_transposed(case, spare):
    counts = make_counts(*CASES[case])
    assert_transposes(*to_csr(counts, shuffle=True, spare=spare), counts.shape[3])


@pytest.mark.parametrize("blocks", [1, 6, radix.BUSY_BLOCKS])
@pytest.mark.parametrize("heads, keys", [(1, 256), (3, 257), (1, 2**16), (2, 2**16 + 1), (1, 2**24 + 1)])
def test_transposed_with_one_to_four_digits(monkeypatch, heads, keys, blocks):
    monkeypatch.setattr(radix, "BUSY_BLOCKS", blocks)
    monkeypatch.setattr(recipe, "_general", Cache(recipe.RECIPES_KEPT))
    lengths = torch.randint(12, (1, heads, 5000)) * (torch.rand(1, heads, 5000) < 0.7)
    lengths[..., 1000:3000], lengths[..., 77] = 0, 9000
    offset = torch.nn.functional.pad(lengths.cumsum(2), (1, 0)).int()
    columns = torch.randint(keys, (1, heads, int(offset.max()) + 3), dtype=I32)
    columns[..., :200] = keys - 1
    assert_transposes(offset, columns, keys)


@pytest.mark.parametrize("lists, length", [(1, 1), (3, 70), (2, 40_000), (300, 3073)])
@pytest.mark.parametrize("bits", [1, 9, 20, 31])
def test_argsort_is_stable(lists, length, bits):
    numbers = torch.randint(1 << bits, (lists, 50), dtype=torch.int64).gather(1, torch.randint(50, (lists, length)))
    numbers[:, 0] = (1 << bits) - 1
    numbers, sorting = numbers.int().to(CUDA), recipe.Recipe(torch.device(CUDA, torch.cuda.current_device()))
    order = sorting.output((lists, length), I64).address
    radix.add_argsort(sorting, numbers, lists, length, bits, order)
    assert torch.equal(sorting.routine().run([])[0], numbers.argsort(dim=1, stable=True))


@pytest.mark.parametrize("dtype", [I32, I64], ids=str)
@pytest.mark.parametrize(
    "width", [31, 33, 100, tables.WIDEST - 1, *(1 << n for n in range(tables.WIDEST.bit_length()))]
)
def test_a_checked_table(width, dtype):
    keys = 2 * width
    table = torch.randint(-width // 4 - 1, keys, (2, 3, width, 7), dtype=dtype).mT
    table[0, 1, 2], table[1, 0, 3], table[1, 2, 6] = -1, 0, torch.randperm(keys)[:width]
    with waits() as found:
        pattern = patterns.top_k(table.to(CUDA, non_blocking=True), keys)
    assert pattern.columns.shape == (2, 3, 7 * width) and len(found) == 1
    assert pattern.equal(patterns.top_k(table, keys))


@pytest.mark.parametrize("loops", [None, 1], ids=["as given", "new loops"])
@pytest.mark.parametrize(
    ("count", "rows", "keys"), [(1, 1, 1), (33, 16, 16), (1500, 3, 700), (5000, 900, 40), (2100, 65_535, 65_535)]
)
def test_a_short_list_of_edges_is_sorted_as_torch_sorts_it(count, rows, keys, loops):
    edge_index = torch.stack([torch.randint(-1, keys + 1, (count,)), torch.randint(-1, rows + 1, (count,))], 1).T
    loops = loops and min(rows, keys, 500)
    assert few_edges.suits(edge_index.to(CUDA), rows, keys, loops)
    found = few_edges.of_edges(edge_index.to(CUDA), rows, keys, loops)
    expected = edges.of_edges(edge_lists._with_new_loops(edge_index, loops) if loops else edge_index, rows, keys)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("loops", [None, 3], ids=["as given", "new loops"])
@pytest.mark.parametrize(("count", "rows", "keys"), [(1, 3, 3), (40, 16, 16), (3000, 3, 700), (9, 900, 65_535)])
def test_a_survey_finds_the_greatest_degrees_and_any_stray(count, rows, keys, loops):
    edge_index = torch.stack([torch.randint(keys, (count,)), torch.randint(rows, (count,))])
    listed = edge_lists.from_edge_index(Pattern, edge_index, rows, keys, loops).to_edge_index()
    longest_column, longest_row = (int(ends.bincount().max()) for ends in listed)

    def survey():
        return few_edges.of_edges(edge_index.to(CUDA), rows, keys, loops, surveys=True)[-1].tolist()

    assert survey() == [longest_row, listed.shape[1], False, longest_column]
    for end, stray in [(0, keys), (0, -1), (1, rows), (1, 1 << 32)]:
        edge_index[:, -1] = 0
        edge_index[end, -1] = stray
        assert survey()[2]


@pytest.mark.parametrize("loops", [None, 30], ids=["as given", "new loops"])
@pytest.mark.parametrize("dtype", [I32, I64], ids=str)
@pytest.mark.parametrize(("count", "rows", "keys"), [(0, 40, 30), (500, 40, 30), (500, 70_000, 30), (600_000, 50, 900)])
def test_checked_edges_take_one_wait(count, rows, keys, dtype, loops):
    edge_index = torch.stack([torch.randint(keys, (count,)), torch.randint(rows, (count,))], 1).T.to(dtype)
    expected, edge_index = edge_lists.from_edge_index(Pattern, edge_index, rows, keys, loops), edge_index.to(CUDA)
    with waits() as found:
        pattern = edge_lists.from_edge_index(Pattern, edge_index, rows, keys, loops)
        assert pattern.outline == expected.outline
    assert len(found) == 1 and pattern.equal(expected) and torch.equal(pattern.order.cpu(), expected.order)
    for end, stray in [(0, keys), (0, -1), (1, rows), (1, -1)] * (count > 0):
        broken = edge_index.clone()
        broken[end, -1] = stray
        with pytest.raises(ValueError, match=rf"edge_index\[{end}\] .* holds {stray},"):
            edge_lists.from_edge_index(Pattern, broken, rows, keys, loops)


@pytest.mark.parametrize("check", [True, False])
def test_kernels_read_the_tensor_inside_an_edge_index(check):
    pyg, edge_index = pytest.importorskip("torch_geometric"), torch.randint(50, (2, 300))
    pattern = Pattern.from_edge_index(pyg.EdgeIndex(edge_index.to(CUDA)), 50, check=check)
    assert pattern.equal(Pattern.from_edge_index(edge_index, 50))


def test_kernels_read_the_result_of_a_collective():
    table, collectives = torch.randint(50, (2, 30)), pytest.importorskip("torch.distributed._functional_collectives")
    for build in (patterns.top_k, Pattern.from_edge_index):
        assert build(collectives.AsyncCollectiveTensor(table.to(CUDA)), 50).equal(build(table, 50))


def test_a_tensor_that_only_wraps_others_is_refused():
    offset, columns = (TwoTensor(t.to(CUDA), t.to(CUDA)) for t in to_csr(make_counts("band", 9, 9)))
    for name, build in [
        ("offset", lambda: Pattern(offset, columns)),
        ("indices", lambda: patterns.top_k(columns[0])),
        ("edge_index", lambda: Pattern.from_edge_index(columns.view(1, -1).expand(2, -1), 9)),
    ]:
        with pytest.raises(TypeError, match=f"{name} is a TwoTensor"):
            build()


@pytest.mark.parametrize("case", [*CASES, "one key"])
def test_repeats_are_found_within_rows_alone(case):
    counts = make_counts(*CASES.get(case, ("full", 50, 1, 2, 2)))
    for _ in range(2):
        found = indices.find_repeats(*(t.to(CUDA) for t in to_csr(counts, spare=3)))
        assert found.tolist() == [int((counts > 1).any())]
        counts[-1, -1, -1:, -1] = 2
