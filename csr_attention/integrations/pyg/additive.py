"""What GAT and GATv2 share: their self loops, their edge features, and what follows attention."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch_geometric.typing import SparseTensor, torch_sparse
from torch_geometric.utils import add_self_loops, remove_self_loops
from torch_geometric.utils.loop import compute_loop_attr

from .graphs import Reading, plain_edges
from .layer import Graph, Layer, Step, check_features
from .routes import Formula, Route


class Additive(Layer):
    """Its subclasses supply `_attend`."""

    def _run_between(
        self,
        graph: Graph,
        edge_attr: Any,
        nodes: tuple[Any, ...],
        sizes: tuple[int, int],
        with_weights: bool,
        may_fuse: bool,
    ) -> tuple[Tensor, Any, Tensor | None]:
        """`sizes` count the sources and the targets."""
        (sources, targets), flipped = sizes, self.flow == "target_to_source"
        may_fuse = may_fuse and (not flipped or sources == targets)  # else PyG takes one size for the other
        reading = Reading(targets, sources, flipped, min(sources, targets) if self.add_self_loops else None)
        if edge_attr is not None and self.lin_edge is not None:
            edge_attr = edge_attr[:, None] if edge_attr.dim() == 1 else edge_attr
            may_fuse = may_fuse and self._projects_edges(edge_attr)
        return self._run(graph, edge_attr, Step(nodes, reading, with_weights, may_fuse))

    def _takes(self, adjacency: Tensor, edge_attr: Tensor | None, step: Step) -> bool:
        return adjacency.dim() == 2 and edge_attr is None and not step.with_weights

    def _fused(
        self, route: Route, graph: Any, edge_attr: Tensor | None, step: Step
    ) -> tuple[Tensor, Any, Tensor | None]:
        loops, features = step.reading.loops, None
        if edge_attr is not None and self.lin_edge is not None:
            check_features(edge_attr, route.count - (loops or 0), self.lin_edge.weight.shape[1], graph.device)
            edge_attr = edge_attr if loops is None else self._with_loop_features(route, graph, edge_attr, loops)
            features = route.take(edge_attr)
        formula = partial(Formula, self.heads, self._dropout_p(), "dropped" if step.with_weights else None)
        out, weights = self._attend(route, features, step, formula)
        if weights is None or loops is None:
            return out, graph, weights
        edges = plain_edges(graph)
        is_kept = torch.nn.functional.pad(edges[0] != edges[1], (0, loops), value=True)
        return out, self._with_loops(graph, None, loops)[0], weights[is_kept]

    def _attend(
        self, route: Route, features: Tensor | None, step: Step, formula: Callable[..., Formula]
    ) -> tuple[Tensor, Tensor | None]:
        raise NotImplementedError

    def _with_loop_features(self, route: Route, graph: Tensor, edge_attr: Tensor, loops: int) -> Tensor:
        """Those of the new loops follow the edges'. The old loops keep their rows, since dropping them would wait."""
        edges = plain_edges(graph)
        ends = edges.long().clamp(0, loops)  # a spare node takes what must not count
        if route.may_drop_loops:
            is_loop = edges[0] == edges[1]
            edge_attr, ends = edge_attr.masked_fill(is_loop[:, None], 0), ends.masked_fill(is_loop, loops)
        if not isinstance(self.fill_value, str):
            return torch.cat([edge_attr, compute_loop_attr(edges, edge_attr, loops, False, self.fill_value)])
        return torch.cat([edge_attr, compute_loop_attr(ends, edge_attr, loops + 1, False, self.fill_value)[:loops]])

    def _with_loops(self, graph: Graph, edge_attr: Tensor | None, loops: int) -> tuple[Graph, Tensor | None]:
        """By PyG's own functions."""
        if isinstance(graph, Tensor):
            edges, edge_attr = remove_self_loops(graph, edge_attr)
            edges, edge_attr = add_self_loops(edges, edge_attr, fill_value=self.fill_value, num_nodes=loops)
            return edges, edge_attr
        if self.edge_dim is not None:
            raise NotImplementedError(
                "add_self_loops cannot give features to a SparseTensor's loops; pass an edge_index"
            )
        assert isinstance(graph, SparseTensor)
        return torch_sparse.set_diag(graph), edge_attr

    def _finished(self, out: Tensor, target: Tensor | None) -> Tensor:
        out = self._joined_heads(out)
        if self.res is not None:  # noqa: SIM102  # TorchScript skips only this very form
            if target is not None:
                out = out + self.res(target)
        return out if self.bias is None else out + self.bias
