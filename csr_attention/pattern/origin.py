"""Where a pattern's entries stood among the edges that the user first gave."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .checks import MAX_SIZE, check_below, check_count
from .scans import cumsum_


class Origin(NamedTuple):
    """Each entry's place among the `count` edges given for its head."""

    places: Tensor  # shaped like the columns, with -1 for added entries and padding
    count: int  # type: ignore[assignment]
    is_order: bool = False  # whether `places` is the pattern's `order`, in which case none is -1

    def with_places(self, places: Tensor) -> "Origin":
        return Origin(places, self.count)

    def shifted(self, before: int) -> "Origin":
        """After `before` other edges."""
        return Origin((self.places + before).where(self.places >= 0, -1), self.count + before)

    def slots(self) -> Tensor:
        """`[b, h, count]`: each given edge's first slot, or -1."""
        b, h, size = self.places.shape
        slots = self.places.new_full((b, h, self.count + 1), size)
        every_slot = torch.arange(size, dtype=slots.dtype, device=slots.device).expand(b, h, size)
        slots = slots.scatter_reduce_(2, self.places.long() + 1, every_slot, "amin")[..., 1:]
        return slots.where(slots < size, -1)


class Table(NamedTuple):
    """A copy of the table given to `top_k`. Few callers ask for its origin, so that is worked out only then."""

    keys: Tensor  # [b, h, M, k], int32

    def origin(self) -> Origin:
        _, _, m, k = self.keys.shape
        keys, places = self.keys.sort(stable=True)
        places = places.int() + k * torch.arange(m, dtype=torch.int32, device=keys.device)[:, None]
        return Origin(packed(keys, places + 1)[1] - 1, m * k)


class Lineage(NamedTuple):
    """What is stored beside a pattern's indices."""

    order: Tensor | None
    origin: Origin | None

    @property
    def is_implied(self) -> bool:
        """Whether `implied` gives the origin back from the order alone."""
        return self.origin.is_order if self.origin else self.order is None or self.order.dim() != 1


def packed(keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Of each sorted row of `[b, h, M, k]` keys, keeps the distinct ones that are not negative.

    Returns their offsets, and their `values` in `M * k` slots a head, the unused ones 0.
    """
    b, h, m, k = keys.shape
    if keys.numel() == 0:
        return keys.new_zeros(b, h, m + 1), values.new_zeros(b, h, m * k)
    keep = keys >= 0
    keep[..., 1:].logical_and_(keys[..., 1:] != keys[..., :-1])
    # One scan through all heads: a GPU scans a few long rows far more slowly.
    rank = cumsum_(keep.flatten().int()).view(b, h, m, k)
    before_head = rank[..., :1, 0] - keep[..., :1, 0].int()
    offset = pad(rank[..., -1] - before_head, (1, 0))
    # What is dropped lands in one of `m` spare slots in front, so that rows do not contend for an address.
    spare = torch.arange(m, dtype=torch.int32, device=keys.device)[:, None]
    slot = torch.where(keep, rank.add_(m - 1 - before_head[..., None]), spare)
    return offset, values.new_zeros(b, h, m * (k + 1)).scatter_(2, slot.flatten(2), values.flatten(2))[..., m:]


def of_order(order: Tensor, count: int) -> Origin:
    """The origin of a pattern that was sorted straight from `count` edges."""
    return Origin(order[None, None], count, is_order=True)


def implied(order: Tensor | None) -> Origin | None:
    """What an `order` says where nothing else does: in an edge list, and in version 1 files and pickles."""
    if order is None or order.dim() != 1:
        return None
    return of_order(order, len(order) if order.is_meta or len(order) == 0 else int(order.max()) + 1)


def owned(origin: Origin | None, order: Tensor | None) -> Origin | None:
    """In tensors that outlast a `torch.func` level. One that is the pattern's `order` shares its memory."""
    if origin is not None and origin.is_order and order is not None:
        return of_order(order, origin.count)
    return origin and origin.with_places(torch.func.debug_unwrap(origin.places).int())


def copied(
    origin: Origin | Table | None, order: Tensor | None, copy: Callable[[Tensor], Tensor]
) -> Origin | Table | None:
    """`order` is a copy already."""
    if isinstance(origin, Table):
        return Table(copy(origin.keys))
    if origin is not None and origin.is_order and order is not None:
        return of_order(order, origin.count)
    return origin and origin.with_places(copy(origin.places))


def checked_order(order: Any, columns: Tensor) -> Tensor | None:
    """An order from a file or a pickle."""
    if order is None:
        return None
    if not isinstance(order, Tensor) or order.dtype not in (torch.int32, torch.int64):
        raise ValueError("order must hold integers")
    if order.shape != (columns.shape[2:] if columns.shape[:2] == (1, 1) else columns.shape):
        raise ValueError(f"order has shape {list(order.shape)}, which does not fit columns, {list(columns.shape)}")
    if not order.is_meta:
        check_below("order", order, columns.shape[2], "the number of entries")
    return order


def checked(places: Any, count: Any, listed: Tensor) -> Origin:
    """An origin from a file or a pickle, for a pattern whose entries are where `listed` is True."""
    count = check_count("the number of given edges", count)
    if not isinstance(places, Tensor) or places.dtype not in (torch.int32, torch.int64) or places.shape != listed.shape:
        raise ValueError(f"places must hold one integer for each slot of columns, {list(listed.shape)}")
    if listed.shape[0] * listed.shape[1] * count > MAX_SIZE:
        raise ValueError(f"{count:,} edges were given for each head, and the limit over all heads is {MAX_SIZE:,}")
    if not places.is_meta and ((places < -1) | (places >= count)).any():
        raise ValueError(f"places must be at least -1 and below the number of given edges, {count}")
    return Origin(places.where(listed, -1).int(), count)
