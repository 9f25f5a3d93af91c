"""One chunk for some heads: how the call's tensors and options become its scores, and where its gradients go."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial

import torch
from torch import Tensor

from ...call import dropout
from ...call.core import Call
from ...call.layouts import working_dtype
from . import products
from .cells import Cells, Lines, cells_of
from .costs import Costs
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
        self._query = call.query[self.rows].to(self._dtype) * call.scale
        self._key, self._value = (
            products.batched(cells.keys_of(dense[self._kv_heads]).to(self._dtype)) for dense in (call.key, call.value)
        )
        self._per_entry = {
            name: self._own(tensor).index_select(2, cells.places.flatten()).unflatten(2, cells.places.shape)
            for name in ("bias", "edge_key", "edge_value")
            if (tensor := call.options.get(name)) is not None
        }

    def scores(self) -> Tensor:
        """-inf for the cells that are hidden."""
        scores = self._dots(self._query, self._key, "edge_key")
        grouped = scores.unflatten(2, (self._cells.groups, -1))
        terms = (scores, self._per_entry.get("bias")), (grouped, self._cells.shade), (grouped, self._masks())
        present = [(view, term) for view, term in terms if term is not None]
        for view, term in present:
            view.add_(term)
        for view, term in present if self.is_careful else ():
            view.masked_fill_(term == -torch.inf, -torch.inf)
        return scores

    def scores_backward(self, grad_scores: Tensor, grads: Mapping[str, Tensor]) -> None:
        """Adds the block's share to `grads`."""
        if "bias" in grads:
            self._add_to_entries(grads["bias"], grad_scores)
        grad_query = self._sum_over_keys(grad_scores, self._key, "edge_key").mul_(self._call.scale)
        grads["query"][self.rows] = grad_query.add_(grads["query"][self.rows]) if self.continues else grad_query
        self._add_over_rows(grad_scores, self._query, grads["key"], grads.get("edge_key"))

    def values(self, weights: Tensor) -> Tensor:
        """Each row's weighted sum, after dropout."""
        return self._sum_over_keys(self._dropped(weights), self._value, "edge_value")

    def values_backward(self, weights: Tensor, grad_out: Tensor, grads: Mapping[str, Tensor]) -> Tensor:
        """Adds the block's share to `grads`, and returns the gradient of the weights."""
        self._add_over_rows(self._dropped(weights), grad_out, grads["value"], grads.get("edge_value"))
        return self._dropped(self._dots(grad_out, self._value, "edge_value"))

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
        return dropout.keeps(drawn, head, self._cells.places).to(self._dtype).mul_(dropout.gain(drawn))

    def _dots(self, rows: Tensor, keys: Tensor, edge: str) -> Tensor:
        dots = products.dots(rows, keys)
        return dots.add_((rows[:, :, :, None] * self._per_entry[edge]).sum(4)) if edge in self._per_entry else dots

    def _sum_over_keys(self, cells: Tensor, keys: Tensor, edge: str) -> Tensor:
        sums = self._product(products.sum_over_keys, cells, keys)
        if edge in self._per_entry:
            sums.add_(self._product(torch.mul, cells[..., None], self._per_entry[edge].to(self._dtype)).sum(3))
        return sums

    def _add_over_rows(self, cells: Tensor, rows: Tensor, per_key: Tensor, per_entry: Tensor | None) -> None:
        sums = self._product(partial(products.sum_over_rows, like_keys=self._key), cells, rows)
        self._cells.add_to_keys(per_key[self._kv_heads], sums)
        if per_entry is not None:
            self._add_to_entries(per_entry, self._product(torch.mul, cells[..., None], rows[:, :, :, None]))

    def _add_to_entries(self, per_entry: Tensor, cells: Tensor) -> None:
        """All but one of the cells that share a slot hold zero, so the order of the additions does not matter."""
        own = self._own(per_entry)
        cells = cells.sum_to_size(*own.shape[:2], *cells.shape[2:])
        own.index_add_(2, self._cells.places.flatten(), cells.flatten(2, 3))

    def _product(self, product: Callable[[Tensor, Tensor], Tensor], cells: Tensor, dense: Tensor) -> Tensor:
        if not self.is_careful or (is_finite := dense.isfinite()).all():
            return product(cells, dense)
        is_reached = product((cells != 0).to(self._dtype), (~is_finite).to(self._dtype)) > 0
        return product(cells, dense.where(is_finite, 0)).masked_fill_(is_reached, torch.nan)

    def _own(self, tensor: Tensor) -> Tensor:
        """The block's batch elements and heads, where the tensor does not broadcast."""
        return tensor[tuple(own if size > 1 else slice(None) for own, size in zip(self._heads, tensor.shape))]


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
