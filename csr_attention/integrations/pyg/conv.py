"""The layer."""

from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor

from ...call import checks
from ...functional import attention_weights, sparse_attention
from ...pattern import Pattern
from .edges import Edges, attend_in_stages
from .graphs import pattern_of

_HOOKS = tuple(
    f"_{step}_forward{when}_hooks" for step in ("propagate", "message", "aggregate") for when in ("_pre", "")
)


class TransformerConv(torch_geometric.nn.TransformerConv):
    """`torch_geometric.nn.TransformerConv` computed by `sparse_attention`, with the same arguments and state dict.

    Args:
        engine: As in `sparse_attention`.
    """

    def __init__(self, *args: Any, engine: str = "auto", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.aggr not in ("add", "sum"):
            raise ValueError(f"aggr must be 'add', since attention is a weighted sum, got {self.aggr!r}; leave it out")
        self.engine = engine

    def forward(
        self,
        x: Tensor | tuple[Tensor, Tensor],
        edge_index: Tensor | Pattern,
        edge_attr: Tensor | None = None,
        return_attention_weights: bool | None = None,
    ) -> Any:
        """Each target node attends to the sources of its incoming edges.

        Args:
            x: `[nodes, in_channels]`, or a pair of sources and targets.
            edge_index: `[2, E]`, in any order and with any repeats; a torch sparse `adj_t`; or a `Pattern`.
            edge_attr: `[E, edge_dim]`. With a `Pattern`, in the order of its source if it has an `order`.
            return_attention_weights: As in PyG, any bool, even False, also returns `(edge_index, weights)`, where
                the weights are `[E, heads]`, before dropout.
        """
        self._check_unhooked()
        source, target = (x, x) if isinstance(x, Tensor) else x
        pattern = self._pattern(edge_index, source, target)
        features = self._edge_features(edge_attr, edge_index, pattern)
        query, key, value = map(self._by_head, (self.lin_query(target), self.lin_key(source), self.lin_value(source)))
        with_weights = isinstance(return_attention_weights, bool)
        out, weights = self._attend(query, key, value, pattern, features, with_weights)

        out = out.squeeze(0).transpose(0, 1)
        out = self._with_root(out.flatten(1) if self.concat else out.mean(1), target)
        if weights is None or not with_weights:
            return out
        weights = weights.squeeze(0).T
        if pattern.order is not None:
            weights = weights.new_empty(weights.shape).index_copy(0, pattern.order, weights)
        return out, (edge_index, weights)

    def _by_head(self, projected: Tensor) -> Tensor:
        """`[n, H * D]` viewed as `[1, H, n, D]`."""
        return projected.unflatten(1, (self.heads, self.out_channels)).transpose(0, 1).unsqueeze(0)

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, features: Tensor | None, with_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        dropout_p = self.dropout if self.training else 0.0
        if features is not None and self._prefers_stages(query, with_weights):
            # Calling the layer, instead of reading its weight, also initialises a lazy one.
            weight = self.lin_edge(torch.eye(features.shape[1], dtype=features.dtype, device=features.device))
            return attend_in_stages(query, key, value, pattern, Edges(features, self._by_head(weight)[0]), dropout_p)
        edge = None if features is None else self._by_head(self.lin_edge(features))
        out = sparse_attention(
            query, key, value, pattern, edge_key=edge, edge_value=edge, dropout_p=dropout_p, engine=self.engine
        )
        return out, attention_weights(query, key, pattern, edge_key=edge) if with_weights else None

    def _prefers_stages(self, query: Tensor, with_weights: bool) -> bool:
        is_linear = type(self.lin_edge) is torch_geometric.nn.Linear and self.lin_edge.bias is None
        is_fused = query.is_cuda and query.dtype != torch.float64 and not with_weights
        is_staged = self.engine == "staged" or (self.engine == "auto" and not is_fused)
        return is_linear and is_staged and not torch.compiler.is_compiling()

    def _with_root(self, out: Tensor, target: Tensor) -> Tensor:
        if not self.root_weight:
            return out
        root = self.lin_skip(target)
        if self.lin_beta is None:
            return out + root
        gate = self.lin_beta(torch.cat([out, root, out - root], dim=1)).sigmoid()
        return gate * root + (1 - gate) * out

    def _pattern(self, graph: Any, source: Tensor, target: Tensor) -> Pattern:
        for nodes in (source, target):
            if not isinstance(nodes, Tensor) or nodes.dim() != 2:
                found = list(nodes.shape) if isinstance(nodes, Tensor) else nodes
                raise ValueError(f"x must be [nodes, channels], or a pair of such tensors, got {found}")
        if not isinstance(graph, Tensor | Pattern):
            raise TypeError(
                f"edge_index must be a tensor or a Pattern, got {type(graph).__name__}; "
                "for a torch_sparse.SparseTensor pass its to_torch_sparse_csr_tensor()"
            )
        checks.check_device("edge_index", graph.device, target.device)
        sizes = (target.shape[0], source.shape[0])
        if isinstance(graph, Pattern):
            if graph.shape != (1, 1, *sizes):
                raise ValueError(f"a Pattern passed as edge_index must have shape {(1, 1, *sizes)}, got {graph.shape}")
            return graph
        is_adjacency, flipped = graph.layout != torch.strided, self.flow == "target_to_source"
        if is_adjacency and (flipped or graph.shape[:2] != sizes):
            raise ValueError(
                f"a sparse edge_index must be [targets, sources], here {list(sizes)}, with flow='source_to_target'; "
                f"got {list(graph.shape)} and {self.flow!r}"
            )
        # Compiled code may refill one tensor without touching its version counter.
        return pattern_of(graph, *sizes, flipped=flipped or is_adjacency, compare=torch.compiler.is_compiling())

    def _edge_features(self, edge_attr: Tensor | None, graph: Tensor | Pattern, pattern: Pattern) -> Tensor | None:
        """The features in the pattern's order. They are rearranged here, while they are narrow."""
        if edge_attr is None and isinstance(graph, Tensor) and graph.layout != torch.strided and graph.dim() > 2:
            edge_attr = graph.values()
        if (edge_attr is None) != (self.lin_edge is None):
            raise ValueError(
                f"edge_attr must be passed exactly when the layer has an edge_dim, but edge_dim is {self.edge_dim} "
                f"and edge_attr is {'None' if edge_attr is None else 'given'}"
            )
        if edge_attr is None:
            return None
        edges = pattern.columns.shape[2]
        checks.check_float("edge_attr", edge_attr, pattern.device)
        is_lazy = self.edge_dim == -1
        if edge_attr.dim() != 2 or edge_attr.shape[0] != edges or not (is_lazy or edge_attr.shape[1] == self.edge_dim):
            raise ValueError(
                f"edge_attr must be [edges, edge_dim], here [{edges}, {self.edge_dim}], got {list(edge_attr.shape)}; "
                "pass edge_attr[:, None] for one number per edge"
            )
        return edge_attr if pattern.order is None else edge_attr.index_select(0, pattern.order)

    def _check_unhooked(self) -> None:
        has_own_message = type(self).message is not torch_geometric.nn.TransformerConv.message
        if self.explain or has_own_message or any(getattr(self, hooks) for hooks in _HOOKS):
            raise NotImplementedError(
                "this layer makes no messages, so explainers' edge masks, message-passing hooks and a custom message() "
                "cannot work; for those, load its state_dict into torch_geometric.nn.TransformerConv"
            )
