"""The part of `Pattern` that owns the indices: it checks them once, and keeps what is derived from them."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..runtime.cache import Cache
from ..runtime.captures import refuse_waiting
from ..runtime.gpus import runs_kernels
from ..runtime.private import is_recorded, is_recording, is_traced, tracked_version, unobserved, unseen
from ..runtime.store import Store, tensors_in
from ..runtime.tracers import readable
from . import origin as origins
from . import owners, traced
from .checks import Summary, check_count, check_layout, check_size, checked_copies, checked_when_run, listed
from .head_start import SURVEYS, follow_precedent, size_class_of
from .limits import index_work
from .origin import Origin, Table
from .storage import csr, rectangles
from .storage.cuda import Check, copy_checked
from .storage.entries import Entries
from .storage.protocol import Storage
from .storage.ragged import Ragged
from .storage.runs import Runs, check_shape
from .storage.stored import checked_runs

Value = TypeVar("Value")
Self = TypeVar("Self", bound="PatternBase")

ALIKE_KEPT = 256
_of_alike: Cache[Any] = Cache(ALIKE_KEPT)


class PatternBase:
    """Checked, immutable indices and the facts about them. `Pattern` adds the operations."""

    size_class: Hashable = None  # that of its `Check`, if it had one
    _tree: Any = None  # the leaves that a trace made it from
    _ticket: Tensor | None = None  # in a trace, for the pattern that `check=False` will have made when the graph runs

    def __init__(self, offset: Tensor, columns: Tensor, num_keys: int | None = None) -> None:
        with unseen():
            offset, columns = check_layout(offset, columns)
        num_keys = offset.shape[2] - 1 if num_keys is None else check_count("num_keys", num_keys)
        self._order: Tensor | None = None
        self._origin: Origin | Table | None = None
        self._store: Store | None = None
        if is_traced(offset):
            # There are no values to read yet: the operator, or the first eager use, checks them.
            self._hold(Entries(offset.clone(), columns.clone(), num_keys))
        else:
            self._check_and_own(offset, columns, num_keys)

    @classmethod
    def _of(
        cls: type[Self], built: Ragged | Entries | Runs, order: Tensor | None = None, origin: Origin | None = None
    ) -> Self:
        """Adopts indices that this package made and no caller holds, without checking or copying them."""
        if isinstance(built, Ragged):
            if built.origin is not None:
                origin = built.origin.with_places(built._replace(columns=built.origin.places + 1).to_csr()[1] - 1)
            built = Entries(*built.to_csr(), built.num_keys)
        pattern = cls.__new__(cls)
        with unobserved():
            pattern._own_lineage(order, origin)
            if isinstance(built, Runs):
                check_shape(*built.shape)
                built = built.with_tensors(*(owned(t, torch.int32) for t in built.tensors()))
                built = built if built.bounds or built.is_smaller or built.is_transpose else built.entries()
            else:
                check_size(built.offset, built.columns, built.num_keys)
            pattern._adopt(built)
        return pattern

    @classmethod
    def _of_check(
        cls: type[Self], check: Check, order: Tensor | None = None, origin: Origin | None = None
    ) -> Self | None:
        """As `_of`, if the check passes."""
        check_size(check.offset, check.columns, check.num_keys)
        pattern = cls.__new__(cls)
        with unobserved():
            pattern._own_lineage(order, origin)
            return pattern if pattern._keep_if_sound(check) else None

    def _own_lineage(self, order: Tensor | None, origin: Origin | None) -> None:
        self._order = order if order is None else owned(order, torch.int64)
        self._origin = origins.owned(origin, self._order)

    def _check_and_own(self, offset: Tensor, columns: Tensor, num_keys: int) -> None:
        check_size(offset, columns, num_keys)
        with unobserved():
            offset, columns = readable("offset", offset), readable("columns", columns)
            if not (runs_kernels(offset.device) and self._keep_if_sound(copy_checked(offset, columns, num_keys))):
                offset, columns, summary = checked_copies(offset, columns, num_keys)
                self._keep(Entries(offset, columns, num_keys, summary))

    def _keep_if_sound(self, check: Check) -> bool:
        """The GPU idles from the end of the wait until the next launch, so all that can be done is done before it."""
        storage = Entries(check.offset, check.columns, check.num_keys)
        store = Store(check.offset.device, storage=storage)
        keepers = [step for begin in SURVEYS if (step := begin(check, store))]
        size_class = size_class_of(check)
        if (summary := check.summary(follow_precedent(size_class, check, store))) is None:
            return False
        storage.summary, self.size_class = Summary(*summary), size_class
        for keep in keepers:
            keep()
        self._keep(storage, store)
        return True

    def _check_late(self) -> None:
        storage = self._storage
        if storage.offset.is_meta:
            raise ValueError("this needs the pattern's values, but it is on the meta device; use the CPU or a GPU")
        if not torch.compiler.is_dynamo_compiling() and is_traced(storage.offset):
            raise RuntimeError("this needs the pattern's values, which a trace does not have; do it outside the trace")
        if storage.bounds is not None:  # compiled code made it, by this package's own operator
            with unobserved():
                self._adopt(storage)
        elif isinstance(storage, Entries):
            self._check_and_own(storage.offset, storage.columns, storage.num_keys)
        else:
            with unobserved():
                offset, starts, stops = storage.tensors()
                sizes = storage.height, storage.num_rows, storage.num_keys
                self._adopt(checked_runs(offset, starts, stops, *sizes, storage.is_transpose))

    def _hold(self, storage: Entries | Runs, slots: Tensor | None = None) -> None:
        self._storage, self._shape, self._device = storage, storage.shape, storage.offset.device
        # `torch.compile` lets a tensor's size vary between calls, but not an integer that a module holds.
        if isinstance(storage, Entries):
            self._slots = storage.columns
        else:
            self._slots = torch.empty(0, storage.num_slots, device="cpu") if slots is None else slots

    def _adopt(self, storage: Entries | Runs) -> None:
        self._keep(storage.with_tensors(*(owned(t, torch.int32) for t in storage.tensors())))

    def _keep(self, storage: Entries | Runs, store: Store | None = None) -> None:
        """For tensors that are `owned` already."""
        self._hold(storage)
        self._outline = storage.bounds or storage.summary
        self._watch(*storage.tensors()[:2])
        self._store = store or Store(self._device, storage=storage)

    def _watch(self, first: Tensor, second: Tensor) -> None:
        """From now on, notices writes to these tensors, and can be found by them."""
        self._watched = first, second, tracked_version(first), tracked_version(second)
        owners.register(self, first, second, self._shape[3])

    def derived(self, key: Hashable, build: Callable[[], Value]) -> Value:
        """The value kept under `key`, from `build()` on first need. This is where engines keep their plans."""
        return self.store.get(key, build)

    def for_alike(self, key: Hashable, build: Callable[..., Value], *arguments: Any) -> Value:
        """As `Store.recent`, for a value that follows from the shapes and the outline, and refers to no index.

        Patterns made with `check=False` share these, so that a new table in each step costs the host little.
        """
        store, storage = self.store, self._storage
        if storage.bounds is None:
            return store.recent(key, build, *arguments)
        lines = (storage.height, storage.known_width, storage.starts.shape) if isinstance(storage, Runs) else None
        key = (self._device, self._shape, self._outline, lines, self.may_repeat, key)
        found = _of_alike.find(key)
        if found is None:
            with unobserved():
                found = _of_alike.put(key, build(*arguments))
        return found

    def _kept(self, key: Hashable, build: Callable[[], Value]) -> Value:
        """As `derived`, but in a trace, where nothing can be kept, `build` becomes part of the graph."""
        return build() if is_traced(self._storage.offset) else self.derived(key, build)

    @property
    def storage(self) -> Storage:
        """The indices as they are held: checked, contiguous and ready for a kernel on the current stream."""
        if torch.compiler.is_dynamo_compiling():
            return self._storage
        return self.store.get("storage", lambda: self._storage)

    def indices(self) -> tuple[Tensor, Tensor]:
        """`(offset, columns)`, as ready as `storage`. A compact pattern is spelled out on first need, and kept so."""
        storage = self.store.get("storage", lambda: self._storage)
        if isinstance(storage, Entries):
            return storage.offset, storage.columns
        return self.derived("indices", self._spell_out)

    def _spell_out(self) -> tuple[Tensor, Tensor]:
        storage = self.storage
        entries = storage.entries() if storage.bounds else self._spelled(storage.entries)
        self._watch(entries.offset, entries.columns)
        return entries.offset, entries.columns

    @index_work
    def _spelled(self, spell_out: Callable[[], Value]) -> Value:
        if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                "a compact pattern cannot be spelled out while a CUDA graph is captured; "
                "run the step once with this pattern before capturing it"
            )
        return spell_out()

    @property
    def _is_symbolic(self) -> bool:
        """Whether a graph must get the members of a compact pattern from an operator."""
        if self._store is None or torch.compiler.is_dynamo_compiling():
            return True
        return is_recording() and is_recorded(self._storage.offset)

    def _traced_member(self, storage: Runs, member: str) -> Tensor:
        sizes = storage.height, storage.num_rows, storage.num_keys, self.num_slots
        return traced.spelled_out(storage.offset, storage.starts, storage.stops, *sizes, member, self._ticket)

    def _traceable_indices(self) -> tuple[Tensor, Tensor]:
        """As `indices`, for torch's own operators. In a trace, unchecked indices are checked when the graph runs."""
        if not is_traced(self._storage.offset):
            return self.indices()
        if self.is_checked or not self.is_measured:
            return self.offset, self.columns
        return checked_when_run(self.offset, self.columns, self.shape[3])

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
            self._check_late()
            assert self._store is not None
        first, second, first_version, second_version = self._watched
        if tracked_version(first) != first_version or tracked_version(second) != second_version:
            raise ValueError(
                "this Pattern's offset or columns was changed in place, but a Pattern is immutable; "
                "edit a clone and build a new Pattern from it"
            )
        return self._store

    @property
    def offset(self) -> Tensor:
        """`[b, h, M + 1]`, int32."""
        storage = self._storage
        if isinstance(storage, Entries):
            return storage.offset
        return self._traced_member(storage, "offset") if self._is_symbolic else self.indices()[0]

    @property
    def columns(self) -> Tensor:
        """`[b, h, E]`, int32."""
        storage = self._storage
        if isinstance(storage, Entries):
            return storage.columns
        return self._traced_member(storage, "columns") if self._is_symbolic else self.indices()[1]

    @property
    def rows(self) -> Tensor:
        """`[b, h, E]`, int32: each entry's row, and 0 for padding."""
        with unseen():
            return csr.rows_of(self._traceable_indices()[0], self.num_slots)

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
        storage = self._storage
        if not (isinstance(storage, Runs) and storage.is_transpose):
            return self._order
        if self._is_symbolic:
            return self._traced_member(storage, "order")
        self.store.get("storage", lambda: storage)  # so that this stream may read it
        return self.derived("order", lambda: self._spelled(lambda: rectangles.order_of(storage)))

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """`(b, h, M, N)`."""
        return self._storage.shape if torch.compiler.is_compiling() or self._tree is not None else self._shape

    @property
    def device(self) -> torch.device:
        return self._device

    @property
    def nnz(self) -> int:
        """The number of entries in all heads, without padding."""
        return self._summary.nnz

    @property
    def num_slots(self) -> int:
        """`E`: the size of per-entry tensors. A head with fewer entries is padded."""
        return self._slots.shape[-1]

    @property
    def longest_row(self) -> int:
        return self._summary.longest_row

    @property
    def _summary(self) -> Summary:
        outline = self.outline
        return outline if self.is_measured or outline.nnz == 0 else self.derived("summary", self._measure)

    def _measure(self) -> Summary:
        refuse_waiting(self._device, "counting the entries")
        return self.storage.summary

    @property
    def is_measured(self) -> bool:
        """False for a pattern made with `check=False`, even once its entries have been counted."""
        return self._storage.bounds is None

    @property
    def is_compact(self) -> bool:
        """Whether it is stored as runs. This is far quicker to ask than `storage`, which readies the indices."""
        return isinstance(self._storage, Runs)

    @property
    def may_repeat(self) -> bool:
        """Whether a pattern that is not measured may list a key twice in a row. Only one made of edges can."""
        return isinstance(self._storage, Entries) and self._storage.may_repeat

    @property
    def outline(self) -> Summary:
        """What engines go by, and never wait for: the entries and the longest row, or bounds on them."""
        if self._store is None:
            storage = self.storage
            return storage.bounds or storage.summary
        return self._outline

    @property
    def is_padded(self) -> bool:
        """Whether some head has fewer entries than `columns` has slots."""
        return self.nnz < self.shape[0] * self.shape[1] * self.num_slots

    @property
    def may_be_padded(self) -> bool:
        """As `is_padded`, without waiting."""
        return not self.is_measured or self.is_padded

    @property
    def nbytes(self) -> int:
        """The memory held by the indices and by everything derived from them so far."""
        return sum({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in self.tensors()}.values())

    def tensors(self) -> Iterator[Tensor]:
        """The indices, and all that is derived from them so far."""
        yield from self.store.tensors()
        yield from tensors_in((self._order, self._origin))


def owned(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous tensor with a version counter."""
    tensor = readable("an argument", tensor)
    return (tensor if tensor.dtype == dtype and not tensor.is_inference() else tensor.to(dtype, copy=True)).contiguous()
