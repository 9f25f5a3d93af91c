"""The `Pattern` class: each operation is a few lines here, on top of the module that does the work."""

import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..runtime.private import is_traced, unobserved, unseen
from . import algebra, conversions, files, lookup, matrices, picture, rules
from . import origin as origins
from .alignment import Aligned
from .base import owned
from .checks import Summary, check_size
from .limits import check_memory, index_work
from .origin import Lineage, Origin
from .storage import csr
from .storage import cuda as cuda_indices
from .storage.entries import Entries, from_csr

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Pattern(Aligned):
    """Which keys each query attends to: checked once, immutable, and the home of the plans derived from it.

    Args:
        offset: `[b, h, M + 1]` or `[M + 1]`, int32 or int64. Row `i` lists `columns[offset[i]:offset[i + 1]]`.
        columns: `[b, h, E]` or `[E]`, in any order within a row. Slots past a head's last offset are padding.
        num_keys: The number of keys; None means as many as rows. A call may bring more keys than this.

    The indices are copied, so later changes to the arguments do not reach the pattern.
    """

    @classmethod
    def _trusted(
        cls,
        offset: Tensor,
        columns: Tensor,
        num_keys: int,
        *,
        order: Tensor | None = None,
        origin: Origin | None = None,
        summary: Summary | None = None,
    ) -> "Pattern":
        """Adopts 3-D indices that this package made and nobody else holds, without checking or copying them."""
        check_size(offset, columns, num_keys)
        pattern = cls.__new__(cls)
        pattern._num_keys = num_keys
        with unobserved():
            pattern._order = order if order is None else owned(order, torch.int64)
            pattern._origin = origins.owned(origin, pattern._order)
            pattern._adopt(offset, columns, summary or _summarise(offset))
        return pattern

    @classmethod
    def _of(cls, entries: Entries) -> "Pattern":
        origin = entries.origin
        if origin is not None:
            origin = origin.with_places(entries._replace(columns=origin.places + 1).to_csr()[1] - 1)
        return cls._trusted(*entries.to_csr(), entries.num_keys, origin=origin)

    @index_work
    def _entries(self, *, with_origin: bool = False) -> Entries:
        origin = self._find_origin() if with_origin else None
        return from_csr(*self.indices(), self._num_keys, origin, padded=self.is_padded)

    def to(self, device: torch.device | str | int) -> "Pattern":
        """This pattern on `device`; itself if it is already there."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"device must be a device, got {type(device).__name__}; use pattern.to(tensor.device)")
        with unseen():
            offset, columns = (t.to(torch.device(device)) for t in (self._offset, self._columns))
            if offset is self._offset:
                return self
            moved = Pattern(offset, columns, self._num_keys)
            moved._order = None if self._order is None else self._order.to(device)
            moved._origin = origins.moved(self._origin, moved._order, offset.device)
            return moved

    @index_work
    def to_dense(self) -> Tensor:
        """`[b, h, M, N]`, bool: True where a row lists a key."""
        check_memory("cells", math.prod(self.shape), self.device, 1)
        dense = torch.zeros(self.shape, dtype=torch.bool, device=self.device)
        b, h, entry = self.listed.nonzero(as_tuple=True)
        dense[b, h, self.rows[b, h, entry], self._columns[b, h, entry]] = True
        return dense

    @index_work
    def transpose(self) -> "Pattern":
        """The pattern in which each key lists the rows that attend to it, ascending. It has an `order`."""
        return self.derived("transpose", lambda: self._transposed(with_order=True, origin=self._find_origin()))

    def private_transpose(self, *, with_order: bool) -> "Pattern":
        """The transpose that kernels read, which callers of `transpose` cannot reach. Its `order` costs memory."""
        with_order = with_order or ("private transpose", True) in self.store
        return self.derived(("private transpose", with_order), lambda: self._transposed(with_order=with_order))

    def _transposed(self, *, with_order: bool, origin: Origin | None = None) -> "Pattern":
        transposed = cuda_indices.transposed if self._offset.is_cuda else csr.transposed
        offset, columns, source, longest = transposed(*self.indices(), self._num_keys)
        order = None
        if with_order:
            order = source if self.shape[:2] == (1, 1) else source.view_as(columns) % max(columns.shape[2], 1)
            origin = origin and origin.with_places(origin.places.gather(2, order.view_as(columns)))
        summary = Summary(self.nnz, longest)
        return Pattern._trusted(offset, columns, self.shape[2], order=order, origin=origin, summary=summary)

    @index_work
    def equal(self, other: "Pattern") -> bool:
        """Whether both have one shape and list the same columns in the same order. Padding and device do not count."""
        if not isinstance(other, Pattern):
            raise TypeError(f"other must be a Pattern, got {type(other).__name__}")
        return (
            self.shape == other.shape
            and torch.equal(self._offset, other._offset.to(self.device))
            and torch.equal(self._columns[self.listed], other._columns[other.listed].to(self.device))
        )

    def gather(self, dense: Tensor) -> Tensor:
        """Picks each entry's value from `dense`, `[M, N]` or `[B, H, M, N]`, differentiably.

        Dimensions of size 1 broadcast, without being expanded. Returns `[B, H, E]`, with 0 for padding.
        """
        dense = lookup.check_dense(dense, self.shape, self.device)
        may_be_padded = is_traced(self._offset) or self.is_padded
        return lookup.gather(dense, *self._traceable_indices(), self._num_keys, may_be_padded=may_be_padded)

    def __or__(self, other: "Pattern") -> "Pattern":
        """The entries of either. As with `&` and `-`, rows come out sorted and without repeats."""
        return self._combined(algebra.union, other)

    def __and__(self, other: "Pattern") -> "Pattern":
        return self._combined(algebra.intersection, other)

    def __sub__(self, other: "Pattern") -> "Pattern":
        return self._combined(algebra.difference, other)

    @index_work
    def _combined(self, operation: Callable[[Entries, Entries], Entries], other: Any) -> "Pattern":
        if not isinstance(other, Pattern):
            return NotImplemented
        return self._of(operation(self._entries(), other._entries()))

    @index_work
    def __getitem__(self, index: Any) -> "Pattern":
        """`pattern[rows]` or `pattern[batch, heads, rows]`, by slices, indices or masks. No dimension is dropped."""
        return self._of(algebra.select(*self.indices(), self._num_keys, self._find_origin(), index))

    @index_work
    def without_repeats(self) -> "Pattern":
        """Each row sorted, with each of its keys once."""
        return self._of(algebra.without_repeats(self._entries(with_origin=True)))

    @index_work
    def with_self_loops(self) -> "Pattern":
        """Each row that lacks its own key gets it as its last entry."""
        return self._of(algebra.with_self_loops(self._entries(with_origin=True)))

    @index_work
    def without_self_loops(self) -> "Pattern":
        """No row lists its own key."""
        return self._of(algebra.without_self_loops(self._entries(with_origin=True)))

    @classmethod
    @index_work
    def from_dense(cls, mask: Tensor) -> "Pattern":
        """From a mask, `[M, N]` or `[b, h, M, N]`, in which zero or False hides."""
        return cls._of(conversions.from_dense(mask))

    @classmethod
    @index_work
    def from_edge_index(cls, edge_index: Tensor, num_queries: int, num_keys: int | None = None) -> "Pattern":
        """From `[2, E]` edges as in PyG: target `edge_index[1]` attends to source `edge_index[0]`.

        Repeats are kept, and `pattern.align(edge_attr)` is in the pattern's order.
        """
        entries, order = conversions.from_edge_index(edge_index, num_queries, num_keys)
        return cls._trusted(
            *entries.to_csr(), entries.num_keys, order=order, origin=origins.of_order(order, len(order))
        )

    @index_work
    def to_edge_index(self) -> Tensor:
        """`[2, E]`, int64: keys above queries, in the pattern's order."""
        return conversions.to_edge_index(self._entries())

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
        blocks = layout._entries() if isinstance(layout, Pattern) else layout
        return cls._of(conversions.from_block_layout(blocks, block_size, num_queries, num_keys))

    @index_work
    def to_block_layout(self, block_size: int | tuple[int, int]) -> Tensor:
        """`[b, h, R, C]`, bool: True for each block that holds an entry."""
        return conversions.to_block_layout(self._entries(), block_size)

    @classmethod
    @index_work
    def from_block_mask(cls, block_mask: Any) -> "Pattern":
        """From FlexAttention's `BlockMask`, entry for entry, with that mask's batch and head sizes."""
        return cls._of(rules.from_block_mask(block_mask))

    @classmethod
    @index_work
    def from_sparse(cls, matrix: Tensor, *, drop_zeros: bool = False) -> "Pattern":
        """From a 2-D or 4-D sparse tensor of any layout. A stored zero is an entry, unless `drop_zeros`."""
        return cls._of(matrices.from_sparse(matrix, drop_zeros))

    def to_sparse(
        self,
        values: Tensor | None = None,
        *,
        layout: torch.layout = torch.sparse_coo,
        block_size: int | tuple[int, int] | None = None,
    ) -> Tensor:
        """`values`, or ones, as a sparse tensor: `[M, N]`, or 4-D COO for several heads. Repeats add up."""
        block = None if block_size is None else conversions.check_block_size(block_size)
        return matrices.to_sparse(self._entries(), matrices.listed_values(values, self.listed), layout, block)

    @classmethod
    @index_work
    def from_scipy(cls, matrix: Any, *, drop_zeros: bool = False) -> "Pattern":
        """From a SciPy matrix, in the order of `matrix.tocsr()`. A stored zero is an entry, unless `drop_zeros`."""
        return cls._of(matrices.from_scipy(matrix, drop_zeros))

    @index_work
    def to_scipy(self, values: Tensor | None = None) -> Any:
        """`values`, or ones, as a `scipy.sparse.csr_array` in the pattern's order."""
        return matrices.to_scipy(self._entries(), matrices.listed_values(values, self.listed))

    @index_work
    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes an npz archive to exactly `path`, atomically."""
        files.save(path, *self.indices(), self._num_keys, Lineage(self._order, self._find_origin()))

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
            offset, columns, keys, found = files.load(path, options)
            order, origin = found if isinstance(found, Lineage) else (found, origins.implied(found))
            return cls._trusted(offset, columns, keys, order=order, origin=origin)

    @index_work
    def picture(self, *, size: int = 32, batch: int = 0, head: int = 0) -> str:
        """One head as text, at most `size` cells a side: `.` is empty, `:-+*` are ever fuller and `#` is full."""
        return picture.text(picture.pick(*self.indices(), self._num_keys, None, batch, head), size)

    @index_work
    def plot(
        self, values: Tensor | None = None, *, batch: int = 0, head: int = 0, bins: int = 256, ax: "Axes | None" = None
    ) -> "Axes":
        """Draws one head with matplotlib, or its `values`, `[E]` or `[B, H, E]`, in at most `bins` cells a side."""
        return picture.plot(picture.pick(*self.indices(), self._num_keys, values, batch, head), bins, ax)

    @index_work
    def __reduce__(self) -> tuple[Any, ...]:
        arguments, origin = (self._offset, self._columns, self._num_keys, self._order), self._find_origin()
        if Lineage(self._order, origin).is_implied:
            return _restore, arguments
        return _restore, (*arguments, origin[:2] if origin else ())

    @index_work
    def __repr__(self) -> str:
        facts = "" if self._offset.is_meta else f"{picture.describe(self.indices()[0], self.shape)}, "
        return f"Pattern(shape={self.shape}, {facts}device='{self.device}')"


def _summarise(offset: Tensor) -> Summary:
    if offset[..., 1:].numel() == 0:
        return Summary(0, 0)
    return Summary(*torch.stack([offset[..., -1].sum(), offset.diff().max()]).tolist())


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


torch.serialization.add_safe_globals([_restore])  # for `torch.load(weights_only=True)`
