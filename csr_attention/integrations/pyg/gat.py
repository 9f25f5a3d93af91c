"""`GATConv`: a score is a leaky sum of one number for each end of the edge, and one for its features."""

from collections.abc import Callable

import torch
import torch_geometric.nn
from torch import Tensor
from torch.nn.functional import leaky_relu, linear
from torch_geometric.typing import Size, SparseTensor

from .additive import Additive
from .layer import Graph, Result, Step, check_nodes, overload
from .routes import Formula, Route

Nodes = Tensor | tuple[Tensor, Tensor | None]


class GATConv(Additive, torch_geometric.nn.GATConv):
    """`torch_geometric.nn.GATConv` computed by `sparse_attention`, with the same arguments and state dict.

    Whatever needs the messages themselves, such as an override, a hook or an explainer, runs as PyG's own code.

    Args:
        engine: As in `sparse_attention`.
    """

    # PyG takes the signatures of the methods that it generates from these comments:
    # edge_updater_type: (alpha: OptPairTensor, edge_attr: OptTensor)
    # propagate_type: (x: OptPairTensor, alpha: Tensor)
    _original = torch_geometric.nn.GATConv

    @overload
    def forward(
        self,
        x: Nodes,
        edge_index: Graph,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: None = None,
    ) -> Tensor:
        pass

    @overload
    def forward(  # noqa: F811
        self,
        x: Nodes,
        edge_index: Tensor,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool = True,
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        pass

    @overload
    def forward(  # noqa: F811
        self,
        x: Nodes,
        edge_index: SparseTensor,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool = True,
    ) -> tuple[Tensor, SparseTensor]:
        pass

    def forward(  # noqa: F811
        self,
        x: Nodes,
        edge_index: Graph,
        edge_attr: Tensor | None = None,
        size: Size = None,
        return_attention_weights: bool | None = None,
    ) -> Result:
        """Each target node attends to the sources of its incoming edges.

        Args:
            x: `[nodes, in_channels]`, or a pair of sources and targets, of which the second may be None.
            edge_index: As in `TransformerConv`.
            edge_attr: `[E, edge_dim]` or `[E]`.
            size: The numbers of sources and targets.
            return_attention_weights: If True, also returns `(edge_index, weights)`, with any new self loops. The
                weights are `[E, heads]`, after dropout.
        """
        target: Tensor | None = None
        if isinstance(x, Tensor):
            source, target = x, x
        else:
            source, target = x
        if not torch.jit.is_scripting():
            check_nodes(source, source if target is None else target)
        first, second = self._project(source, target)
        if torch.jit.is_scripting():
            out, graph, weights = self._pass_messages(edge_index, edge_attr, first, second, size)
        else:
            return_attention_weights = True if return_attention_weights else None
            sizes = first.shape[0], second.shape[0] if second is not None else size[1] if size else first.shape[0]
            may_fuse = size is None or tuple(size) == sizes
            nodes, with_weights = (first, second, size), return_attention_weights is not None
            out, graph, weights = self._run_between(edge_index, edge_attr, nodes, sizes, with_weights, may_fuse)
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

    def _project(self, source: Tensor, target: Tensor | None) -> tuple[Tensor, Tensor | None]:
        second: Tensor | None = None
        if self.lin is not None:
            first = self.lin(source)
            if target is not None:
                second = first if target is source else self.lin(target)
        else:
            first = self.lin_src(source)
            if target is not None:
                second = self.lin_dst(target)
        return first, second

    def _pass_messages(
        self, graph: Graph, edge_attr: Tensor | None, first: Tensor, second: Tensor | None, size: Size
    ) -> tuple[Tensor, Graph, Tensor | None]:
        first, loops = first.view(-1, self.heads, self.out_channels), first.size(0)
        of_second: Tensor | None = None
        if second is not None:
            second, loops = second.view(-1, self.heads, self.out_channels), min(loops, second.size(0))
            of_second = (second * self.att_dst).sum(-1)
        if self.add_self_loops:
            graph, edge_attr = self._with_loops(graph, edge_attr, loops if size is None else min(size))
        ends = (first * self.att_src).sum(-1), of_second
        weights = self.edge_updater(graph, alpha=ends, edge_attr=edge_attr, size=size)
        return self.propagate(graph, x=(first, second), alpha=weights, size=size), graph, weights

    def _attend(
        self, route: Route, features: Tensor | None, step: Step, formula: Callable[..., Formula]
    ) -> tuple[Tensor, Tensor | None]:
        (first, second, _), slope = step.nodes, self.negative_slope
        if second is first:
            key, query = linear(first, _block_diagonal(torch.cat([self.att_src, self.att_dst]))).chunk(2, 1)
        elif second is None:
            key, query = linear(first, _block_diagonal(self.att_src)), first.new_zeros(step.reading.targets, self.heads)
        else:
            key, query = linear(first, _block_diagonal(self.att_src)), linear(second, _block_diagonal(self.att_dst))
        scores = formula(
            bias=None if features is None else self._edge_scores(features),
            product_mod=lambda q, k, e, h, d: q + k,
            score_mod=lambda score, b, h, i, j: leaky_relu(score, slope),
        )
        return route.attend(query, key, first, scores)

    def _edge_scores(self, features: Tensor) -> Tensor:
        """`[E, H]`. The attention vectors go into `lin_edge` first, so that no edge is ever `H * D` wide."""
        lin_edge, vectors = self.lin_edge, _block_diagonal(self.att_edge)
        return linear(features, vectors @ lin_edge.weight, None if lin_edge.bias is None else vectors @ lin_edge.bias)


def _block_diagonal(vectors: Tensor) -> Tensor:
    """`[K, H, D]` as the `[K * H, H * D]` matrix that multiplies each head of a row by that head's vectors."""
    return torch.diag_embed(vectors.mT, dim1=1, dim2=2).view(-1, vectors.shape[1] * vectors.shape[2])
