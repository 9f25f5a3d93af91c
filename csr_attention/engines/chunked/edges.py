"""A block's share of an edge term. Rows are `[B, H, R, D]`, cells `[B, H, R, K]` and terms `[B, H, R, K, D]`."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ...call.core import Call
from ...call.options import PROJECTED
from ...call.projection import EdgeProjection, matrices_of, with_ones

Grads = Mapping[str, Tensor]


class EntryAccess(NamedTuple):
    """How a block reaches per-entry tensors."""

    heads: slice
    take: Callable[[Tensor], Tensor]
    add: Callable[[Tensor, Tensor], None]
    product: Callable[[Callable[[Tensor, Tensor], Tensor], Tensor, Tensor], Tensor]  # of cells, which may hide NaN


class Plain:
    def __init__(self, name: str, terms: Tensor, entries: EntryAccess) -> None:
        self._name, self._entries, self._terms = name, entries, entries.take(terms)

    def terms(self) -> Tensor:
        return self._terms

    def terms_backward(self, grad: Tensor, grads: Grads) -> None:
        if self._name in grads:
            self._entries.add(grads[self._name], grad)

    def dots(self, rows: Tensor) -> Tensor:
        return (rows[:, :, :, None] * self._terms).sum(4)

    def sum_over_keys(self, cells: Tensor) -> Tensor:
        return self._entries.product(torch.mul, cells[..., None], self._terms).sum(3)

    def add_over_rows(self, cells: Tensor, rows: Tensor, grads: Grads) -> None:
        if self._name in grads:
            self.terms_backward(self._entries.product(torch.mul, cells[..., None], rows[:, :, :, None]), grads)


class Projected:
    """It turns rows into the features' space and back, so only `terms` has a value for each head of each cell."""

    def __init__(self, name: str, projection: EdgeProjection, entries: EntryAccess, heads: int) -> None:
        self._name, self._entries, self._width = name, entries, projection.features.shape[2]
        self._features = with_ones(projection, entries.take(projection.features[:, None]))[:, 0]  # [b, R, K, F]
        self._matrices = matrices_of(projection, heads, self._features.dtype)[entries.heads]

    def terms(self) -> Tensor:
        return torch.einsum("brkf,hdf->bhrkd", self._features, self._matrices)

    def terms_backward(self, grad: Tensor, grads: Grads) -> None:
        by_features = self._entries.product(lambda g, f: torch.einsum("bhrkd,brkf->hdf", g, f), grad, self._features)
        self._add(torch.einsum("bhrkd,hdf->brkf", grad, self._matrices), by_features, grads)

    def dots(self, rows: Tensor) -> Tensor:
        return torch.einsum("bhrf,brkf->bhrk", rows @ self._matrices, self._features)

    def sum_over_keys(self, cells: Tensor) -> Tensor:
        return self._weighted(cells) @ self._matrices.mT

    def add_over_rows(self, cells: Tensor, rows: Tensor, grads: Grads) -> None:
        product = self._entries.product
        by_matrices = product(lambda c, r: torch.einsum("bhrk,bhrf->brkf", c, r), cells, rows @ self._matrices)
        self._add(by_matrices, product(lambda f, r: (r.mT @ f).sum(0), self._weighted(cells), rows), grads)

    def _weighted(self, cells: Tensor) -> Tensor:
        return self._entries.product(lambda c, f: torch.einsum("bhrk,brkf->bhrf", c, f), cells, self._features)

    def _add(self, features: Tensor, matrices: Tensor, grads: Grads) -> None:
        self._entries.add(grads[f"{self._name}.0"][:, None], features[:, None, ..., : self._width])
        dim, heads = matrices.shape[1], self._entries.heads
        outputs, matrices = slice(heads.start * dim, heads.stop * dim), matrices.flatten(0, 1)
        grads[f"{self._name}.1"][outputs] += matrices[:, : self._width]
        if matrices.shape[1] > self._width:
            grads[f"{self._name}.2"][outputs] += matrices[:, -1]


Edges = Plain | Projected


def edges_of(call: Call, entries: EntryAccess) -> tuple[Edges | None, Edges | None]:
    """For the key and for the value. If the call shares them, they are taken once and have one gradient."""

    def one(name: str) -> Edges | None:
        if (projection := call.options.get(name + PROJECTED)) is not None:
            return Projected(name + PROJECTED, projection, entries, call.query.shape[1])
        return Plain(name, call.options[name], entries) if name in call.options else None

    of_key = one("edge_key")
    return of_key, of_key if call.shares_edges else one("edge_value")
