"""`TransformerConv`: dot products, with edge features added to keys and values."""

from collections.abc import Sequence
from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor
from torch_geometric.typing import SparseTensor

from ...call.projection import EdgeProjection
from . import linears, rooted
from .fusion import can_fuse
from .graphs import Reading, check_graph
from .layer import Graph, Layer, Result, Step, check_features, check_nodes, overload
from .routes import Formula, Route

Nodes = Tensor | tuple[Tensor, Tensor]


class TransformerConv(Layer, torch_geometric.nn.TransformerConv):
    """`torch_geometric.nn.TransformerConv` computed by `sparse_attention`, with the same arguments and state dict.

    Whatever needs the messages themselves, such as an override, a hook or an explainer, runs as PyG's own code.

    Args:
        engine: As in `sparse_attention`.
    """

    # PyG takes the signature of the method that it generates from this comment:
    # propagate_type: (query: Tensor, key: Tensor, value: Tensor, edge_attr: OptTensor)
    _original = torch_geometric.nn.TransformerConv
    _alpha: Tensor | None  # TorchScript sees only the annotations of the first class that has any

    def __setstate__(self, state: dict[str, Any]) -> None:
        state["inspector"]._source_dict.pop("TransformerConv", None)  # an older copy may lack the comment above
        super().__setstate__(state)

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
        """Each target node attends to the sources of its incoming edges.

        Args:
            x: `[nodes, in_channels]`, or a pair of sources and targets.
            edge_index: `[2, E]`, in any order and with any repeats; a sparse `adj_t`; or a `Pattern`, whose rows are
                the targets whatever the `flow`.
            edge_attr: `[E, edge_dim]`. With a `Pattern`, in the order of its source if it has an `order`.
            return_attention_weights: As in PyG, any bool, even False, also returns `(edge_index, weights)`, where
                the weights are `[E, heads]`, before dropout.
        """
        if isinstance(x, Tensor):
            source, target = x, x
        else:
            source, target = x
        if torch.jit.is_scripting():
            query, key, value, root = self._project(source, target)
            out, _, weights = self._pass_messages(edge_index, edge_attr, query, key, value)
        else:
            check_nodes(source, target)
            if source is target and return_attention_weights is None:
                found = self._by_one_node(target, edge_index, edge_attr)
                if found is not None:
                    return found
            query, key, value, root = self._project_at_once(source, target) or self._project(source, target)
            reading = Reading(query.shape[0], key.shape[0], self.flow == "target_to_source")
            step = Step((query, key, value), reading, return_attention_weights is not None)
            out, _, weights = self._run(edge_index, edge_attr, step)
        out = self._with_root(self._joined_heads(out), root)

        if isinstance(return_attention_weights, bool):
            assert weights is not None
            if isinstance(edge_index, SparseTensor):
                return out, edge_index.set_value(weights, layout="coo")
            return out, (edge_index, weights)
        return out

    def _by_one_node(self, nodes: Tensor, graph: Graph, edge_attr: Any) -> Tensor | None:
        """The output by a shorter way, for the usual layer while it trains on a small graph."""
        if not (torch.is_grad_enabled() and linears.is_unwatched(nodes) and can_fuse(self, self._original)):
            return None
        if not (self.concat and self.root_weight and self.lin_beta is None) or self.engine == "staged":
            return None
        if type(graph) is not Tensor or graph.layout != torch.strided:
            return None
        is_table = type(edge_attr) is Tensor and edge_attr.dim() == 2
        if not (edge_attr is None or (is_table and self._projects_edges(edge_attr))):
            return None
        reading = Reading(nodes.shape[0], nodes.shape[0], self.flow == "target_to_source")
        check_graph(graph, reading, nodes.device)
        # A large graph is converted here too. Its projections then keep the GPU busy after the wait.
        route: Any = self._route(graph, Step((nodes,), reading, False))
        if not (parameters := linears.joined([self.lin_query, self.lin_key, self.lin_value, self.lin_skip], nodes)):
            return None
        edges: Any = self._edge_term(route, edge_attr, graph.device)
        attention = rooted.Attention(route.pattern, self.engine, self.heads, self.out_channels, self._dropout_p())
        return rooted.output(attention, torch.nn.functional.linear(nodes, *parameters), edges)

    def _project(self, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        query, key, value = self.lin_query(target), self.lin_key(source), self.lin_value(source)
        root: Tensor | None = self.lin_skip(target) if self.root_weight else None
        return query, key, value, root

    def _project_at_once(self, source: Tensor, target: Tensor) -> Sequence[Any] | None:
        """The same, where there is a quicker way."""
        maps = [self.lin_query, self.lin_key, self.lin_value, *([self.lin_skip] if self.root_weight else [])]
        found = linears.applied(maps, target) if source is target else None
        return found if found is None or self.root_weight else (*found, None)

    def _pass_messages(
        self, graph: Graph, edge_attr: Tensor | None, query: Tensor, key: Tensor, value: Tensor
    ) -> tuple[Tensor, Graph, Tensor | None]:
        query, key, value = [rows.view(-1, self.heads, self.out_channels) for rows in (query, key, value)]
        out = self.propagate(graph, query=query, key=key, value=value, edge_attr=edge_attr)
        weights = self._alpha
        self._alpha = None
        return out, graph, weights

    def _takes(self, adjacency: Tensor, edge_attr: Tensor | None, step: Step) -> bool:
        return adjacency.dim() <= 3

    def _fused(
        self, route: Route, graph: Any, edge_attr: Tensor | None, step: Step
    ) -> tuple[Tensor, Any, Tensor | None]:
        if edge_attr is None and isinstance(graph, Tensor) and graph.dim() == 3:
            edge_attr = graph.values()
        formula = Formula(
            self.heads,
            self._dropout_p(),
            "undropped" if step.with_weights else None,
            scale=self.out_channels**-0.5,
            edges=self._edge_term(route, edge_attr, graph.device),
            edges_in_values=True,
        )
        query, key, value = step.nodes
        out, weights = route.attend(query, key, value, formula)
        return out, graph, weights

    def _edge_term(
        self, route: Route, edge_attr: Tensor | None, device: torch.device
    ) -> Tensor | EdgeProjection | None:
        lin_edge = self.lin_edge
        if (edge_attr is None) != (lin_edge is None):
            raise ValueError(
                f"edge_attr must be passed exactly when the layer has an edge_dim, but edge_dim is {self.edge_dim} "
                f"and edge_attr is {'None' if edge_attr is None else 'given'}"
            )
        if edge_attr is None:
            return None
        if self._projects_edges(edge_attr):
            weight = lin_edge.weight
            check_features(edge_attr, route.count, weight.shape[1], device)
            return EdgeProjection(route.take(edge_attr), weight, lin_edge.bias)
        width = self.heads * self.out_channels
        projected = lin_edge(edge_attr).view(-1, width)  # it sees the edges as PyG would show them
        check_features(projected, route.count, width, device)
        return route.take(projected)

    def _with_root(self, out: Tensor, root: Tensor | None) -> Tensor:
        if root is None:
            return out
        if self.lin_beta is None:
            return out + root
        gate = self.lin_beta(torch.cat([out, root, out - root], dim=1)).sigmoid()
        return gate * root + (1 - gate) * out
