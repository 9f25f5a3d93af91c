"""`align` and `unalign`, against edges that carry their own labels through plain Python."""

import copy
import io
import pickle
import random

import numpy as np
import pytest
import torch
from pattern_samples import as_lists

from csr_attention import Pattern, patterns
from csr_attention.pattern.core import _restore

EDGES = [[1, 2, 0], [2, 0, 1]]


def graph(n, device):
    """A pattern, its rows as lists of `(key, label)`, and the number of labels. Labels count the edges from 1."""
    if random.random() < 0.5:
        edges = torch.randint(n, (2, random.randrange(3 * n)))
        rows = [sorted((j, e + 1) for e, (j, i) in enumerate(edges.T.tolist()) if i == row) for row in range(n)]
        return Pattern.from_edge_index(edges.to(device), n), rows, edges.shape[1]
    k = random.randrange(4)
    table = torch.randint(-2, n, (n, k))
    rows = [sorted((j, i * k + row.index(j) + 1) for j in set(row) if j >= 0) for i, row in enumerate(table.tolist())]
    return patterns.top_k(table.to(device)), rows, n * k


def changed(pattern, rows, count, path):
    n, device = len(rows), pattern.device
    match random.randrange(9):
        case 0:
            rows = [[(i, e) for i, row in enumerate(rows) for j, e in row if j == key] for key in range(n)]
            return pattern.transpose(), rows, count
        case 1:
            chosen = random.choices(range(n), k=n)
            return pattern[chosen], [rows[i] for i in chosen], count
        case 2:
            rows = [row if i in dict(row) else [*row, (i, 0)] for i, row in enumerate(rows)]
            return pattern.with_self_loops(), rows, count
        case 3:
            return pattern.without_self_loops(), [[x for x in row if x[0] != i] for i, row in enumerate(rows)], count
        case 4:
            return pattern.without_repeats(), [sorted(dict(row[::-1]).items()) for row in rows], count
        case 5:
            other, more, extra = graph(3, device)
            more = [[(j + n, e + count) for j, e in row] for row in more]
            return patterns.block_diagonal([pattern, other]), rows + more, count + extra
        case 6:
            torch.save(pattern, stream := io.BytesIO())
            return torch.load(io.BytesIO(stream.getvalue()), weights_only=True), rows, count
        case 7:
            pattern.save(path)
            return Pattern.load(path).to(device), rows, count
    return copy.deepcopy(pattern.to("cpu")).to(device), rows, count


def test_labels_follow_their_edges_through_any_chain(device, tmp_path):
    for _ in range(40):
        pattern, rows, count = graph(random.randint(1, 5), device)
        for _ in range(4):
            labels = [e for row in rows for _, e in row] + [0] * (pattern.num_slots - pattern.nnz)
            assert as_lists(pattern) == [[[[j for j, _ in row] for row in rows]]]
            assert pattern.align(torch.arange(1, count + 1, device=device)).tolist() == labels
            slots = [labels.index(e) if e in labels else -1 for e in range(1, count + 1)]
            assert pattern.unalign(torch.arange(len(labels), device=device), fill=-1).tolist() == slots
            pattern, rows, count = changed(pattern, rows, count, tmp_path / "pattern")


@pytest.mark.parametrize("dim", [0, 2, -2])
def test_each_head_has_its_own_edges(device, dim):
    scores = torch.rand(2, 3, 5, 6, 2, device=device)
    table = torch.randint(-1, 6, (2, 3, 5, 4), device=device)
    values = scores.gather(3, table.clamp(min=0)[..., None].expand(-1, -1, -1, -1, 2)).flatten(2, 3)
    pattern = patterns.top_k(table, 6)
    table.zero_()
    for result, dense, given in [
        (pattern, scores, values),
        (pattern.transpose(), scores.transpose(2, 3), values),
        (pattern[1:, :, 2:], scores[1:, :, 2:], values[1:]),
        (patterns.stack_heads([pattern, pattern]), scores.repeat(1, 2, 1, 1, 1), values.repeat(1, 2, 1, 1)),
        (pattern, scores.repeat_interleave(2, 1), values.repeat_interleave(2, 1)),
    ]:
        assert torch.equal(result.align(given, dim=dim), torch.stack([result.gather(x) for x in dense.unbind(4)], 3))


def test_stacked_graphs_are_padded_to_the_most_edges():
    both = patterns.stack_batch([Pattern.from_edge_index(EDGES, 3), Pattern.from_edge_index([[0], [0]], 3)])
    assert both.align(torch.tensor([[[1, 2, 3]], [[4, 5, 6]]]), fill=9).tolist() == [[[2, 3, 1]], [[4, 9, 9]]]
    assert both.unalign(torch.tensor([[[2, 3, 1]], [[4, 9, 9]]])).tolist() == [[[1, 2, 3]], [[4, 0, 0]]]


def test_order_keeps_its_meaning():
    pattern = Pattern.from_edge_index(EDGES, 3)
    assert pattern.order.tolist() == [1, 2, 0]
    assert pattern.transpose().order.tolist() == [1, 2, 0]
    assert pattern.transpose().align(torch.arange(3)).tolist() == [2, 0, 1]
    assert pattern.without_self_loops().order is None and patterns.top_k([[2, 0]], 3).order is None


def test_a_fill_for_each_row_and_gradients(device):
    pattern = Pattern.from_edge_index(torch.tensor([[1, 1, 0], [0, 1, 2]], device=device), 3).with_self_loops()
    values, fill = (torch.randn(3, 2, dtype=torch.float64, device=device, requires_grad=True) for _ in range(2))
    expected = torch.stack([values[0], fill[0], values[1], values[2], fill[2]])
    assert torch.equal(pattern.align(values, fill=fill), expected)
    assert torch.equal(pattern.align(values.T, dim=1, fill=fill.T), expected.T)
    assert torch.equal(pattern.align(values[None], dim=1, fill=fill), expected[None])
    assert torch.autograd.gradcheck(lambda x, y: pattern.align(x, fill=y), (values, fill))
    assert torch.autograd.gradcheck(pattern[1:].unalign, (values,))


def test_values_of_removed_edges_reach_nothing():
    pattern = Pattern.from_edge_index([[0, 1], [0, 0]], 2).without_self_loops().with_self_loops()
    assert pattern.align(torch.tensor([torch.nan, 1]), fill=-torch.inf).tolist() == [1, -torch.inf, -torch.inf]
    assert pattern.align(torch.tensor([True, True])).tolist() == [True, False, False]


def test_a_table_and_its_bias_compile_whole():
    def through(table, bias):
        pattern = patterns.top_k(table, 9)
        aligned = pattern.align(bias.flatten())
        return aligned, pattern.unalign(aligned)

    compiled = torch.compile(through, fullgraph=True, backend="eager")
    arguments = torch.randint(-2, 9, (5, 4)), torch.rand(5, 4)
    torch.testing.assert_close(compiled(*arguments), through(*arguments))


def test_only_what_version_1_cannot_hold_is_saved_as_version_2(tmp_path):
    edges, path = Pattern.from_edge_index(EDGES, 3), tmp_path / "pattern.npz"
    for pattern, version in [(edges, 1), ((edges | edges).transpose(), 1), (edges.transpose(), 2)]:
        pattern.save(path)
        assert np.load(path)["csr_attention_version"] == version
    assert len(edges.__reduce__()[1]) == 4
    assert _restore(edges.offset, edges.columns, 3, edges.order).align(torch.arange(3)).tolist() == [1, 2, 0]


@pytest.mark.parametrize("change", [{"places": [[[0, 3, 1]]]}, {"places": [0, 1, 2]}, {"num_edges": -1}])
def test_a_damaged_origin_is_refused(tmp_path, change):
    Pattern.from_edge_index(EDGES, 3).transpose().save(path := tmp_path / "pattern.npz")
    np.savez(path, **dict(np.load(path)) | change)
    with pytest.raises(ValueError, match="places|edges"):
        Pattern.load(path)


def test_without_a_given_order_both_raise(tmp_path):
    edges = Pattern.from_edge_index(EDGES, 3)
    lost = (edges | edges).transpose()
    lost.save(tmp_path / "lost")
    stored = [Pattern.load(tmp_path / "lost"), pickle.loads(pickle.dumps(lost))]
    for pattern in (lost, *stored, patterns.causal(2), patterns.stack_heads([edges, lost])):
        for method in (pattern.align, pattern.unalign):
            with pytest.raises(ValueError, match="no given order"):
                method(torch.ones(3))


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda p: p.align([1, 2, 3]), TypeError, "values must be a dense tensor"),
        (lambda p: p.align(torch.ones(6)), ValueError, "each given edge, 3"),
        (lambda p: p.unalign(torch.ones(3)), ValueError, "each slot of the pattern, 6"),
        (lambda p: p.align(torch.ones(3), dim=1), IndexError, "dim is 1"),
        (lambda p: p.align(torch.ones(3), fill="mean"), TypeError, "fill must be a number"),
        (lambda p: p.align(torch.arange(3), fill=0.5), TypeError, "cannot hold"),
        (lambda p: p.align(torch.ones(3, 2), fill=torch.ones(2)), ValueError, r"broadcasts to \[3, 2\]"),
        (lambda p: patterns.stack_heads([p, p]).align(torch.ones(3)), ValueError, r"batch and heads, \[1, 2\]"),
    ],
)
def test_bad_arguments(use, error, message):
    with pytest.raises(error, match=message):
        use(Pattern.from_edge_index(EDGES, 3).with_self_loops())
