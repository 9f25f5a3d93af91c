"""Our `TransformerConv` against PyG's in float64."""

import copy
import gc
import weakref

import pytest
import torch
from steps import waits

from csr_attention import Pattern
from csr_attention.diagnostics.measure import peak_bytes
from csr_attention.engines.fused.gather import lines
from csr_attention.runtime.cache import Cache

pyg = pytest.importorskip("torch_geometric")

from pyg_layers import DIM, EDGE_DIM, EDGES, HEADS, NODES, WIDTH, assert_same_step, close, kinds, pair, random_edges  # noqa: E402

from csr_attention.integrations.pyg import TransformerConv, graphs, linears  # noqa: E402


@pytest.mark.parametrize("edge_dim", [None, EDGE_DIM])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"beta": True},
        {"concat": False, "beta": True},
        {"root_weight": False, "beta": True, "bias": False},
        {"flow": "target_to_source"},
        {"engine": "staged"},
    ],
    ids=str,
)
def test_matches_pyg(device, route, options, edge_dim):
    assert_same_step(*pair(device, edge_dim=edge_dim, **options), [torch.randn(NODES, WIDTH)], random_edges())


@pytest.mark.parametrize("edge_dim", [None, EDGE_DIM])
@pytest.mark.parametrize("with_weights", [False, True])
@pytest.mark.parametrize("flow", ["source_to_target", "target_to_source"])
def test_bipartite_graphs_and_returned_weights(device, route, flow, with_weights, edge_dim):
    layers = pair(device, (7, WIDTH), edge_dim=edge_dim, beta=True, flow=flow)
    edges = random_edges(41, NODES) if flow == "source_to_target" else random_edges(41, NODES).flip(0)
    assert_same_step(*layers, [torch.randn(41, 7), torch.randn(NODES, WIDTH)], edges, with_weights=with_weights)


@pytest.mark.parametrize("edge_dim", [None, EDGE_DIM])
@pytest.mark.parametrize("nodes", [0, NODES])
def test_a_graph_without_edges(device, route, nodes, edge_dim):
    edges = torch.empty(2, 0, dtype=torch.long)
    assert_same_step(*pair(device, edge_dim=edge_dim), [torch.randn(nodes, WIDTH)], edges)


def test_an_edge_encoder_that_is_not_linear(device, route):
    ours, theirs = pair(device, edge_dim=EDGE_DIM)
    for layer in (ours, theirs):
        layer.lin_edge = torch.nn.Sequential(layer.lin_edge, torch.nn.Tanh())
    assert_same_step(ours, theirs, [torch.randn(NODES, WIDTH)], random_edges(), with_weights=True)


@pytest.mark.parametrize("convert", [pyg.EdgeIndex, torch.Tensor.int, lambda e: Pattern.from_edge_index(e, NODES)])
def test_other_forms_of_edge_index(device, route, convert):
    edges, layers = random_edges(), pair(device, edge_dim=EDGE_DIM)
    assert_same_step(*layers, [torch.randn(NODES, WIDTH)], edges, with_weights=True, our_graph=convert(edges))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr, torch.sparse_csc])
def test_sparse_adjacency(device, layout, builds):
    ours, theirs = pair(device)
    dense, x = (torch.rand(NODES, NODES) < 0.2).float(), torch.randn(NODES, WIDTH)
    adjacency = dense.to_sparse(layout=layout).to(device)
    for _ in range(2):
        close(ours(x.to(device), adjacency), theirs(x.double(), dense.nonzero().T.flip(0)))
    assert len(builds) == 1


def test_a_sparse_adjacency_may_hold_the_edge_features(device):
    ours, theirs = pair(device, edge_dim=EDGE_DIM)
    adjacency = (torch.randn(NODES, NODES, EDGE_DIM) * (torch.rand(NODES, NODES, 1) < 0.2)).to_sparse(2)
    x = torch.randn(NODES, WIDTH)
    close(ours(x.to(device), adjacency.to(device)), theirs(x.double(), adjacency.double()))


@pytest.mark.parametrize("edge_dim", [None, EDGE_DIM])
def test_dropout_drops_a_whole_message_and_only_while_training(device, route, edge_dim):
    """With one edge into each node, a head's output is either zero or its message, doubled."""
    ours, theirs = pair(device, dropout=0.5, edge_dim=edge_dim, root_weight=False)
    x, edges = torch.randn(500, WIDTH), torch.stack([torch.randperm(500), torch.randperm(500)])
    features = [torch.randn(500, edge_dim)] if edge_dim else []
    inputs = [t.to(device) for t in (x, edges, *features)]
    expected = theirs.eval()(x.double(), edges, *(t.double() for t in features))
    dropped = ours(*inputs).view(500, HEADS, DIM).cpu()
    kept = dropped.any(2, keepdim=True)
    assert 0.43 < kept.float().mean() < 0.57
    close(dropped, 2 * kept * expected.view_as(dropped))
    close(ours(*inputs, return_attention_weights=False)[1][1], torch.ones(500, HEADS))
    close(ours.eval()(*inputs), expected)


@pytest.mark.parametrize("edge_dim", [None, EDGE_DIM])
def test_autocast_is_within_twice_pygs_own_error(device, route, edge_dim):
    ours, theirs = pair(device, edge_dim=edge_dim)
    x, edges = torch.randn(NODES, WIDTH), random_edges()
    features = [torch.randn(EDGES, edge_dim)] if edge_dim else []
    exact = theirs(x.double(), edges, *(t.double() for t in features))
    with torch.autocast(device, torch.bfloat16):
        outs = [layer(*(t.to(device) for t in (x, edges, *features))) for layer in (ours, theirs.float().to(device))]
    outs[0].sum().backward()
    assert outs[0].dtype == torch.bfloat16
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in ours.parameters())
    our_error, their_error = ((out.cpu() - exact).abs().max() for out in outs)
    assert our_error <= 2 * their_error


def test_lazy_sizes_and_to_hetero(device):
    class Model(torch.nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.conv = layer((-1, -1), DIM, HEADS, edge_dim=-1)

        def forward(self, x, edge_index, edge_attr):
            return self.conv(x, edge_index, edge_attr)

    kinds = [("user", "rates", "film"), ("film", "rated_by", "user")]
    edges = random_edges(41, NODES).to(device)
    inputs = (
        {"user": torch.randn(41, 3, device=device), "film": torch.randn(NODES, 7, device=device)},
        dict(zip(kinds, (edges, edges.flip(0)))),
        {kind: torch.randn(EDGES, EDGE_DIM, device=device) for kind in kinds},
    )
    ours, theirs = (
        pyg.nn.to_hetero(Model(layer), (["user", "film"], kinds)).to(device)
        for layer in (TransformerConv, pyg.nn.TransformerConv)
    )
    found = ours(*inputs)
    theirs.load_state_dict(ours.state_dict())
    for kind, expected in theirs(*inputs).items():
        close(found[kind], expected)


@kinds
@pytest.mark.parametrize("as_pattern", [False, True])
def test_one_compiled_graph_serves_any_nodes_and_edges(device, kind, as_pattern):
    options = {"add_self_loops": not as_pattern} if kind != "TransformerConv" else {}
    ours, theirs = pair(device, kind=kind, edge_dim=EDGE_DIM, **options)
    torch.compiler.reset()
    ours.compile(backend="aot_eager", fullgraph=True, dynamic=True)
    for more in (0, 3, 50):
        edges = random_edges(NODES + more, NODES + more)[:, more:].clone()
        graph = Pattern.from_edge_index(edges, NODES + more) if as_pattern else edges
        with torch.compiler.set_stance("fail_on_recompile" if more else "default"):
            assert_same_step(ours, theirs, [torch.randn(NODES + more, WIDTH)], edges, our_graph=graph)


@kinds
def test_one_exported_program_serves_any_nodes_and_edges(kind, fused):
    ours, theirs = pair("cpu", kind=kind, edge_dim=EDGE_DIM)
    nodes, count = torch.export.Dim.DYNAMIC, torch.export.Dim.DYNAMIC
    inputs = torch.randn(NODES, WIDTH), random_edges(), torch.randn(EDGES, EDGE_DIM)
    program = torch.export.export(ours, inputs, dynamic_shapes=({0: nodes}, {1: count}, {0: count})).module()
    assert fused
    x, edges, features = torch.randn(50, WIDTH), random_edges(50, 50)[:, :90].clone(), torch.randn(90, EDGE_DIM)
    close(program(x, edges, features), theirs(x.double(), edges, features.double()))


def test_an_unchanged_graph_is_converted_once_for_all_layers(device, builds):
    layer, x, edges = pair(device)[0], torch.randn(NODES, WIDTH, device=device), random_edges().to(device)
    with torch.inference_mode():
        layer(x, edges)
    for each in (layer, copy.deepcopy(layer)):
        each(x, edges).sum().backward()
    assert len(builds) == 1


@pytest.mark.parametrize("kind", ["plain", "inference", "EdgeIndex"])
def test_a_change_in_place_is_seen(device, kind, builds):
    ours, theirs = pair(device)
    x = torch.randn(NODES, WIDTH)
    with torch.inference_mode(kind == "inference"):
        edges = random_edges().to(device)
        graph = pyg.EdgeIndex(edges) if kind == "EdgeIndex" else edges
        ours(x.to(device), graph)
        edges[0] = edges[0].roll(1)
        for _ in range(2):
            close(ours(x.to(device), graph), theirs(x.double(), edges.cpu()))
    assert len(builds) == 2


def test_a_write_through_numpy_is_seen(route):
    ours, theirs = pair("cpu")
    x, edges = torch.randn(NODES, WIDTH), random_edges()
    ours(x, edges)
    edges.numpy()[0, :50] = 0
    close(ours(x, edges), theirs(x.double(), edges))


def test_compiled_code_sees_a_write_that_bypasses_the_version_counter(device):
    ours, theirs = pair(device)
    torch.compiler.reset()
    ours.compile(backend="eager")
    x, edges = torch.randn(NODES, WIDTH), random_edges().to(device)
    ours(x.to(device), edges)
    edges.data[0, :50] = 0
    close(ours(x.to(device), edges), theirs(x.double(), edges.cpu()))


def test_one_edge_index_serves_other_sizes_and_the_other_flow(device):
    edges = random_edges().to(device)
    for nodes, flow in ((NODES, "source_to_target"), (NODES, "target_to_source"), (NODES + 3, "target_to_source")):
        ours, theirs = pair(device, flow=flow)
        x = torch.randn(nodes, WIDTH)
        close(ours(x.to(device), edges), theirs(x.double(), edges.cpu()))


def test_neither_the_graph_nor_its_pattern_is_kept_alive(device, builds):
    layer, edges = pair(device)[0], random_edges().to(device)
    layer(torch.randn(NODES, WIDTH, device=device), edges)
    references = [weakref.ref(edges), weakref.ref(graphs.pattern_of(edges, graphs.Reading(NODES, NODES)))]
    del edges
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_data_set_does_not_pile_up_patterns(monkeypatch, builds):
    monkeypatch.setattr(graphs, "_entries", Cache(2))
    data = [random_edges() for _ in range(3)]
    for edges in (*data, data[2], data[0]):
        graphs.pattern_of(edges, graphs.Reading(NODES, NODES))
    assert len(builds) == 4


def test_memory_does_not_grow_with_edges_times_channels(device):
    layer = TransformerConv(8, 64, 2, edge_dim=2, engine="staged").to(device)
    x, features = torch.randn(200, 8, device=device), torch.randn(100_000, 2, device=device)
    edges = torch.randint(200, (2, 100_000), device=device)

    def step():
        layer(x, edges, features).sum().backward()

    step()
    assert peak_bytes(step, x.device) < 100_000 * 2 * 64 * 4 / 4


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"edge_attr": None}, ValueError, "edge_dim is 5 and edge_attr is None"),
        ({"edge_attr": torch.zeros(EDGES + 1, EDGE_DIM)}, ValueError, r"here \[200, 5\]"),
        ({"edge_attr": torch.zeros(EDGES, 3)}, ValueError, r"here \[200, 5\]"),
        ({"edge_attr": torch.zeros(EDGES, EDGE_DIM).long()}, TypeError, r"edge_attr.float\(\)"),
        ({"edge_index": torch.full((2, EDGES), NODES)}, ValueError, "edge_index"),
        ({"edge_index": torch.full((2, EDGES), -1)}, ValueError, "edge_index"),
        ({"edge_index": torch.zeros(EDGES, 2).long()}, ValueError, "transpose"),
        ({"edge_index": torch.zeros(2, EDGES)}, TypeError, "edge_index"),
        ({"edge_index": torch.zeros(2, EDGES, device="meta").long()}, ValueError, "edge_index is on meta"),
        ({"edge_index": [[0], [1]]}, TypeError, "edge_index must be a tensor"),
        ({"edge_index": torch.eye(4).to_sparse()}, ValueError, r"\[targets, sources\]"),
        ({"edge_index": Pattern.from_dense(torch.eye(4))}, ValueError, "must have shape"),
        ({"x": torch.zeros(2, NODES, WIDTH)}, ValueError, r"x must be \[nodes, channels\]"),
    ],
)
def test_bad_calls_are_explained(route, arguments, error, message):
    good = {"x": torch.zeros(NODES, WIDTH), "edge_index": random_edges(), "edge_attr": torch.zeros(EDGES, EDGE_DIM)}
    with pytest.raises(error, match=message):
        TransformerConv(WIDTH, DIM, edge_dim=EDGE_DIM)(**good | arguments)


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(linears, "_is_on_gpu", lambda nodes: True)
    monkeypatch.setattr(TransformerConv, "_is_on_plain_cpu", lambda *_: False)


@pytest.mark.parametrize("options", [{"beta": True}, {"root_weight": False, "bias": False}], ids=str)
@pytest.mark.parametrize("few_features", [0, linears.FEW_FEATURES], ids=["apart", "joined"])
def test_projections_as_on_a_gpu(options, few_features, as_on_a_gpu, monkeypatch):
    monkeypatch.setattr(linears, "FEW_FEATURES", few_features)
    layers, x, edges = pair("cpu", **options), torch.randn(NODES, WIDTH), random_edges()
    assert_same_step(*layers, [x], edges)
    layer, nodes = layers[0].double(), x.double().requires_grad_()
    assert torch.autograd.gradcheck(lambda x: layer(x, edges), nodes, fast_mode=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: layer(x, edges), nodes, fast_mode=True)


@pytest.mark.engines("gather", "chunked")
@pytest.mark.parametrize("options", [{"edge_dim": EDGE_DIM}, {"bias": False, "flow": "target_to_source"}], ids=str)
def test_the_usual_layer_is_one_node_on_a_small_graph(target, options, as_on_a_gpu):
    layers = pair(target.device, engine=target.engine, **options)
    x, edges = torch.randn(NODES, WIDTH), random_edges()
    for graph in (edges, edges[:, :0], edges[:, :3] * 0):
        assert_same_step(*layers, [x if graph.any() else x[:1]], graph)

    features, results = [torch.randn(EDGES, EDGE_DIM)] if "edge_dim" in options else [], []
    for layer in layers:
        like = layer.lin_key.weight
        nodes, *rest = inputs = [t.to(like).requires_grad_() for t in (x.clone(), *[t.clone() for t in features])]
        out = layer(nodes, edges.to(like.device), *rest)
        assert ("Rooted" in out.grad_fn.name()) == (layer is layers[0])
        first = torch.autograd.grad(out.relu_().sum(), inputs, create_graph=True)
        results.append(torch.autograd.grad(sum(t.sin().sum() for t in first), [*inputs, like]))
    for found, expected in zip(*results, strict=True):
        close(found, expected)


def test_one_node_drops_the_entries_that_the_public_call_drops(as_on_a_gpu):
    layer, x, edges = pair("cpu", dropout=0.5)[0], torch.randn(NODES, WIDTH, requires_grad=True), random_edges()
    results = []
    for nodes in (x, (x, x.clone())):
        torch.manual_seed(0)
        results.append([out := layer(nodes, edges), *torch.autograd.grad(out.sin().sum(), x)])
    torch.testing.assert_close(*results)
    assert not torch.allclose(out, layer.eval()(x, edges))


@kinds
def test_a_conversion_that_does_not_measure_still_refuses_a_missing_node(kind, builds, monkeypatch):
    monkeypatch.setattr(graphs, "runs_kernels", lambda device: True)
    ours, theirs = pair("cpu", kind=kind, edge_dim=EDGE_DIM)
    x, edges = torch.randn(NODES, WIDTH), random_edges()
    assert_same_step(ours, theirs, [x], edges, with_weights=True)
    with pytest.raises(ValueError, match=r"edge_index\[[01]\] .* holds"):
        ours(x, edges + 1, torch.randn(EDGES, EDGE_DIM))


@kinds
@pytest.mark.gpu
def test_a_step_on_a_new_graph_waits_once_and_outlives_a_bad_one(kind):
    layer, x = pair("cuda", kind=kind, edge_dim=EDGE_DIM, dropout=0.1)[0], torch.randn(NODES, WIDTH, device="cuda")
    features, first, second = torch.randn(EDGES, EDGE_DIM, device="cuda"), random_edges().cuda(), random_edges().cuda()
    layer(x, first, features).sum().backward()
    for wrong in (second + NODES, second - NODES):
        with pytest.raises(ValueError, match=r"edge_index\[0\] \(the sources\) holds"):
            layer(x, wrong, features)
    with waits() as found:
        for _ in range(2):
            layer(x, second, features).sum().backward()
    assert len(found) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("hub_ends", [[], [0], [1]], ids=["none", "source", "target"])
def test_a_small_graph_needs_no_plan_and_is_cut_only_where_it_has_a_hub(monkeypatch, hub_ends):
    plans, plan = {}, lines._Walked._plan
    monkeypatch.setattr(lines._Walked, "_plan", lambda *args: plans.setdefault(args[0].is_transposed, plan(*args)))
    monkeypatch.setattr(lines._Walked, "_planned", None)
    edges = random_edges()
    edges[hub_ends, : EDGES // 2] = 1
    assert_same_step(*pair("cuda", edge_dim=EDGE_DIM), [torch.randn(NODES, WIDTH)], edges)
    assert [of_keys for of_keys, found in plans.items() if found.most_splits] == [end == 0 for end in hub_ends]
