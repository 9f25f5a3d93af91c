"""Routes that are quicker on the CPU, where no kernel compiles a formula's functions.

They evaluate those on whole tensors, with slices for their indices.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from ...call.layouts import working_dtype
from ...call.projection import EdgeProjection, matrices_of, with_ones
from ...functional import sddmm, softmax, spmm
from ...pattern import Pattern, edge_lists
from ...runtime.private import transforms_active
from .graphs import Reading, plain_edges
from .routes import Attended, ByPattern, Formula, heads_first

FEW_MESSAGES = 1 << 20
"""Messages of so few numbers in all stay in the cache, and take less time than sorting the edges."""
FEW_NEIGHBOURS = 4
"""With no more on average, the messages take no longer than laying the nodes out by head."""
MOST_TERMS = 1 << 28
"""A gigabyte of a `product_mod`'s terms. Beyond it, memory counts for more than time."""
PIECE = 1 << 17
"""So many terms stay in a core's cache."""
MILD_SCORE = 20
"""Within it the powers are far from the limits of float32, and a softmax need not subtract each row's peak."""

_ALL = slice(None)


def has_few_messages(graph: Tensor | Pattern, reading: Reading, width: int) -> bool:
    """`width` is that of a message."""
    if graph.may_be_padded if isinstance(graph, Pattern) else graph.layout != torch.strided:
        return False
    count = graph.num_slots if isinstance(graph, Pattern) else graph.numel() // 2
    return count * width <= FEW_MESSAGES or count <= FEW_NEIGHBOURS * max(reading.targets, reading.sources)


class ByEdges:
    """Spells the messages out, and needs no pattern."""

    def __init__(self, graph: Tensor, reading: Reading) -> None:
        edges = plain_edges(graph)
        if edges.dtype != torch.int64 or edges.shape[:-1] != (2,):
            edges = edge_lists.check_edges(edges, reading.targets, reading.sources)[0].long()
        self._edges, self._reading = edges.flip(0) if reading.flipped else edges, reading
        self._sources, self._targets = self._edges.unbind()
        self._is_dropped: Tensor | None = None
        if reading.loops is not None:
            new = torch.arange(reading.loops, device=edges.device)
            if (is_loop := self._sources == self._targets).any():
                self._is_dropped = functional.pad(is_loop, (0, reading.loops))[:, None, None]
            self._sources, self._targets = torch.cat([self._sources, new]), torch.cat([self._targets, new])
        self._index = self._targets.view(-1, 1, 1)
        self.count, self.may_drop_loops = self._targets.shape[0], self._is_dropped is not None

    def take(self, rows: Tensor) -> Tensor:
        return rows

    def attend(self, query: Tensor, key: Tensor, value: Tensor, formula: Formula) -> Attended:
        heads, dropout_p, wanted = formula.heads, formula.dropout_p, formula.weights
        q, k = self._at(query, self._targets, heads), self._at(key, self._sources, heads)
        v = k if value is key else self._at(value, self._sources, heads)
        edges = _edge_terms(formula, k)
        weights = self._softmax(_scores(q, k, edges, formula))
        dropped = functional.dropout(weights, dropout_p) if dropout_p else weights
        out = self._sums(dropped * (v + edges if formula.edges_in_values and edges is not None else v))
        return out.to(v.dtype), wanted and (dropped if wanted == "dropped" else weights).squeeze(2).to(v.dtype)

    def _at(self, nodes: Tensor, index: Tensor, heads: int) -> Tensor:
        try:
            return _rows_at(nodes, index, heads)
        except (IndexError, RuntimeError):
            edge_lists.check_ends(self._edges, self._reading.targets, self._reading.sources)
            raise

    def _softmax(self, scores: Tensor) -> Tensor:
        index, shape = self._index.expand_as(scores), (self._reading.targets, scores.shape[1], 1)
        is_mild = self.count and not transforms_active() and scores.detach().abs().max().item() < MILD_SCORE
        scores = scores if self._is_dropped is None else scores.masked_fill(self._is_dropped, -torch.inf)
        if not is_mild:
            peaks = scores.new_full(shape, torch.finfo(scores.dtype).min)
            scores = scores - peaks.scatter_reduce_(0, index, scores.detach(), "amax").gather(0, index)
        powers = scores.exp()
        tiny = powers.new_full(shape, torch.finfo(powers.dtype).tiny ** 0.5)  # for a row that is all hidden
        return powers / tiny.scatter_add_(0, index, powers).gather(0, index)

    def _sums(self, messages: Tensor) -> Tensor:
        index = self._index.expand_as(messages)
        return messages.new_zeros(self._reading.targets, *messages.shape[1:]).scatter_add_(0, index, messages)


class ByStages(ByPattern):
    """Multiplies by `sddmm` and `spmm`. With `W` a head's projection and `a` an edge's features,

        q . (k + W a)    = q . k + (W^T q) . a
        sum(p (v + W a)) = sum(p v) + W sum(p a)

    so `W` is applied once for each node, and `a` is one more table of keys and values, which all heads share.
    """

    def attend(self, query: Tensor, key: Tensor, value: Tensor, formula: Formula) -> Attended:
        if formula.product_mod is None:
            suits = isinstance(formula.edges, EdgeProjection)
        else:
            fits = self.count * query.shape[1] <= MOST_TERMS or not torch.is_grad_enabled()
            suits = fits and self.pattern.nnz > 0
        if not suits:
            return super().attend(query, key, value, formula)
        heads, wanted, pattern, dtype = formula.heads, formula.weights, self.pattern, working_dtype(value.dtype)
        with torch.autocast("cpu", enabled=False):
            if formula.product_mod is None:
                q, k = heads_first(query.to(dtype), heads), heads_first(key.to(dtype), heads)
                features = with_ones(formula.edges, formula.edges.features.to(dtype))[None, None]
                matrices, incidence = matrices_of(formula.edges, heads, dtype), _incidence(pattern)
                scores = (sddmm(q, k, pattern) + sddmm(q @ matrices, features, incidence)) * formula.scale
            else:
                scores = torch.cat(list(self._spelled_scores(query, key, formula))).permute(2, 1, 0)
            weights = softmax(scores, pattern)
            dropped = functional.dropout(weights, formula.dropout_p)
            out = spmm(dropped, pattern, heads_first(value.to(dtype), heads))
            if formula.edges_in_values:
                out = out + spmm(dropped, incidence, features) @ matrices.mT
        returned = wanted and self._as_given((dropped if wanted == "dropped" else weights).to(value.dtype))
        return out.to(value.dtype).transpose(1, 2), returned

    def _spelled_scores(self, query: Tensor, key: Tensor, formula: Formula) -> Iterator[Tensor]:
        """`[entries, H, 1]`, in pieces that stay in the cache, unless a backward would keep them all."""
        rows, columns, heads, bias = self.pattern.rows, self.pattern.columns, formula.heads, formula.bias
        size = self.count if torch.is_grad_enabled() else max(PIECE // query.shape[1], 1)
        for start in range(0, self.count, size):
            piece = slice(start, start + size)
            q, k = _rows_at(query, rows[0, 0, piece], heads), _rows_at(key, columns[0, 0, piece], heads)
            part = formula._replace(bias=None if bias is None else bias[piece])
            yield _scores(q, k, _edge_terms(formula, k, piece), part)


def _incidence(pattern: Pattern) -> Pattern:
    """Each row lists its own entries as keys."""
    count = pattern.num_slots
    return pattern.derived("incidence", lambda: Pattern(pattern.offset, torch.arange(count)[None, None], count))


def _rows_at(nodes: Tensor, index: Tensor, heads: int) -> Tensor:
    """`[E, H, D]`."""
    return nodes.index_select(0, index).view(index.shape[0], heads, nodes.shape[1] // heads)


def _edge_terms(formula: Formula, like: Tensor, piece: slice | None = None) -> Tensor | None:
    """Only projections come in pieces."""
    edges = formula.edges
    if isinstance(edges, EdgeProjection):
        features, *parameters = edges.tensors
        features = features if piece is None else features[piece]
        edges = functional.linear(*(tensor.to(like.dtype) for tensor in (features, *parameters)))
    return None if edges is None else edges.view_as(like)


def _scores(q: Tensor, k: Tensor, edges: Tensor | None, formula: Formula) -> Tensor:
    """`[E, H, 1]`."""
    scale, bias, product_mod, score_mod = formula.scale, formula.bias, formula.product_mod, formula.score_mod
    terms = q * (k if edges is None else k + edges) if product_mod is None else product_mod(q, k, edges, _ALL, _ALL)
    dtype = working_dtype(terms.dtype)
    scores = terms.to(dtype) if terms.shape[2] == 1 else terms.sum(2, keepdim=True, dtype=dtype)
    scores = scores if scale == 1 else scores * scale
    scores = scores if bias is None else scores + bias.unsqueeze(2)
    return scores if score_mod is None else score_mod(scores, 0, _ALL, _ALL, _ALL)
