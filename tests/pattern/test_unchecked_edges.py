"""`from_edge_index(check=False)` skips what is out of range, never waits, and compiles whole."""

import pickle

import pytest
import torch
from compact_samples import assert_well_formed
from compiling import assert_same_step, compile_whole
from steps import waits
from unchecked_samples import WILD

from csr_attention import Pattern, sparse_attention


def wild_edges(count, rows, keys, device="cpu"):
    """With repeats and loops. Also which are in range."""
    edges = torch.stack([torch.randint(-1, keys + 1, (count,)), torch.randint(-1, rows + 1, (count,))])
    edges = edges.where(torch.rand(2, count) > 0.05, torch.tensor(WILD)[torch.randint(len(WILD), (2, count))])
    return edges.to(device), ((edges >= 0).all(0) & (edges[0] < keys) & (edges[1] < rows)).to(device)


def attend(x, bias, edges, **options):
    graph = Pattern.from_edge_index(edges, x.shape[2], **{"check": False, **options})
    graph = graph.without_self_loops().with_self_loops()
    return sparse_attention(x, x, x, graph, bias=graph.align(bias, fill=0.5))


def leaves(nodes, edges, device):
    return [torch.randn(size, device=device, requires_grad=True) for size in ((1, 2, nodes, 16), (edges,))]


@pytest.mark.parametrize("sizes", [(300, 20, 9), (0, 4, 4), (9, 0, 3), (9, 3, 0), (40, 1, 1)], ids=str)
def test_it_is_the_pattern_of_the_sound_edges(device, sizes):
    edges, is_sound = wild_edges(*sizes, device)
    found, expected = (
        Pattern.from_edge_index(edges, *sizes[1:], check=False),
        Pattern.from_edge_index(edges[:, is_sound], *sizes[1:]),
    )
    assert_well_formed(found)
    for each in (found, pickle.loads(pickle.dumps(found))):
        assert each.equal(expected) and each.num_slots == sizes[0] and not each.columns[~each.listed].any()
        assert torch.equal(each.order[: each.nnz], is_sound.nonzero()[expected.order, 0])
        assert torch.equal(each.align(edges[0]), each.columns.flatten().long())
        assert torch.equal(each.unalign(each.rows.flatten().long(), fill=-1), edges[1].where(is_sound, -1))


def test_other_integers_and_strides(device):
    edges = torch.randint(50_000, (500, 2), device=device).T
    expected = Pattern.from_edge_index(edges, 50_000)
    assert all(Pattern.from_edge_index(e, 50_000, check=False).equal(expected) for e in (edges, edges.int()))


@pytest.mark.parametrize("backend", [None, "aot_eager", "inductor"])
def test_a_step_is_exact_and_never_waits(device, backend):
    step = compile_whole(attend, backend) if backend else attend
    edges, is_sound = wild_edges(400, 30, 30, device)

    def expected(x, bias, edges):
        return attend(x, bias[is_sound], edges[:, is_sound], check=True)

    assert_same_step(step, expected, inputs := leaves(30, 400, device), edges)
    with waits() as found:
        step(*inputs, edges.flip(1)).sum().backward()
    assert not found


def test_new_sizes_compile_nothing():
    compiled = compile_whole(attend, dynamic=True)
    for nodes, count in ((30, 400), (41, 333), (25, 70)):
        with torch.compiler.set_stance("default" if nodes == 30 else "fail_on_recompile"):
            assert_same_step(compiled, attend, leaves(nodes, count, "cpu"), wild_edges(count, nodes, nodes)[0])


def test_what_can_be_seen_without_waiting_is_refused():
    with pytest.raises(ValueError, match="transpose"):
        Pattern.from_edge_index(torch.zeros(5, 2).long(), 3, check=False)
    with pytest.raises(TypeError, match="check must be True or False"):
        Pattern.from_edge_index(torch.zeros(2, 5).long(), 3, check="no")


@pytest.mark.gpu
@pytest.mark.tiles
def test_tile_does_not_take_repeats_for_one_entry():
    graph = Pattern.from_edge_index(torch.randint(64, (2, 9000), device="cuda"), 64, check=False)
    x = torch.randn(1, 2, 64, 64, device="cuda", dtype=torch.float16)
    for each in (graph, graph.with_self_loops()):
        with pytest.raises(ValueError, match="repeat"):
            sparse_attention(x, x, x, each, engine="tile")
