"""The layer."""

from typing import TYPE_CHECKING, Any, TypeAlias

import torch
import torch_geometric.nn
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.typing import Adj, SparseTensor

from ...call import checks
from ...functional import attention_weights, sparse_attention
from ...pattern import Pattern
from ...runtime.private import script_overload
from .edges import Edges, attend_in_stages
from .fusion import can_convert, can_fuse, has_message_hooks, is_linear_map, is_pygs_propagate
from .graphs import check_graph, edges_of, pattern_of
from .readings import warn_once

Nodes = Tensor | tuple[Tensor, Tensor]
if TYPE_CHECKING:
    from typing import overload

    Graph: TypeAlias = Tensor | Pattern | SparseTensor
    Result: TypeAlias = Any
else:  # TorchScript reads these
    overload, Graph = script_overload, Adj
    Result = Tensor | tuple[Tensor, tuple[Tensor, Tensor]] | tuple[Tensor, SparseTensor]


class TransformerConv(torch_geometric.nn.TransformerConv):
    """`torch_geometric.nn.TransformerConv` computed by `sparse_attention`, with the same arguments and state dict.

    Whatever needs the messages themselves, such as an override, a hook or an explainer, runs as PyG's own code.

    Args:
        engine: As in `sparse_attention`.
    """

    # PyG generates a `propagate` for each class, and gives explainers the one that it replaced. Were that an inherited,
    # generated one, their masks would be ignored. It takes the signature from this comment:
    # propagate_type: (query: Tensor, key: Tensor, value: Tensor, edge_attr: OptTensor)
    propagate = MessagePassing.propagate

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.propagate = MessagePassing.propagate if is_pygs_propagate(cls.propagate) else cls.propagate

    def __init__(self, *args: Any, engine: str = "auto", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.engine = engine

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
        if not torch.jit.is_scripting():  # noqa: SIM102  # TorchScript skips only this very form
            if not isinstance(edge_index, SparseTensor):
                check_graph(edge_index, source, target, self.flow)
        query = self.lin_query(target).view(-1, self.heads, self.out_channels)
        key = self.lin_key(source).view(-1, self.heads, self.out_channels)
        value = self.lin_value(source).view(-1, self.heads, self.out_channels)
        if torch.jit.is_scripting():
            out, weights = self._pass_messages(edge_index, query, key, value, edge_attr)
        else:
            out, weights = self._run(edge_index, query, key, value, edge_attr, return_attention_weights is not None)
        out = self._with_root(out.reshape(-1, self.heads * self.out_channels) if self.concat else out.mean(1), target)

        if isinstance(return_attention_weights, bool):
            assert weights is not None
            if isinstance(edge_index, SparseTensor):
                return out, edge_index.set_value(weights, layout="coo")
            return out, (edge_index, weights)
        return out

    def _run(
        self, graph: Graph, query: Tensor, key: Tensor, value: Tensor, edge_attr: Tensor | None, with_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The output, `[targets, H, D]`, and the weights, `[E, H]`, by the fused call if it can stand for PyG's."""
        fuses = can_fuse(self) and not (isinstance(edge_attr, Tensor) and edge_attr.dim() > 2)
        flipped = self.flow == "target_to_source"
        pass_messages = self._pass_messages_eagerly if not fuses and has_message_hooks(self) else self._pass_messages
        if isinstance(graph, Pattern):
            warn_once(self, graph, flipped=flipped, per_edge=edge_attr is not None or with_weights)
            if fuses:
                return self._fused(graph, query, key, value, edge_attr, with_weights)
            edges, rows = edges_of(graph, flipped=flipped)
            edge_attr = edge_attr if edge_attr is None or rows is None else edge_attr[rows]
            out, weights = pass_messages(edges, query, key, value, edge_attr)
            if rows is not None and weights is not None:
                weights = weights.new_zeros(graph.num_slots, self.heads).index_copy(0, rows, weights)
            return out, weights
        is_adjacency = isinstance(graph, Tensor) and graph.layout != torch.strided
        if not (fuses and can_convert(graph)) or (is_adjacency and graph.dim() > 3):
            return pass_messages(graph, query, key, value, edge_attr)
        # Compiled code may refill one tensor without touching its version counter.
        compare = torch.compiler.is_compiling()
        pattern = pattern_of(graph, query.shape[0], key.shape[0], flipped=flipped or is_adjacency, compare=compare)
        if edge_attr is None and is_adjacency and graph.dim() == 3:
            edge_attr = graph.values()
        return self._fused(pattern, query, key, value, edge_attr, with_weights)

    def _pass_messages(
        self, graph: Graph, query: Tensor, key: Tensor, value: Tensor, edge_attr: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        out = self.propagate(graph, query=query, key=key, value=value, edge_attr=edge_attr)
        weights = self._alpha  # type: ignore[has-type]
        self._alpha = None
        return out, weights

    @torch.compiler.disable
    def _pass_messages_eagerly(self, *inputs: Any) -> tuple[Tensor, Tensor | None]:
        """In compiled code PyG skips its hooks."""
        return self._pass_messages(*inputs)

    def _fused(
        self, pattern: Pattern, query: Tensor, key: Tensor, value: Tensor, edge_attr: Tensor | None, with_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        query, key, value = map(_heads_first, (query, key, value))
        dropout_p = self.dropout if self.training else 0.0
        edges = self._edges(edge_attr, pattern, self._prefers_stages(query, with_weights))
        weights: Tensor | None
        if isinstance(edges, Edges):
            out, weights = attend_in_stages(query, key, value, pattern, edges, dropout_p)
        else:
            out = sparse_attention(
                query, key, value, pattern, edge_key=edges, edge_value=edges, dropout_p=dropout_p, engine=self.engine
            )
            weights = attention_weights(query, key, pattern, edge_key=edges) if with_weights else None
        out = out.squeeze(0).transpose(0, 1)
        if weights is None or not with_weights:
            return out, None
        weights = weights.squeeze(0).T
        return out, weights if pattern.order is None else torch.empty_like(weights).index_copy(
            0, pattern.order, weights
        )

    def _prefers_stages(self, query: Tensor, with_weights: bool) -> bool:
        is_fused = query.is_cuda and query.dtype != torch.float64 and not with_weights
        is_staged = self.engine == "staged" or (self.engine == "auto" and not is_fused)
        return is_staged and not torch.compiler.is_compiling()

    def _edges(self, edge_attr: Tensor | None, pattern: Pattern, staged: bool) -> Tensor | Edges | None:
        """The edges' term in the pattern's order: `[1, H, E, D]`, or its two factors if `staged` can use them."""
        if (edge_attr is None) != (self.lin_edge is None):
            raise ValueError(
                f"edge_attr must be passed exactly when the layer has an edge_dim, but edge_dim is {self.edge_dim} "
                f"and edge_attr is {'None' if edge_attr is None else 'given'}"
            )
        if edge_attr is None:
            return None
        is_pygs = type(self.lin_edge) is torch_geometric.nn.Linear
        if is_pygs and isinstance(self.lin_edge.weight, torch.nn.UninitializedParameter):
            _check_features(edge_attr, pattern, edge_attr.shape[-1])
            self.lin_edge.initialize_parameters(self.lin_edge, (edge_attr,))
        by_head = (-1, self.heads, self.out_channels)
        if not is_linear_map(self.lin_edge):  # it sees the edges as PyG would show them
            projected = self.lin_edge(edge_attr).view(by_head)
            _check_features(projected.flatten(1), pattern, self.heads * self.out_channels)
            return _heads_first(_in_order(projected, pattern))
        _check_features(edge_attr, pattern, self.lin_edge.weight.shape[1])
        features = _in_order(edge_attr, pattern)  # while they are narrow
        if staged:
            return Edges(features, self.lin_edge.weight.T.reshape(by_head).transpose(0, 1))
        return _heads_first(self.lin_edge(features).view(by_head))

    def _with_root(self, out: Tensor, target: Tensor) -> Tensor:
        if not self.root_weight:
            return out
        root = self.lin_skip(target)
        if self.lin_beta is None:
            return out + root
        gate = self.lin_beta(torch.cat([out, root, out - root], dim=1)).sigmoid()
        return gate * root + (1 - gate) * out


def _heads_first(rows: Tensor) -> Tensor:
    """`[n, H, D]` viewed as `[1, H, n, D]`."""
    return rows.transpose(0, 1).unsqueeze(0)


def _in_order(rows: Tensor, pattern: Pattern) -> Tensor:
    return rows if pattern.order is None else rows.index_select(0, pattern.order)


def _check_features(edge_attr: Tensor, pattern: Pattern, width: int) -> None:
    checks.check_float("edge_attr", edge_attr, pattern.device)
    if edge_attr.shape != (pattern.num_slots, width):
        raise ValueError(
            f"edge_attr must be [edges, edge_dim], here [{pattern.num_slots}, {width}], got {list(edge_attr.shape)}; "
            "pass edge_attr[:, None] for one number per edge"
        )
