"""One chunk for some heads: how the call's tensors and options become its scores, and where its gradients go."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from ...call import dropout
from ...call.core import Call
from ...call.layouts import working_dtype
from ...call.options import FUNCTIONS
from ...pattern.repeats import has_repeats
from . import products
from .cells import Cells, Lines, cells_of
from .costs import Costs
from .edges import Edges, EntryAccess, edges_of
from .functions import Applied
from .plan import Panel, plan_for


class Block:
    """Tensors are shaped as `Cells` has them, in the working dtype.

    A cell that is hidden has a weight of zero, which a matrix product still turns into NaN against NaN or Inf. A block
    that `is_careful` keeps those out, at twice the cost.
    """

    def __init__(
        self, call: Call, cells: Cells, batches: slice, heads: slice, *, continues: bool, is_careful: bool
    ) -> None:
        self.continues, self.is_careful = continues, is_careful
        self._call, self._cells, self._dtype = call, cells, working_dtype(call.query.dtype)
        group = call.query.shape[1] // call.key.shape[1]
        self._heads, self._kv_heads = (batches, heads), (batches, slice(heads.start // group, -(-heads.stop // group)))
        self.rows = (batches, heads, cells.rows)
        """Indexes `[B, H, M, ...]`."""
        self._query = call.query[self.rows].to(self._dtype) * (1 if "product_mod" in call.options else call.scale)
        self._key, self._value = (
            products.batched(cells.keys_of(dense[self._kv_heads]).to(self._dtype)) for dense in (call.key, call.value)
        )
        self._own = partial(_own, self._heads)  # not a method, or the block would hold itself and outlive its turn
        take, add = partial(_taken, self._own, cells, self._dtype), partial(_add, self._own, cells)
        self._entries = EntryAccess(heads, take, add, partial(_product, is_careful=is_careful))
        self._edge_key, self._edge_value = edges_of(call, self._entries)
        self._applied: dict[str, Applied] = {}

    def scores(self, *, training: bool = False) -> Tensor:
        """-inf for the cells that are hidden."""
        has_function = any(name in self._call.options for name in FUNCTIONS)
        visible = self._grouped(self.scores() != -torch.inf) if has_function and training and self.is_careful else None
        if "product_mod" in self._call.options:
            scores = self._modified_products(visible, training).mul_(self._call.scale)
        else:
            scores = self._dots(self._query, self._key, self._edge_key)
        bias = self._call.options.get("bias")
        bias = None if bias is None else self._grouped(self._entries.take(bias))
        grouped, terms = self._grouped(scores), [t for t in (bias, self._cells.shade, self._masks()) if t is not None]
        if is_modified := "score_mod" in self._call.options:
            grouped = grouped if bias is None else grouped.add_(bias)
            indices = self._numbers(0)[:, None, None, None, None], self._numbers(1)[:, None, None, None]
            modified = self._apply("score_mod", [grouped, *indices, *self._cells.positions], visible, training)
            grouped = modified.clone(memory_format=torch.contiguous_format)
        for term in () if is_modified else terms:
            grouped.add_(term)
        for term in terms if self.is_careful or is_modified else ():
            grouped.masked_fill_(term == -torch.inf, -torch.inf)
        return grouped.flatten(2, 3)

    def scores_backward(self, grad_scores: Tensor, grads: Mapping[str, Tensor]) -> None:
        """Adds the block's share to `grads`."""
        if (applied := self._applied.pop("score_mod", None)) is not None:
            grad_scores = applied.backward(self._grouped(grad_scores), grads)[0].flatten(2, 3)
        if "bias" in grads:
            self._entries.add(grads["bias"], grad_scores)
        if (applied := self._applied.pop("product_mod", None)) is not None:
            grad_query = self._modified_products_backward(applied, grad_scores * self._call.scale, grads)
        else:
            grad_query = self._sum_over_keys(grad_scores, self._key, self._edge_key).mul_(self._call.scale)
            self._add_over_rows(grad_scores, self._query, grads["key"], self._edge_key, grads)
        grads["query"][self.rows] = grad_query + grads["query"][self.rows] if self.continues else grad_query

    def values(self, weights: Tensor) -> Tensor:
        """Each row's weighted sum, after dropout."""
        return self._sum_over_keys(self._dropped(weights), self._value, self._edge_value)

    def values_backward(self, weights: Tensor, grad_out: Tensor, grads: Mapping[str, Tensor]) -> Tensor:
        """Adds the block's share to `grads`, and returns the gradient of the weights."""
        self._add_over_rows(self._dropped(weights), grad_out, grads["value"], self._edge_value, grads)
        return self._dropped(self._dots(grad_out, self._value, self._edge_value))

    def _modified_products(self, visible: Tensor | None, training: bool) -> Tensor:
        """The function's arguments broadcast to `[B, Hkv, H / Hkv, G, R / G, K, D]`."""
        query, key = self._by_key_head(self._grouped(self._query))[..., None, :], self._key[:, :, None, :, None]
        edge = self._query.new_zeros(())
        if self._edge_key is not None:
            edge = self._by_key_head(self._grouped(self._edge_key.terms()))
        heads = self._numbers(1).view(key.shape[1], -1, 1, 1, 1, 1)
        inputs = [query, key, edge, heads, torch.arange(key.shape[-1], device=key.device)]
        visible = None if visible is None else self._by_key_head(visible)[..., None]
        return self._apply("product_mod", inputs, visible, training).sum(6).flatten(3, 4).flatten(1, 2)

    def _modified_products_backward(self, applied: Applied, grad: Tensor, grads: Mapping[str, Tensor]) -> Tensor:
        """Returns the gradient of the query."""
        query, key, *edge = applied.backward(self._by_key_head(self._grouped(grad))[..., None], grads)
        self._cells.add_to_keys(grads["key"][self._kv_heads], key[:, :, 0, :, 0])
        if self._edge_key is not None:
            self._edge_key.terms_backward(edge[0].flatten(3, 4).flatten(1, 2), grads)
        return query.reshape(self._query.shape)

    def _apply(self, name: str, inputs: Sequence[Tensor], visible: Tensor | None, training: bool) -> Tensor:
        applied = Applied(self._call.options[name], inputs, visible, training=training)
        if training:
            self._applied[name] = applied
        return applied.value

    def _grouped(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(2, (self._cells.groups, -1))

    def _by_key_head(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(1, (min(self._key.shape[1], tensor.shape[1]), -1))

    def _numbers(self, dim: int) -> Tensor:
        """Of the block's batch elements, or of its heads."""
        return torch.arange(self._heads[dim].start, self._heads[dim].stop, device=self._query.device)

    def _masks(self) -> Tensor | None:
        """0, or -inf where a mask hides. It broadcasts to `[B, H, G, R / G, K]`."""
        masks = self._call.masks
        if not masks.can_hide:
            return None
        rows, keys = self._cells.positions
        visible = torch.ones((), dtype=torch.bool, device=rows.device)
        for mask in (masks.key_padding, masks.attention):
            if mask is not None:
                row, key = (at if size > 1 else at[:1, :1, :1] * 0 for at, size in zip((rows, keys), mask.shape[2:]))
                visible = visible & self._own(mask)[:, :, row, key]
        if (start := masks.query_start) is not None:
            start = self._own(start)[..., None, None] if isinstance(start, Tensor) else start
            visible = visible & (keys <= rows + start)
        return torch.where(visible, self._query.new_zeros(()), -torch.inf)

    def _dropped(self, cells: Tensor) -> Tensor:
        return cells if self._call.dropout is None else cells * self._gains

    @cached_property
    def _gains(self) -> Tensor:
        drawn, (batch, heads, _, _) = self._call.dropout, self._call.query.shape
        assert drawn is not None
        head = torch.arange(batch * heads, device=drawn.seed.device).view(batch, heads, 1, 1)[self._heads]
        rows, keys = self._cells.positions
        if has_repeats(self._call.pattern):
            keys = self._cells.places.view(*rows.shape[:2], -1)
        kept = dropout.keeps(drawn, dropout.row_words(drawn, head[..., None], rows), dropout.key_words(drawn, keys))
        return kept.flatten(2, 3).to(self._dtype).mul_(dropout.gain(drawn))

    def _dots(self, rows: Tensor, keys: Tensor, edges: Edges | None) -> Tensor:
        dots = products.dots(rows, keys)
        return dots if edges is None else dots.add_(edges.dots(rows))

    def _sum_over_keys(self, cells: Tensor, keys: Tensor, edges: Edges | None) -> Tensor:
        sums = self._entries.product(products.sum_over_keys, cells, keys)
        return sums if edges is None else sums.add_(edges.sum_over_keys(cells))

    def _add_over_rows(
        self, cells: Tensor, rows: Tensor, per_key: Tensor, edges: Edges | None, grads: Mapping[str, Tensor]
    ) -> None:
        own, slide = per_key[self._kv_heads], self._cells.slide
        if slide is not None and cells.shape[:2] == (1, 1):
            product = partial(products.sum_over_sliding_rows, groups=len(slide), step=slide.step)
            sums = self._entries.product(product, cells, rows)
            own.narrow(2, slide.start, len(sums)).add_(sums)
        else:
            product = partial(products.sum_over_rows, like_keys=self._key)
            self._cells.add_to_keys(own, self._entries.product(product, cells, rows))
        if edges is not None:
            edges.add_over_rows(cells, rows, grads)


def _own(heads: tuple[slice, slice], tensor: Tensor) -> Tensor:
    """A block's batch elements and heads, where the tensor does not broadcast."""
    return tensor[tuple(own if size > 1 else slice(None) for own, size in zip(heads, tensor.shape))]


def _taken(own: Callable[[Tensor], Tensor], cells: Cells, dtype: torch.dtype, per_entry: Tensor) -> Tensor:
    return own(per_entry).index_select(2, cells.places.flatten()).unflatten(2, cells.places.shape).to(dtype)


def _add(own: Callable[[Tensor], Tensor], cells: Cells, per_entry: Tensor, values: Tensor) -> None:
    """All but one of the cells that share a slot hold zero, so the order of the additions does not matter."""
    total = own(per_entry)
    values = values.sum_to_size(*total.shape[:2], *values.shape[2:])
    total.index_add_(2, cells.places.flatten(), values.flatten(2, 3))


def _product(product: Callable[[Tensor, Tensor], Tensor], cells: Tensor, dense: Tensor, *, is_careful: bool) -> Tensor:
    if not is_careful or (is_finite := dense.isfinite()).all():
        return product(cells, dense)
    is_reached = product((cells != 0).to(cells.dtype), (~is_finite).to(cells.dtype)) > 0
    return product(cells, dense.where(is_finite, 0)).masked_fill_(is_reached, torch.nan)


def for_each_block(call: Call, work: Callable[[Block], None], *, is_careful: bool) -> None:
    """A block's tensors are freed before the next one's are made, which then find that memory in the cache."""
    costs, storage = Costs.of(call), call.pattern.storage
    for head, chunks in plan_for(call.pattern, costs).items():
        lines = Lines(storage, *head)
        for chunk in chunks:
            for cells in cells_of(chunk, lines, costs):
                most_units = costs.most_units(
                    len(chunk.rows) if isinstance(chunk, Panel) else 1, cells.groups * chunk.width
                )
                for batches, heads in _heads(call, *head, costs.unit_heads, most_units):
                    work(Block(call, cells, batches, heads, continues=chunk.continues, is_careful=is_careful))


def _heads(call: Call, batch: int, head: int, unit_heads: int, most_units: int) -> Iterator[tuple[slice, slice]]:
    """The batch elements and query heads that one head of the pattern serves, some units at a time."""
    (batches, heads, _, _), (b, h, _, _) = call.query.shape, call.pattern.shape
    if unit_heads not in (heads // h, heads // call.key.shape[1]):  # its heads share key heads unevenly
        most_units = 1
    return itertools.product(
        _slices(batch * (batches // b), batches // b, 1, max(most_units * unit_heads // (heads // h), 1)),
        _slices(head * (heads // h), heads // h // unit_heads, unit_heads, most_units),
    )


def _slices(first: int, units: int, size: int, most_units: int) -> list[slice]:
    """As few as will do, and as even."""
    count = -(-units // most_units)
    bounds = [first + units * n // count * size for n in range(count + 1)]
    return [slice(*pair) for pair in itertools.pairwise(bounds)]
