"""The part of `Pattern` that owns the indices: it checks them once, and keeps what is derived from them."""

from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from ..runtime.private import is_traced, unobserved, unseen, version_of
from ..runtime.store import Store, tensors_in
from . import owners
from .checks import Summary, check_count, check_layout, check_size, checked_copies, checked_when_run, listed
from .origin import Origin, Table
from .storage import csr

Value = TypeVar("Value")


class PatternBase:
    """Checked, immutable indices and the facts about them. `Pattern` adds the operations."""

    def __init__(self, offset: Tensor, columns: Tensor, num_keys: int | None = None) -> None:
        with unseen():
            offset, columns = check_layout(offset, columns)
        self._num_keys = offset.shape[2] - 1 if num_keys is None else check_count("num_keys", num_keys)
        self._order: Tensor | None = None
        self._origin: Origin | Table | None = None
        self._store: Store | None = None
        if is_traced(offset):
            # There are no values to read yet: the operator, or the first eager use, checks them.
            self._offset, self._columns = offset.clone(), columns.clone()
        else:
            self._check_and_own(offset, columns)

    def _check_and_own(self, offset: Tensor, columns: Tensor) -> None:
        check_size(offset, columns, self._num_keys)
        with unobserved():
            offset, columns = torch.func.debug_unwrap(offset), torch.func.debug_unwrap(columns)
            self._adopt(*checked_copies(offset, columns, self._num_keys))

    def _adopt(self, offset: Tensor, columns: Tensor, summary: Summary) -> None:
        self._offset, self._columns = owned(offset, torch.int32), owned(columns, torch.int32)
        self._summary = summary
        self._versions = (version_of(self._offset), version_of(self._columns))
        self._store = Store(offset.device)
        self.indices()
        owners.register(self, self._offset, self._columns, self._num_keys)

    def derived(self, key: Hashable, build: Callable[[], Value]) -> Value:
        """The value kept under `key`, from `build()` on first need. This is where engines keep their plans."""
        return self.store.get(key, build)

    def indices(self) -> tuple[Tensor, Tensor]:
        """`(offset, columns)`, checked, int32, contiguous and ready for a kernel on the current stream."""
        return self.derived("indices", lambda: (self._offset, self._columns))

    def _traceable_indices(self) -> tuple[Tensor, Tensor]:
        """As `indices`, for torch's own operators. In a trace, unchecked indices are checked when the graph runs."""
        if not is_traced(self._offset):
            return self.indices()
        if self.is_checked:
            return self._offset, self._columns
        return checked_when_run(self._offset, self._columns, self._num_keys)

    def _kept(self, key: Hashable, build: Callable[[], Value]) -> Value:
        """As `derived`, but in a trace, where nothing can be kept, `build` becomes part of the graph."""
        return build() if is_traced(self._offset) else self.derived(key, build)

    def _find_origin(self) -> Origin | None:
        origin = self._origin
        if origin is None:
            return None
        return self._kept("origin", origin.origin if isinstance(origin, Table) else lambda: origin)

    @property
    def is_checked(self) -> bool:
        """False for a pattern made in compiled code or on the meta device, until an eager use checks it."""
        return self._store is not None

    @property
    def store(self) -> Store:
        """The derived values. Reaching them confirms that the indices are checked and unchanged."""
        if self._store is None:
            if self._offset.is_meta:
                raise ValueError("this needs the pattern's values, but it is on the meta device; use the CPU or a GPU")
            self._check_and_own(self._offset, self._columns)
        if self._versions != (version_of(self._offset), version_of(self._columns)):
            raise ValueError(
                "this Pattern's offset or columns was changed in place, but a Pattern is immutable; "
                "edit a clone and build a new Pattern from it"
            )
        assert self._store is not None
        return self._store

    @property
    def offset(self) -> Tensor:
        """`[b, h, M + 1]`, int32."""
        return self._offset

    @property
    def columns(self) -> Tensor:
        """`[b, h, E]`, int32."""
        return self._columns

    @property
    def rows(self) -> Tensor:
        """`[b, h, E]`, int32: each entry's row, and 0 for padding."""
        with unseen():
            return csr.rows_of(self._traceable_indices()[0], self._columns.shape[2])

    @property
    def listed(self) -> Tensor:
        """`[b, h, E]`, bool: True for entries, False for padding."""
        with unseen():
            return listed(*self._traceable_indices())

    @property
    def order(self) -> Tensor | None:
        """Each entry's position in the source that it was rearranged from, or None.

        It is `[E]` when `b = h = 1`; otherwise `[b, h, E]`, counting within each head.
        """
        return self._order

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """`(b, h, M, N)`."""
        b, h, segments = self._offset.shape
        return b, h, segments - 1, self._num_keys

    @property
    def device(self) -> torch.device:
        return self._offset.device

    @property
    def nnz(self) -> int:
        """The number of entries in all heads, without padding."""
        if self._store is None:
            self.indices()
        return self._summary.nnz

    @property
    def num_slots(self) -> int:
        """`E`: the size of per-entry tensors. A head with fewer entries is padded."""
        return self._columns.shape[2]

    @property
    def longest_row(self) -> int:
        self.indices()
        return self._summary.longest_row

    @property
    def is_padded(self) -> bool:
        """Whether some head has fewer entries than `columns` has slots."""
        return self.nnz < self._columns.numel()

    @property
    def nbytes(self) -> int:
        """The memory held by the indices and by everything derived from them so far."""
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in self.tensors()}.values())

    def tensors(self) -> Iterator[Tensor]:
        """The indices, and all that is derived from them so far."""
        yield from self.store.tensors()
        if self._order is not None:
            yield self._order
        yield from tensors_in(self._origin)


def owned(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous tensor with a version counter."""
    tensor = torch.func.debug_unwrap(tensor)
    return (tensor if tensor.dtype == dtype and not tensor.is_inference() else tensor.to(dtype, copy=True)).contiguous()
