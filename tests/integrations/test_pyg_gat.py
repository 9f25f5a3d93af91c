"""Our `GATConv` and `GATv2Conv` against PyG's in float64."""

import copy
import pickle

import pytest
import torch

from csr_attention import Pattern

pyg = pytest.importorskip("torch_geometric")

from pyg_layers import DIM, EDGE_DIM, EDGES, HEADS, NODES, WIDTH, assert_same_step, close, pair, random_edges  # noqa: E402

pytestmark = pytest.mark.parametrize("kind", ["GATConv", "GATv2Conv"])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"add_self_loops": False, "negative_slope": 0.5, "bias": False},
        {"concat": False, "residual": True, "flow": "target_to_source"},
        {"edge_dim": EDGE_DIM},
        {"edge_dim": EDGE_DIM, "add_self_loops": False},
        {"edge_dim": EDGE_DIM, "fill_value": "max", "flow": "target_to_source"},
        {"edge_dim": EDGE_DIM, "fill_value": 0.5},
    ],
    ids=str,
)
def test_matches_pyg(device, route, kind, options, fused):
    assert_same_step(*pair(device, kind=kind, **options), [torch.randn(NODES, WIDTH)], random_edges())
    assert fused


@pytest.mark.parametrize("size", [1, 1000])
def test_scores_whose_powers_overflow_and_vmap(kind, size):
    ours, theirs = (layer.double() for layer in pair("cpu", kind=kind))
    x, edges = (torch.randn(NODES, WIDTH, dtype=torch.float64) * size).requires_grad_(), random_edges()
    outs = [layer(x, edges) for layer in (ours, theirs)]
    close(*outs)
    close(*(torch.autograd.grad(out.sum(), x)[0] for out in outs))
    close(torch.vmap(lambda nodes: ours(nodes, edges))(x[None])[0], outs[1])


@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.parametrize("edge_dim", [None, EDGE_DIM])
def test_returned_weights(device, route, kind, loops, edge_dim):
    layers = pair(device, kind=kind, add_self_loops=loops, edge_dim=edge_dim)
    assert_same_step(*layers, [torch.randn(NODES, WIDTH)], random_edges(), with_weights=True)


@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.parametrize(("flow", "sources"), [("source_to_target", 41), ("target_to_source", NODES)])
def test_bipartite_graphs(device, route, kind, loops, flow, sources):
    layers = pair(device, (7, WIDTH), kind=kind, add_self_loops=loops, flow=flow)
    assert_same_step(*layers, [torch.randn(sources, 7), torch.randn(NODES, WIDTH)], random_edges(sources))


@pytest.mark.parametrize("loops", [False, True])
def test_a_graph_without_edges(device, route, kind, loops):
    layers = pair(device, kind=kind, add_self_loops=loops, edge_dim=EDGE_DIM)
    assert_same_step(*layers, [torch.randn(NODES, WIDTH)], torch.empty(2, 0, dtype=torch.long))


@pytest.mark.parametrize("loops", [False, True])
@pytest.mark.parametrize("convert", [pyg.EdgeIndex, torch.Tensor.int, lambda e: Pattern.from_edge_index(e, NODES)])
def test_other_forms_of_edge_index(device, kind, convert, loops):
    edges, layers = random_edges(), pair(device, kind=kind, edge_dim=EDGE_DIM, add_self_loops=loops)
    assert_same_step(*layers, [torch.randn(NODES, WIDTH)], edges, our_graph=convert(edges))


def test_sparse_adjacency(device, kind):
    ours, theirs = pair(device, kind=kind)
    dense, x = (torch.rand(NODES, NODES) < 0.2).float(), torch.randn(NODES, WIDTH)
    close(ours(x.to(device), dense.to_sparse_csr().to(device)), theirs(x.double(), dense.nonzero().T.flip(0)))


def test_the_output_follows_the_weights_after_dropout(device, route, kind):
    """With one edge into each node, a head's output is either zero or its message, doubled."""
    ours, theirs = pair(device, kind=kind, dropout=0.5, add_self_loops=False, bias=False)
    x, edges = torch.randn(500, WIDTH), torch.stack([torch.randperm(500), torch.arange(500)])
    expected = theirs.eval()(x.double(), edges).view(500, HEADS, DIM)
    inputs = x.to(device), edges.to(device)
    out, (_, weights) = ours(*inputs, return_attention_weights=True)
    close(out.view_as(expected), weights.cpu()[:, :, None] * expected)
    for dropped in (out.view_as(expected).cpu(), ours(*inputs).view_as(expected).cpu()):
        kept = dropped.any(2, keepdim=True)
        assert 0.43 < kept.float().mean() < 0.57
        close(dropped, 2 * kept * expected)


def test_autocast_is_within_twice_pygs_own_error(device, route, kind):
    ours, theirs = pair(device, kind=kind, edge_dim=EDGE_DIM)
    x, edges, features = torch.randn(NODES, WIDTH), random_edges(), torch.randn(EDGES, EDGE_DIM)
    exact = theirs(x.double(), edges, features.double())
    with torch.autocast(device, torch.bfloat16):
        outs = [layer(*(t.to(device) for t in (x, edges, features))) for layer in (ours, theirs.float().to(device))]
    outs[0].sum().backward()
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in ours.parameters())
    our_error, their_error = ((out.cpu() - exact).abs().max() for out in outs)
    assert our_error <= 2 * their_error


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.register_message_forward_hook(lambda _, __, out: out.tanh()),
        lambda layer: layer.register_edge_update_forward_hook(lambda _, __, out: out.square()),
        lambda layer: layer.lin_edge.register_forward_hook(lambda _, __, out: out.relu()),
        lambda layer: setattr(layer, "aggr_module", pyg.nn.MaxAggregation()),
    ],
)
def test_what_needs_the_messages_is_left_to_pyg(kind, change, fused):
    layers = pair("cpu", kind=kind, edge_dim=EDGE_DIM, flow="target_to_source")
    for layer in layers:
        change(layer)
    assert_same_step(*layers, [torch.randn(NODES, WIDTH)], random_edges(), with_weights=True)
    assert not fused


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy(kind, clone):
    ours, theirs = pair("cpu", kind=kind)
    x, edges = torch.randn(NODES, WIDTH), random_edges()
    close(clone(ours)(x, edges), theirs(x.double(), edges))


@pytest.mark.parametrize("edge_dim", [None, EDGE_DIM])
def test_inference_scores_some_edges_at_a_time(route, kind, edge_dim, monkeypatch):
    monkeypatch.setattr("csr_attention.integrations.pyg.cpu.PIECE", 150)
    ours, theirs = pair("cpu", kind=kind, edge_dim=edge_dim)
    x, edges, features = torch.randn(NODES, WIDTH), random_edges(), edge_dim and torch.randn(EDGES, edge_dim)
    with torch.no_grad():
        close(ours(x, edges, features), theirs(x.double(), edges, edge_dim and features.double()))


def test_the_layers_own_arguments(device, route, kind):
    if kind == "GATv2Conv":
        assert_same_step(*pair(device, kind=kind, share_weights=True), [torch.randn(NODES, WIDTH)], random_edges())
        return
    ours, theirs = pair(device, kind=kind)
    x, edges = torch.randn(41, WIDTH), random_edges(41)
    found = ours((x.to(device), None), edges.to(device), size=(41, NODES))
    close(found, theirs((x.double(), None), edges, size=(41, NODES)))


def test_an_unchanged_graph_gets_its_loops_once_for_all_layers(device, kind, builds):
    x, edges = torch.randn(NODES, WIDTH, device=device), random_edges().to(device)
    for _ in range(2):
        pair(device, kind=kind)[0](x, edges).sum().backward()
    assert len(builds) == 1


@pytest.mark.parametrize("node", [-1, NODES])
@pytest.mark.parametrize("end", [0, 1, slice(None)])
def test_a_node_that_does_not_exist_is_refused(route, kind, node, end):
    edges = random_edges()
    edges[end, 5] = node
    with pytest.raises(ValueError, match="edge_index"):
        pair("cpu", kind=kind)[0](torch.randn(NODES, WIDTH), edges)
