"""What users add to PyG's layer, or do with it, gives what it gives there."""

import copy
import functools
import pickle
import warnings

import pytest
import torch
from observer import checkpointed, operations
from torch import Tensor, nn
from torch.fx.experimental.proxy_tensor import make_fx

from csr_attention import Pattern

pyg = pytest.importorskip("torch_geometric")

from pyg_layers import DIM, EDGE_DIM, EDGES, HEADS, NODES, WIDTH, assert_same_step, close, kinds, pair, random_edges  # noqa: E402

BY_EDGE = torch.linspace(0, 2, EDGES)[:, None]


def by_edge(rows):
    """Tells the edges apart by their place."""
    return rows * BY_EDGE.to(rows).view(-1, *[1] * (rows.dim() - 1))


def overriding(name, change):
    def apply(layer):
        method = getattr(layer, name)
        setattr(layer, name, functools.wraps(method)(lambda *args, **kwargs: change(method(*args, **kwargs))))

    return apply


class Tanh(nn.Module):
    def forward(self, weight):
        return weight.tanh()


CHANGES = {
    "message": overriding("message", by_edge),
    "aggregate": overriding("aggregate", torch.tanh),
    "update": overriding("update", torch.tanh),
    "propagate": overriding("propagate", torch.tanh),
    "message hook": lambda layer: layer.register_message_forward_hook(lambda _, __, out: by_edge(out)),
    "message pre-hook": lambda layer: layer.register_message_forward_pre_hook(
        lambda _, inputs: inputs[0] | {"key_j": by_edge(inputs[0]["key_j"])}
    ),
    "aggregate hook": lambda layer: layer.register_aggregate_forward_hook(lambda _, __, out: out.tanh()),
    "propagate hook": lambda layer: layer.register_propagate_forward_hook(lambda _, __, out: out.tanh()),
    "propagate pre-hook": lambda layer: layer.register_propagate_forward_pre_hook(
        lambda _, inputs: (inputs[0].flip(0), *inputs[1:])
    ),
    "aggr_module": lambda layer: setattr(layer, "aggr_module", pyg.nn.MeanAggregation()),
    "aggr_module hook": lambda layer: layer.aggr_module.register_forward_hook(lambda _, __, out: out.tanh()),
    "lin_edge hook": lambda layer: layer.lin_edge.register_forward_hook(lambda _, __, out: by_edge(out.relu())),
    "lin_edge pre-hook": lambda layer: layer.lin_edge.register_forward_pre_hook(lambda _, args: by_edge(args[0])),
    "lin_edge backward hook": lambda layer: layer.lin_edge.register_full_backward_pre_hook(
        lambda _, grads: (by_edge(grads[0]),)
    ),
    "lin_edge.forward": lambda layer: overriding("forward", torch.tanh)(layer.lin_edge),
    "lin_edge parametrised": lambda layer: nn.utils.parametrize.register_parametrization(
        layer.lin_edge, "weight", Tanh()
    ),
}


def assert_same_on_both_graphs(ours, theirs):
    edges = random_edges()
    for graph in (edges, Pattern.from_edge_index(edges, NODES)):
        assert_same_step(ours, theirs, [torch.randn(NODES, WIDTH)], edges, with_weights=True, our_graph=graph)


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_to_an_instance(device, name, fused):
    layers = pair(device, edge_dim=EDGE_DIM)
    for layer in layers:
        CHANGES[name](layer)
    assert_same_on_both_graphs(*layers)
    assert bool(fused) == name.startswith("lin_edge")


def test_a_compiled_layer_runs_its_hooks():
    ours, theirs = pair("cpu")
    for layer in (ours, theirs):
        CHANGES["message hook"](layer)
    torch.compiler.reset()
    ours.compile(backend="eager")
    assert_same_step(ours, theirs, [torch.randn(NODES, WIDTH)], random_edges())


def with_update(base):
    class Updated(base):
        def update(self, inputs: Tensor, query: Tensor) -> Tensor:
            return inputs.tanh() + query

    return Updated


def with_propagate(base):
    class Propagated(base):
        def propagate(self, edge_index, **inputs):
            return super().propagate(edge_index, **inputs).tanh()

    return Propagated


@pytest.mark.parametrize(
    "options", [{"subclass": with_update}, {"subclass": with_propagate}, {"aggr": "max"}, {"aggr": "mean"}]
)
def test_a_subclass_or_another_aggregation(device, options):
    assert_same_on_both_graphs(*pair(device, edge_dim=EDGE_DIM, **options))


def test_a_subclass_that_leaves_the_messages_alone_is_fused(fused):
    assert_same_on_both_graphs(*pair("cpu", subclass=lambda base: type("Renamed", (base,), {})))
    assert len(fused) == 2


def test_decomposition_changes_nothing():
    """PyG's layer fails with it, since it splits the keys but not the queries."""
    ours, theirs = pair("cpu")
    ours.decomposed_layers = 2
    assert_same_on_both_graphs(ours, theirs)


def test_edge_features_that_are_added_to_the_values():
    ours, theirs = pair("cpu")
    x, edges, features = torch.randn(NODES, WIDTH), random_edges(), torch.randn(EDGES, HEADS, DIM)
    close(ours(x, edges, features), theirs(x.double(), edges, features.double()))


def test_a_padded_pattern_gives_the_same_by_messages(device):
    layer = pair(device, edge_dim=EDGE_DIM)[0]
    pattern = Pattern(torch.arange(NODES + 1) * 3, torch.randint(NODES, (EDGES,))).to(device)
    inputs = torch.randn(NODES, WIDTH, device=device), pattern, torch.randn(EDGES, EDGE_DIM, device=device), True
    expected, (_, expected_weights) = layer(*inputs)
    layer.register_message_forward_hook(lambda *_: None)
    out, (_, weights) = layer(*inputs)
    close(out, expected)
    close(weights, expected_weights)


@pytest.mark.parametrize("subclass", [lambda base: base, lambda base: type("Explained", (base,), {})])
def test_an_explainers_mask_applies_until_it_is_cleared(device, subclass, fused):
    ours, theirs = pair(device, subclass=subclass)[0], pair("cpu")[1]
    theirs.load_state_dict(ours.state_dict())
    for layer in (ours, theirs):
        pyg.explain.algorithm.utils.set_masks(layer, BY_EDGE[:, 0].to(layer.lin_key.weight), random_edges())
    assert_same_on_both_graphs(ours, theirs)
    for layer in (ours, theirs):
        pyg.explain.algorithm.utils.clear_masks(layer)
    assert_same_on_both_graphs(ours, theirs)
    assert len(fused) == 2


def test_gnn_explainer_finds_the_same_edges():
    x, edges, masks = torch.randn(NODES, WIDTH), random_edges(), []
    task = {"mode": "regression", "task_level": "node", "return_type": "raw"}
    for layer in pair("cpu"):
        torch.manual_seed(0)
        explainer = pyg.explain.Explainer(layer.float(), pyg.explain.GNNExplainer(2), "model", task, None, "object")
        masks.append(explainer(x, edges, index=0).edge_mask)
    close(*masks)


class Model(nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x: Tensor, edges: Tensor, features: Tensor) -> Tensor:
        _, (_, weights) = self.conv((x, x), edges, features, return_attention_weights=True)
        return self.conv(x, edges, features).relu() + weights[0, 0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "capture",
    [
        lambda model, inputs: torch.jit.script(model),
        torch.jit.trace,
        lambda model, inputs: make_fx(model)(*inputs),
        lambda model, inputs: torch.export.export(model, inputs).module(),
    ],
    ids=["script", "trace", "make_fx", "export"],
)
@kinds
def test_a_captured_model_follows_each_new_graph(capture, kind, fused):
    options = {"beta": True} if kind == "TransformerConv" else {"residual": True}
    ours, theirs = map(Model, pair("cpu", kind=kind, edge_dim=EDGE_DIM, **options))
    x, features, edges = torch.randn(NODES, WIDTH), torch.randn(EDGES, EDGE_DIM), random_edges()
    captured, expected = capture(ours, (x, random_edges(), features)), theirs(x.double(), edges, features.double())
    close(captured(x, edges, features), expected)
    fused.clear()
    close(ours(x, edges, features), expected)
    assert len(fused) == 2


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_subclass():
    ours, theirs = pair("cpu", subclass=with_update)
    x, edges = torch.randn(NODES, WIDTH), random_edges()
    close(torch.jit.script(ours)(x, edges), theirs(x.double(), edges))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))])
def test_a_copy_can_pass_messages(clone):
    assert_same_on_both_graphs(*map(clone, pair("cpu", aggr="max")))


FORMS = {
    "edge_index": lambda edges: edges,
    "EdgeIndex": pyg.EdgeIndex,
    "Pattern": lambda edges: Pattern.from_edge_index(edges, NODES),
    "adj_t": lambda edges: torch.sparse_coo_tensor(edges, edges[0] * 1.0, (NODES, NODES)).coalesce().to_sparse_csr(),
}


@pytest.mark.parametrize(("form", "aggr"), [*((form, "add") for form in FORMS), ("Pattern", "mean")])
def test_dispatch_modes_see_nothing_of_the_conversion(device, form, aggr):
    layer, edges = pair(device, edge_dim=EDGE_DIM, aggr=aggr)[0], random_edges().unique(dim=1).contiguous().to(device)
    x = torch.randn(NODES, WIDTH, device=device, requires_grad=True)
    features = torch.randn(edges.shape[1], EDGE_DIM, device=device)

    def on_a_new_graph():
        graph = FORMS[form](edges.clone())
        return lambda x: layer(x, graph, features).sin().sum()

    step = on_a_new_graph()
    assert operations(lambda: step(x)) == operations(lambda: step(x))
    close(*(torch.autograd.grad(loss, x)[0] for loss in (checkpointed(on_a_new_graph(), x), step(x))))


def warnings_of(layer, *inputs):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            layer(*inputs)
    return [str(warning.message) for warning in caught if "Pattern" in str(warning.message)]


@pytest.mark.parametrize("aggr", ["add", "mean"])
def test_features_of_a_changed_pattern_follow_its_entries_with_a_warning(device, aggr):
    ours, theirs = pair(device, edge_dim=EDGE_DIM, aggr=aggr)
    edges, x, features = torch.tensor([[1, 2, 0], [2, 0, 1]]), torch.randn(3, WIDTH), torch.randn(3, EDGE_DIM)
    expected = theirs(x.double(), edges, features.double())
    x, features, pattern = x.to(device), features.to(device), Pattern.from_edge_index(edges.to(device), 3)
    changed = pattern.without_self_loops()
    for right in (pattern, Pattern.from_edge_index(changed.to_edge_index(), 3).without_self_loops(), pattern | pattern):
        assert warnings_of(ours, x, right, features) == []
    (message,) = warnings_of(ours, x, changed, features)
    assert "pattern.align(edge_attr)" in message
    close(ours(x, changed, changed.align(features)), expected)
    assert len(warnings_of(copy.deepcopy(ours), x, pattern.transpose(), features)) == 1


@pytest.mark.parametrize("aggr", ["add", "mean"])
def test_the_rows_of_a_pattern_are_the_targets_whatever_the_flow(device, aggr):
    ours, theirs = pair(device, flow="target_to_source", aggr=aggr)
    edges, x = random_edges(), torch.randn(NODES, WIDTH)
    both_ways, pattern = (
        Pattern.from_edge_index(e.to(device), NODES) for e in (torch.cat([edges, edges.flip(0)], 1), edges)
    )
    assert warnings_of(ours, x.to(device), both_ways) == []
    (message,) = warnings_of(ours, x.to(device), pattern)
    assert "flip(0)" in message
    close(ours(x.to(device), pattern), theirs(x.double(), edges.flip(0)))
