"""Takes a pattern to other memory. Indices that are checked stay so, and the host need not wait for the copies."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..runtime.private import is_traced, unobserved, unseen
from . import origin as origins
from . import traced
from .alignment import Aligned
from .checks import check_flag
from .storage.runs import Runs

Self = TypeVar("Self", bound="Movable")


class Movable(Aligned):
    """The part of `Pattern` that follows tensors from device to device."""

    def to(self: Self, device: torch.device | str | int, *, non_blocking: bool = False) -> Self:
        """This pattern on `device`, without its plans; itself if it is already there.

        `non_blocking` is as for a tensor, except that a move to the CPU always waits: its indices must have arrived.
        """
        if not isinstance(device, (torch.device, str, int)):
            raise TypeError(f"device must be a device, got {type(device).__name__}; use pattern.to(tensor.device)")
        check_flag("non_blocking", non_blocking)
        target = torch.device(device)
        if target == self.device:
            return self
        with unseen():
            storage = self._storage
            if (blank := storage.offset.new_empty(0, device=target)).device == self.device:  # "cuda" and "cuda:0"
                return self
            if isinstance(storage, Runs) and blank.is_meta:
                return self._on_meta(storage.offset.to(target), *self.shape[2:], self.num_slots, storage.is_transpose)
            non_blocking = non_blocking and target.type != "cpu"
            if self.is_checked and not is_traced(blank):
                return self._copied(lambda tensor: tensor.to(target, non_blocking=non_blocking))
            moved, order = type(self)(self.offset.to(target), self.columns.to(target), self.shape[3]), self.order
            moved._order = None if order is None else order.to(target)
            moved._origin = origins.copied(self._origin, moved._order, lambda tensor: tensor.to(target))
            return moved

    def pin_memory(self: Self) -> Self:
        """This pattern in pinned memory, from which `to(device, non_blocking=True)` overlaps other work."""
        if self.device.type != "cpu":
            raise ValueError(f"only a pattern on the CPU can be pinned, but this one is on {self.device}")
        return self if self.is_pinned() else self._copied(Tensor.pin_memory)

    def is_pinned(self) -> bool:
        with unseen():
            return self._storage.offset.is_pinned()

    def _copied(self: Self, copy: Callable[[Tensor], Tensor]) -> Self:
        storage: Any = self.storage
        with unobserved():
            order = None if self._order is None else copy(self._order)
            origin = origins.copied(self._origin, order, copy)
            pattern = self._of(storage.with_tensors(*map(copy, storage.tensors())))
        pattern._order, pattern._origin = order, origin
        return pattern

    @classmethod
    def _on_meta(cls: type[Self], offset: Tensor, rows: int, keys: int, slots: int, has_order: bool) -> Self:
        """Without values, runs are no smaller than entries."""
        blank = functools.partial(traced.blank, offset, offset, offset, 1, rows, keys, slots)
        pattern = cls(blank("offset"), blank("columns"), keys)
        pattern._order = blank("order") if has_order else None
        return pattern
