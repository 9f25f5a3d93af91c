"""The `Pattern` class: each operation is a few lines here, on top of the module that does the work."""

import dataclasses
import os
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..runtime.private import is_traced, unseen
from . import conversions, edge_lists, files, lookup, matrices, operations, picture, rules, unmeasured
from . import origin as origins
from .checks import Summary, check_flag
from .limits import check_total, index_work
from .moves import Movable
from .origin import Lineage
from .storage.entries import Entries
from .storage.runs import Runs
from .storage.stored import checked_runs, with_slots

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Pattern(Movable):
    """Which keys each query attends to: checked once, immutable, and the home of the plans derived from it.

    Args:
        offset: `[b, h, M + 1]` or `[M + 1]`, int32 or int64. Row `i` lists `columns[offset[i]:offset[i + 1]]`.
        columns: `[b, h, E]` or `[E]`, in any order within a row. Slots past a head's last offset are padding.
        num_keys: The number of keys; None means as many as rows. A call may bring more keys than this.

    The indices are copied, so later changes to the arguments do not reach the pattern.
    """

    @index_work
    def to_dense(self) -> Tensor:
        """`[b, h, M, N]`, bool: True where a row lists a key."""
        return conversions.to_block_layout(self.storage, 1, "cells")

    @index_work
    def transpose(self) -> "Pattern":
        """The pattern in which each key lists the rows that attend to it, ascending. It has an `order`."""
        return self.derived("transpose", lambda: self._of(*operations.transposed(self.storage, self._find_origin())))

    def private_transpose(self, *, with_order: bool) -> "Pattern":
        """The transpose that `staged` reads, which callers of `transpose` cannot reach. Its `order` costs memory."""
        with_order = with_order or ("private transpose", True) in self.store

        def build() -> "Pattern":
            entries, order = Entries(*self.indices(), self.shape[3]).transposed(with_order=with_order)
            entries.bounds = None if self.is_measured else Summary(self.outline.nnz, self.num_slots)
            return self._of(entries, order)

        return self.derived(("private transpose", with_order), build)

    def private_runs_transpose(self) -> "Pattern":
        """As `private_transpose`, for a compact pattern, whose transpose is compact too."""
        return self.derived("private runs transpose", lambda: self._of(*operations.transposed(self.storage, None)))

    @index_work
    def equal(self, other: "Pattern") -> bool:
        """Whether both have one shape and list the same columns in the same order. Padding and device do not count."""
        if not isinstance(other, Pattern):
            raise TypeError(f"other must be a Pattern, got {type(other).__name__}")
        return operations.equal(self.storage, other.storage)

    def gather(self, dense: Tensor) -> Tensor:
        """Picks each entry's value from `dense`, `[M, N]` or `[B, H, M, N]`, differentiably.

        Dimensions of size 1 broadcast, without being expanded. Returns `[B, H, E]`, with 0 for padding.
        """
        dense = lookup.check_dense(dense, self.shape, self.device)
        may_be_padded = is_traced(self._storage.offset) or self.may_be_padded
        return lookup.gather(dense, *self._traceable_indices(), self.shape[3], may_be_padded=may_be_padded)

    def __or__(self, other: "Pattern") -> "Pattern":
        """The entries of either. As with `&` and `-`, rows come out sorted and without repeats."""
        return self._combined("union", other)

    def __and__(self, other: "Pattern") -> "Pattern":
        return self._combined("intersection", other)

    def __sub__(self, other: "Pattern") -> "Pattern":
        return self._combined("difference", other)

    @index_work
    def _combined(self, operation: operations.SetOperation, other: Any) -> "Pattern":
        if not isinstance(other, Pattern):
            return NotImplemented
        return self._of(operations.combined(operation, [self.storage, other.storage]))

    @index_work
    def __matmul__(self, other: "Pattern") -> "Pattern":
        """Row `i` lists `k` if this lists `(i, j)` and `other` lists `(j, k)`. Rows are sorted and without repeats."""
        if not isinstance(other, Pattern):
            return NotImplemented
        return self._of(operations.multiplied(self.storage, other.storage))

    @index_work
    def __getitem__(self, index: Any) -> "Pattern":
        """`pattern[rows]` or `pattern[batch, heads, rows]`, by slices, indices or masks. No dimension is dropped."""
        return self._of(operations.select(self.storage, self._find_origin(), index))

    @index_work
    def without_repeats(self) -> "Pattern":
        """Each row sorted, with each of its keys once."""
        return self._of(operations.without_repeats(self.storage, self._find_origin()))

    def with_self_loops(self) -> "Pattern":
        """Each row that lacks its own key gets it as its last entry."""
        return self._with_self_loops() if self.is_measured else self._unmeasured("with loops", 1)

    def without_self_loops(self) -> "Pattern":
        """No row lists its own key."""
        return self._without_self_loops() if self.is_measured else self._unmeasured("without loops", 0)

    @index_work
    def _with_self_loops(self) -> "Pattern":
        return self._of(operations.with_self_loops(self.storage, self._find_origin()))

    @index_work
    def _without_self_loops(self) -> "Pattern":
        return self._of(operations.without_self_loops(self.storage, self._find_origin()))

    def _unmeasured(self, maker: str, added: int) -> "Pattern":
        (b, h, m, n), origin, bounds = self.shape, self._find_origin(), self._storage.bounds
        assert bounds is not None
        operations.check_square(self._storage)
        check_total("entries", b * h * (self.num_slots + added * m))
        form = unmeasured.Form(
            m, n, bounds.longest_row + added, edges=origin.count if origin else 0, repeats=int(self.may_repeat)
        )
        with unseen():
            return unmeasured.make(
                type(self), maker, [*self._traceable_indices(), *([origin.places] if origin else [])], form
            )

    @classmethod
    @index_work
    def from_dense(cls, mask: Tensor) -> "Pattern":
        """From a mask, `[M, N]` or `[b, h, M, N]`, in which zero or False hides."""
        return cls._of(conversions.from_dense(mask))

    @classmethod
    def from_edge_index(
        cls, edge_index: Tensor, num_queries: int, num_keys: int | None = None, *, check: bool = True
    ) -> "Pattern":
        """From `[2, E]` edges as in PyG: target `edge_index[1]` attends to source `edge_index[0]`.

        Repeats are kept, and `pattern.align(edge_attr)` is in the pattern's order. With `check=False`, edges with an
        end out of range become padding, nothing waits for the GPU, and `torch.compile` can trace this.
        """
        build = edge_lists.from_edge_index if check_flag("check", check) else edge_lists.unchecked
        return build(cls, edge_index, num_queries, num_keys)

    @index_work
    def to_edge_index(self) -> Tensor:
        """`[2, E]`, int64: keys above queries, in the pattern's order."""
        return conversions.to_edge_index(operations.ragged(self.storage))

    @classmethod
    @index_work
    def from_block_layout(
        cls,
        layout: "Tensor | Pattern",
        block_size: int | tuple[int, int],
        *,
        num_queries: int | None = None,
        num_keys: int | None = None,
    ) -> "Pattern":
        """From a mask of blocks, `[R, C]`, `[h, R, C]` or `[b, h, R, C]`, or a pattern of them.

        `num_queries` and `num_keys` cut the last blocks short.
        """
        blocks = layout.storage if isinstance(layout, Pattern) else conversions.layout_of(layout)
        return cls._of(conversions.from_block_layout(blocks, block_size, num_queries, num_keys))

    @index_work
    def to_block_layout(self, block_size: int | tuple[int, int]) -> Tensor:
        """`[b, h, R, C]`, bool: True for each block that holds an entry."""
        return conversions.to_block_layout(self.storage, block_size)

    @classmethod
    @index_work
    def from_block_mask(cls, block_mask: Any) -> "Pattern":
        """From FlexAttention's `BlockMask`, entry for entry, with that mask's batch and head sizes."""
        return cls._of(rules.from_block_mask(block_mask))

    @classmethod
    @index_work
    def from_sparse(cls, matrix: Tensor, *, drop_zeros: bool = False) -> "Pattern":
        """From a 2-D or 4-D sparse tensor of any layout. A stored zero is an entry, unless `drop_zeros`."""
        return matrices.from_sparse(cls, matrix, drop_zeros)

    def to_sparse(
        self,
        values: Tensor | None = None,
        *,
        layout: torch.layout = torch.sparse_coo,
        block_size: int | tuple[int, int] | None = None,
    ) -> Tensor:
        """`values`, or ones, as a sparse tensor: `[M, N]`, or 4-D COO for several heads. Repeats add up."""
        block = None if block_size is None else conversions.check_block_size(block_size)
        entries = index_work(operations.ragged)(self.storage)
        return matrices.to_sparse(entries, matrices.listed_values(values, self.listed), layout, block)

    @classmethod
    @index_work
    def from_scipy(cls, matrix: Any, *, drop_zeros: bool = False) -> "Pattern":
        """From a SciPy matrix, in the order of `matrix.tocsr()`. A stored zero is an entry, unless `drop_zeros`."""
        return cls._of(matrices.from_scipy(matrix, drop_zeros))

    @index_work
    def to_scipy(self, values: Tensor | None = None) -> Any:
        """`values`, or ones, as a `scipy.sparse.csr_array` in the pattern's order."""
        return matrices.to_scipy(operations.ragged(self.storage), matrices.listed_values(values, self.listed))

    @index_work
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an npz archive to exactly `path`, atomically."""
        files.save(path, self.storage, Lineage(self._order, self._find_origin()))

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        num_queries: int | None = None,
        num_keys: int | None = None,
        first_index: int = 0,
        drop_zeros: bool = False,
        source: str | int | None = None,
        target: str | int | None = None,
        symmetric: bool | None = None,
    ) -> "Pattern":
        """Reads NumPy's files (ours, SciPy's, CSR or edges), Matrix Market or an edge list, onto the CPU.

        The sizes supply what a file leaves open, and must match what it states. `first_index` is the number of the
        edges' first node. `source` and `target` pick the columns, by name or by position from 0, that hold each
        edge's key and its query. `symmetric` says whether to add the reverse edges; by default the file does.
        `drop_zeros` leaves out a matrix's stored zeros. An option that the format cannot honour is refused.
        """
        options = files.Options(num_queries, num_keys, first_index, drop_zeros, source, target, symmetric)
        with unseen():
            return cls._of(*files.load(path, options))

    @index_work
    def picture(self, *, size: int = 32, batch: int = 0, head: int = 0) -> str:
        """One head as text, at most `size` cells a side: `.` is empty, `:-+*` are ever fuller and `#` is full."""
        return picture.text(picture.pick(self.storage, None, batch, head), size)

    @index_work
    def plot(
        self, values: Tensor | None = None, *, batch: int = 0, head: int = 0, bins: int = 256, ax: "Axes | None" = None
    ) -> "Axes":
        """Draws one head with matplotlib, or its `values`, `[E]` or `[B, H, E]`, in at most `bins` cells a side."""
        return picture.plot(picture.pick(self.storage, values, batch, head), bins, ax)

    @index_work
    def __reduce__(self) -> tuple[Any, ...]:
        if isinstance(runs := self._storage, Runs):
            sizes = runs.height, *self.shape[2:], self.num_slots
            return _restore_runs, (*runs.tensors(), *sizes, runs.is_transpose, runs.is_band, runs.slides)
        arguments, origin = (self.offset, self.columns, self.shape[3], self._order), self._find_origin()
        if Lineage(self._order, origin).is_implied:
            return _restore, arguments
        return _restore, (*arguments, origin[:2] if origin else ())

    @index_work
    def __repr__(self) -> str:
        facts = "" if self.device.type == "meta" else f"{picture.describe(self.storage)}, "
        return f"Pattern(shape={self.shape}, {facts}device='{self.device}')"


@index_work
def _restore(
    offset: Tensor, columns: Tensor, num_keys: int, order: Tensor | None, origin: tuple[Any, ...] | None = None
) -> Pattern:
    """Rebuilds a pickled pattern, checking it again. Version 2 adds the places and count of `origin`, or `()`."""
    pattern = Pattern(offset, columns, num_keys)
    pattern._order = origins.checked_order(order, pattern.columns)
    if origin is None:
        pattern._origin = None if not offset.is_meta and pattern.is_padded else origins.implied(order)
    elif origin:
        pattern._origin = origins.checked(origin[0], origin[1], pattern.listed)
    return pattern


@index_work
def _restore_runs(
    offset: Tensor, starts: Tensor, stops: Tensor, height: int, rows: int, keys: int, slots: int, is_transpose: bool,
    is_band: bool = False, slides: bool = False,
) -> Pattern:  # fmt: skip
    """The last two only steer the choice of plan, so they need no check."""
    if offset.is_meta:
        return Pattern._on_meta(offset, rows, keys, slots, is_transpose)
    runs = with_slots(checked_runs(offset, starts, stops, height, rows, keys, is_transpose), slots)
    return Pattern._of(dataclasses.replace(runs, is_band=bool(is_band), slides=bool(slides)))


torch.serialization.add_safe_globals([_restore, _restore_runs])  # for `torch.load(weights_only=True)`
