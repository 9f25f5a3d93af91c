"""Which blocks are stored, and the way between stored blocks and dense matrices."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...call import checks
from ...pattern.checks import check_positive
from ...runtime.cache import Cache
from ...runtime.store import Store
from ..eager import bookkeeping, eager

Value = TypeVar("Value")

CAPACITY = 64
"""A layout keeps its indices for this many of the latest pairs of device and batch size."""


class Coordinates(NamedTuple):
    """Where each stored block lies: `[nnz]` each, counted in blocks."""

    head: Tensor
    row: Tensor
    column: Tensor


class BlockLayout:
    """A checked copy of a layout, `[H, R, C]` or `[R, C]`, and the home of the indices derived from it."""

    @bookkeeping
    def __init__(self, layout: Tensor, block: int) -> None:
        if checks.check_tensor("layout", layout).dim() not in (2, 3):
            raise ValueError(f"layout must be [heads, rows, columns] or [rows, columns], got {list(layout.shape)}")
        self.block = check_positive("block", block)
        self.stored = (layout if layout.dim() == 3 else layout[None]).cpu() != 0
        self.heads, self.rows, self.columns = self.stored.shape
        self.nnz = int(self.stored.sum())
        self._stores: Cache[Store] = Cache(CAPACITY)

    @property
    def shape(self) -> tuple[int, int, int]:
        """`(H, M, N)`, counted in elements."""
        return self.heads, self.rows * self.block, self.columns * self.block

    @eager
    def derived(self, device: torch.device, key: Hashable, build: Callable[[], Value], batch: int = 1) -> Value:
        """The value kept for `device` and `batch` under `key`, from `build()` on first need."""
        return self._stores.get((device, batch), lambda: Store(device)).get(key, build)

    def coordinates(self, device: torch.device) -> Coordinates:
        return self.derived(
            device, "coordinates", lambda: Coordinates(*self.stored.nonzero().T.contiguous().to(device))
        )

    def lines(self, device: torch.device, batch: int) -> tuple[Tensor, Tensor]:
        """`[batch * nnz]` each: a block's row and its column, numbered through all batch elements and heads."""

        def build() -> tuple[Tensor, Tensor]:
            head, row, column = self.coordinates(device)
            matrix = torch.arange(batch, device=device)[:, None] * self.heads + head
            return (matrix * self.rows + row).flatten(), (matrix * self.columns + column).flatten()

        return self.derived(device, "lines", build, batch)

    def positions(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """Each element's row, `[nnz, block, 1]`, and column, `[nnz, 1, block]`."""

        def build() -> tuple[Tensor, Tensor]:
            _, row, column = self.coordinates(device)
            inside = torch.arange(self.block, device=device)
            return (row[:, None] * self.block + inside)[:, :, None], (column[:, None] * self.block + inside)[:, None]

        return self.derived(device, "positions", build)

    def gather(self, dense: Tensor) -> Tensor:
        """The stored blocks of `dense`, `[B, H, M, N]`. Dimensions of size 1 broadcast, without being expanded."""
        _, heads, rows, columns = dense.shape
        height, width = min(rows, self.block), min(columns, self.block)
        tiles = dense.unflatten(3, (-1, width)).unflatten(2, (-1, height)).transpose(3, 4)
        head, row, column = self.coordinates(dense.device)
        return tiles[:, head * (heads > 1), row * (rows > 1), column * (columns > 1)]

    def to_dense(self, values: Tensor) -> Tensor:
        """`[B, H, M, N]`, with zeros where no block is stored."""
        head, row, column = self.coordinates(values.device)
        tiles = values.new_zeros(len(values), self.heads, self.rows, self.columns, self.block, self.block)
        tiles[:, head, row, column] = values
        return tiles.transpose(3, 4).reshape(len(values), *self.shape)

    def check_values(self, name: str, values: Any) -> Tensor:
        if checks.check_tensor(name, values).shape[1:] != (self.nnz, self.block, self.block):
            raise ValueError(
                f"{name} must be [batch, {self.nnz}, {self.block}, {self.block}], one block for each nonzero of the "
                f"layout, got {list(values.shape)}"
            )
        return values

    def equal(self, other: "BlockLayout") -> bool:
        return self.block == other.block and torch.equal(self.stored, other.stored)

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockLayout, (self.stored, self.block)
