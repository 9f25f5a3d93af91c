"""`GATv2Conv`: a score is a learnt vector's product with the leaky sum of both ends and the edge's features."""

from collections.abc import Callable

import torch
import torch_geometric.nn
from torch import Tensor
from torch.nn.functional import leaky_relu
from torch_geometric.typing import SparseTensor

from ...call.projection import EdgeProjection
from .additive import Additive
from .layer import Graph, Result, Step, check_nodes, overload
from .routes import Formula, Route

Nodes = Tensor | tuple[Tensor, Tensor]


class GATv2Conv(Additive, torch_geometric.nn.GATv2Conv):
    """`torch_geometric.nn.GATv2Conv` computed by `sparse_attention`, with the same arguments and state dict.

    Whatever needs the messages themselves, such as an override, a hook or an explainer, runs as PyG's own code.

    Args:
        engine: As in `sparse_attention`.
    """

    # PyG takes the signatures of the methods that it generates from these comments:
    # edge_updater_type: (x: PairTensor, edge_attr: OptTensor)
    # propagate_type: (x: PairTensor, alpha: Tensor)
    _original = torch_geometric.nn.GATv2Conv

    @overload
    def forward(
        self, x: Nodes, edge_index: Graph, edge_attr: Tensor | None = None, return_attention_weights: None = None
    ) -> Tensor:
        pass

    @overload
    def forward(  # noqa: F811
        self, x: Nodes, edge_index: Tensor, edge_attr: Tensor | None = None, return_attention_weights: bool = True
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        pass

    @overload
    def forward(  # noqa: F811
        self, x: Nodes, edge_index: SparseTensor, edge_attr: Tensor | None = None, return_attention_weights: bool = True
    ) -> tuple[Tensor, SparseTensor]:
        pass

    def forward(  # noqa: F811
        self, x: Nodes, edge_index: Graph, edge_attr: Tensor | None = None, return_attention_weights: bool | None = None
    ) -> Result:
        """As in `GATConv`, but both of a pair of nodes are needed."""
        if isinstance(x, Tensor):
            source, target = x, x
        else:
            source, target = x
        if not torch.jit.is_scripting():
            check_nodes(source, target)
        first = self.lin_l(source)
        second = first if self.share_weights and target is source else self.lin_r(target)
        if torch.jit.is_scripting():
            out, graph, weights = self._pass_messages(edge_index, edge_attr, first, second)
        else:
            if edge_attr is not None and self.lin_edge is None:
                raise ValueError("edge_attr was given, but the layer has no edge_dim; build it with one")
            return_attention_weights = True if return_attention_weights else None
            sizes, with_weights = (first.shape[0], second.shape[0]), return_attention_weights is not None
            out, graph, weights = self._run_between(edge_index, edge_attr, (first, second), sizes, with_weights, True)
        out = self._finished(out, target)

        if isinstance(return_attention_weights, bool):
            assert weights is not None
            if isinstance(edge_index, SparseTensor):
                assert isinstance(graph, SparseTensor)
                return out, graph.set_value(weights, layout="coo")
            if torch.jit.is_scripting():
                assert isinstance(graph, Tensor)
            return out, (graph, weights)
        return out

    def _pass_messages(
        self, graph: Graph, edge_attr: Tensor | None, first: Tensor, second: Tensor
    ) -> tuple[Tensor, Graph, Tensor | None]:
        if self.add_self_loops:
            graph, edge_attr = self._with_loops(graph, edge_attr, min(first.size(0), second.size(0)))
        x = first.view(-1, self.heads, self.out_channels), second.view(-1, self.heads, self.out_channels)
        weights = self.edge_updater(graph, x=x, edge_attr=edge_attr)
        return self.propagate(graph, x=x, alpha=weights), graph, weights

    def _attend(
        self, route: Route, features: Tensor | None, step: Step, formula: Callable[..., Formula]
    ) -> tuple[Tensor, Tensor | None]:
        key, query = step.nodes
        vectors, slope = self.att.squeeze(0), self.negative_slope
        if features is None:
            scores = formula(product_mod=lambda q, k, e, h, d: vectors[h, d] * leaky_relu(q + k, slope))
        else:
            scores = formula(
                edges=EdgeProjection(features, self.lin_edge.weight, self.lin_edge.bias),
                product_mod=lambda q, k, e, h, d: vectors[h, d] * leaky_relu(q + k + e, slope),
            )
        return route.attend(query, key, key, scores)
