"""How a layer attends over a graph: by the public call on its pattern. The CPU has two more routes, in `cpu.py`."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from ...functional import attention_weights, sparse_attention, spmm
from ...pattern import Pattern

Attended = tuple[Tensor, Tensor | None]
"""The output, `[..., targets, H, D]`, and if asked for, the weights, `[E, H]`, in the order of the given edges."""


class Formula(NamedTuple):
    """What a layer computes, in the words of `sparse_attention`. Per-edge terms are in the order that `take` gives."""

    heads: int
    dropout_p: float
    weights: Literal["undropped", "dropped"] | None  # which to return
    scale: float = 1.0
    bias: Tensor | None = None  # [E, H]
    edges: Any = None  # the `edge_key`: [E, H * D], or an `EdgeProjection`
    edges_in_values: bool = False  # whether it is the `edge_value` too
    product_mod: Callable[..., Tensor] | None = None
    score_mod: Callable[..., Tensor] | None = None


class Route(Protocol):
    count: int  # of the edges, and any new loops
    may_drop_loops: bool  # False if it knows that none of the edges gives way to a new loop

    def take(self, rows: Tensor) -> Tensor:
        """Rows for the edges as given, in this route's own order."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, formula: Formula) -> Attended:
        """Nodes are `[n, H * D]`."""


class ByPattern:
    may_drop_loops = True

    def __init__(self, pattern: Pattern, engine: str) -> None:
        self.pattern, self.engine, self.count = pattern, engine, pattern.num_slots

    def take(self, rows: Tensor) -> Tensor:
        order = self.pattern.order
        return rows if order is None else rows.index_select(0, order)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, formula: Formula) -> Attended:
        heads, dropout_p, wanted, scale, bias, edges, edges_in_values, product_mod, score_mod = formula
        q, k = heads_first(query, heads), heads_first(key, heads)
        v = k if value is key else heads_first(value, heads)
        edges = heads_first(edges, heads) if isinstance(edges, Tensor) else edges
        scores: dict[str, Any] = {"scale": scale, "edge_key": edges, "product_mod": product_mod, "score_mod": score_mod}
        scores["bias"], edge_value = None if bias is None else bias.T[None], edges if edges_in_values else None
        weights = None if wanted is None else attention_weights(q, k, self.pattern, **scores)
        if wanted == "dropped" and weights is not None:  # the output must follow the very weights that are returned
            weights = functional.dropout(weights, dropout_p)
            out = spmm(weights, self.pattern, v)
        else:
            out = sparse_attention(
                q, k, v, self.pattern, edge_value=edge_value, dropout_p=dropout_p, engine=self.engine, **scores
            )
        return out.transpose(1, 2), None if weights is None else self._as_given(weights)

    def _as_given(self, weights: Tensor) -> Tensor:
        rows, order = weights.squeeze(0).T, self.pattern.order
        return rows if order is None else torch.empty_like(rows).index_copy(0, order, rows)


def heads_first(rows: Tensor, heads: int) -> Tensor:
    """`[n, H * D]` viewed as `[1, H, n, D]`."""
    count, width = rows.shape
    return rows.view(1, count, heads, width // heads).transpose(1, 2)
