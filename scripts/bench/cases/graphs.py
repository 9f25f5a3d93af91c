"""Jobs on graphs, and single `TransformerConv` layers on the workloads' graphs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.func import functional_call
from torch.nn.functional import leaky_relu, linear

from csr_attention import Pattern, sparse_attention

from .. import reference
from ..case import Case, Contestant, Entry, Maker, Setup, by_autograd
from ..peers import require
from ..peers.specialists import anemoi
from .patterns import nearest
from .workloads import WORKLOADS

GRAPHS = [name for name, workload in WORKLOADS.items() if workload.layout.node_major]
USUAL_GRAPHS = ["graph-hubs", "mesh-knn"]
SLOPE = 0.2


def convolutions(
    edges: Tensor, nodes: int, width: int, heads: int, dtype: torch.dtype, *, edge_dim: int, depth: int, is_new: bool
) -> Case:
    """`TransformerConv` layers over one graph. A step adds the gradients of the sum to `x` and every parameter."""
    pyg, device = require("torch_geometric", "torch-geometric"), edges.device
    from csr_attention.integrations.pyg import TransformerConv

    x = torch.randn(nodes, width, device=device, dtype=dtype, requires_grad=True)
    features: Any = torch.randn(edges.shape[1], edge_dim, device=device, dtype=dtype) if edge_dim else None
    options = {"in_channels": width, "out_channels": width // heads, "heads": heads, "edge_dim": edge_dim or None}
    theirs = torch.nn.ModuleList(pyg.nn.TransformerConv(**options) for _ in range(depth)).to(device, dtype)
    # Biases are not checked: the keys' has a gradient of zero, against which no error is small.
    inputs = [x, *(parameter for parameter in theirs.parameters() if parameter.dim() == 2)]

    def contestant(layers: Any, apply: Callable[[Any, Tensor], Tensor] | None = None) -> Contestant:
        def forward() -> Tensor:
            hidden, graph = x, edges.clone() if is_new else edges
            for layer in layers:
                hidden = apply(layer, hidden) if apply else layer(hidden, graph, features)
            return hidden

        def results(grad: Tensor) -> tuple[Tensor, ...]:
            out = forward()
            return out, *torch.autograd.grad(out, inputs, grad)

        return Contestant(lambda: forward().sum().backward(), results, inputs)

    def ours(engine: str) -> Contestant:
        layers = torch.nn.ModuleList(TransformerConv(**options, engine=engine) for _ in range(depth))
        layers.load_state_dict(theirs.state_dict(keep_vars=True), assign=True)  # the very same parameters
        return contestant(layers)

    def formula(rows: Tensor, precision: torch.dtype) -> Tensor:
        """PyG's layers on the part of the graph that reaches those rows."""
        part, graph, places, is_inside = pyg.utils.k_hop_subgraph(rows, depth, edges, True, nodes)
        hidden, inside = x[part].to(precision), features[is_inside].to(precision) if edge_dim else None
        for layer in theirs:
            parameters = {name: parameter.to(precision) for name, parameter in layer.named_parameters()}
            hidden = functional_call(layer, parameters, (hidden, graph, inside))
        return hidden[places]

    others: dict[str, Maker] = {
        "pyg": lambda: contestant(theirs),
        "anemoi": lambda: contestant(theirs, anemoi(edges, features, nodes)),
    }
    return Case(inputs, formula, ours, others, int(edges[1].bincount().argmax()), rounds=depth > 1)


def molecules(s: Setup) -> Case:
    """A new batch of 256 molecules, with bond features, on every step."""
    count = s.rows(256 * 24, 256 * 24) // 24
    edges = torch.randint(24, (2, count, 52), device=s.device) + 24 * torch.arange(count, device=s.device)[:, None]
    return convolutions(edges.flatten(1), count * 24, 128, 8, torch.float32, edge_dim=16, depth=3, is_new=True)


def sampled(s: Setup) -> Case:
    """A new sampled neighbourhood on every step: 30,000 nodes with 10 sources each, among 200,000."""
    nodes = s.rows(200_000, 20_000)
    targets = torch.arange(nodes * 3 // 20, device=s.device).repeat_interleave(10)
    edges = torch.stack([torch.randint_like(targets, nodes), targets])
    return convolutions(edges, nodes, 128, 4, torch.float32, edge_dim=0, depth=3, is_new=True)


def weather(s: Setup) -> Case:
    """A fixed mesh of 40,000 nodes with 8 neighbours and 11 edge features, at width 1,024."""
    nodes = round(s.rows(40_000, 1024) ** 0.5) ** 2
    edges = torch.stack(nearest(nodes, 8)[::-1]).to(s.device)
    return convolutions(edges, nodes, 1024, 16, s.dtype(), edge_dim=11, depth=3, is_new=False)


def layer(graph: str, edge_dim: int, s: Setup) -> Case:
    """One layer on a graph that it has seen, whose edges are sorted by source as in PyG's data sets."""
    workload = WORKLOADS[graph]
    layout, nodes = workload.layout, workload.rows(s)
    offset, columns = (t.flatten().long() for t in workload.csr(nodes, s.device))
    sources, order = columns.sort(stable=True)
    edges = torch.stack([sources, torch.repeat_interleave(offset.diff())[order]])
    width, dtype = layout.heads * layout.dim, s.dtype(layout.dtype)
    return convolutions(edges, nodes, width, layout.heads, dtype, edge_dim=edge_dim, depth=1, is_new=False)


def additive(version: int, s: Setup) -> Case:
    """The attention of one GAT or GATv2 layer on graph-hubs: 8 heads of 32, after the projections."""
    problem = WORKLOADS["graph-hubs"].problem(s)
    target, source = problem.qkv[:2]
    problem.qkv = target, source, source
    # On this grid sums are exact in 16 bits. Rounding would move some across the kink, and blunt the check.
    for rows in (target, source):
        rows.detach().mul_(4).round_().div_(4)
    inputs = [target, source, (torch.randint(-1, 2, (8, 32), device=s.device).to(target.dtype) / 4).requires_grad_()]
    nodes, ((rows, columns),) = problem.num_rows, problem.pairs()

    def edge_scores(target: Tensor, source: Tensor, weight: Tensor) -> Tensor:
        """`[E, H]`."""
        target, source = _by_node(target), _by_node(source)
        if version == 2:
            return (leaky_relu(target.index_select(0, rows) + source.index_select(0, columns), SLOPE) * weight).sum(-1)
        target, source = (target * weight).sum(-1), (source * weight).sum(-1)
        return leaky_relu(target.index_select(0, rows) + source.index_select(0, columns), SLOPE)

    def dense_scores(target: Tensor, source: Tensor, i: Tensor, j: Tensor) -> Tensor:
        weight = inputs[2].to(target.dtype)[:, None]
        if version == 2:
            return (leaky_relu(target[:, :, :, None] + source[:, :, None], SLOPE) * weight[:, None]).sum(-1)
        return leaky_relu((target * weight).sum(-1)[..., None] + (source * weight).sum(-1)[:, :, None], SLOPE)

    def ours(engine: str) -> Contestant:
        call = partial(sparse_attention, offset=Pattern(problem.offset, problem.columns), scale=1.0, engine=engine)

        def gat(target: Tensor, source: Tensor, weight: Tensor) -> Tensor:
            by_head = torch.block_diag(*weight)  # one matrix product for each end, as in our GATConv
            query, key = (linear(_by_node(nodes).flatten(1), by_head).T[None, ..., None] for nodes in (target, source))
            return call(
                query, key, source, product_mod=lambda q, k, e, h, d: q + k,
                score_mod=lambda score, b, h, i, j: leaky_relu(score, SLOPE),
            )  # fmt: skip

        def gatv2(target: Tensor, source: Tensor, weight: Tensor) -> Tensor:
            return call(
                target, source, source, product_mod=lambda q, k, e, h, d: weight[h, d] * leaky_relu(q + k, SLOPE)
            )

        return by_autograd(gat if version == 1 else gatv2, inputs)

    def theirs(*, compiled: bool) -> Contestant:
        edge_softmax = require("torch_geometric.utils", "torch-geometric").softmax

        def attend(target: Tensor, source: Tensor, weight: Tensor) -> Tensor:
            weights = edge_softmax(edge_scores(target, source, weight), rows, num_nodes=nodes)
            messages = _by_node(source).index_select(0, columns) * weights[..., None]
            return torch.zeros_like(_by_node(target)).index_add_(0, rows, messages).transpose(0, 1)[None]

        return by_autograd(torch.compile(attend, dynamic=False) if compiled else attend, inputs)

    others: dict[str, Maker] = {"pyg": partial(theirs, compiled=False), "pyg-compiled": partial(theirs, compiled=True)}
    formula = reference.attention(problem.qkv, problem.counts, dense_scores)
    return Case(inputs, formula, ours, others, problem.longest_row, rounds=True)


def _by_node(tensor: Tensor) -> Tensor:
    return tensor.squeeze(0).transpose(0, 1)


def layer_name(graph: str, edge_dim: int) -> str:
    return f"conv-{graph}-{edge_dim}"


def layer_entries(edge_dims: Sequence[int]) -> dict[str, Entry]:
    return {
        layer_name(graph, edge_dim): Entry(
            "layers" if graph in USUAL_GRAPHS else "more layers",
            partial(layer, graph, edge_dim),
            ("pyg", "anemoi") if edge_dim else ("pyg",),
        )
        for graph in GRAPHS
        for edge_dim in edge_dims
    }


ENTRIES = {
    "molecules": Entry("jobs", molecules, ("pyg",), "pyg"),
    "sampled": Entry("jobs", sampled, ("pyg",), "pyg"),
    "weather": Entry("jobs", weather, ("pyg", "anemoi"), "pyg"),
    "gat": Entry("jobs", partial(additive, 1), ("pyg", "pyg-compiled"), "pyg-compiled"),
    "gatv2": Entry("jobs", partial(additive, 2), ("pyg", "pyg-compiled"), "pyg-compiled"),
}
