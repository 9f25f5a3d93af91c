"""Spells a compact pattern out in compiled code, which cannot reach what the pattern keeps."""

from typing import Any

import torch
from torch import Tensor

from . import owners
from .storage import rectangles
from .storage.stored import checked_runs, with_slots


@torch.library.custom_op("csr_attention::spelled_out", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def spelled_out(
    offset: Tensor,
    starts: Tensor,
    stops: Tensor,
    height: int,
    rows: int,
    keys: int,
    slots: int,
    member: str,
    ticket: Tensor | None = None,
) -> Tensor:
    """The `offset`, `columns` or `order` of the pattern with these runs. A copy, since a graph may overwrite it.

    The `ticket` of a pattern that the graph has made keeps that pattern alive until now.
    """
    pattern = owners.owner_of(offset, starts, keys)
    if pattern is not None:
        check_sizes(pattern.shape[2], pattern.num_slots, rows, slots)
        return owners.copy_for(pattern, getattr(pattern, member))
    storage = with_slots(checked_runs(offset, starts, stops, height, rows, keys), slots)
    check_sizes(rows, storage.num_slots, rows, slots)
    return rectangles.order_of(storage) if member == "order" else getattr(storage.entries(), member)


@spelled_out.register_fake
def blank(
    offset: Tensor, starts: Tensor, stops: Tensor, height: int, rows: int, keys: int, slots: int, member: str, *_: Any
) -> Tensor:
    b, h = offset.shape[:2]
    if member == "order":
        return offset.new_empty((slots,) if b * h == 1 else (b, h, slots), dtype=torch.int64)
    return offset.new_empty(b, h, rows + 1 if member == "offset" else slots)


def check_sizes(rows: int, slots: int, graph_rows: int, graph_slots: int) -> None:
    if (rows, slots) != (graph_rows, graph_slots):
        raise ValueError(
            f"the graph was made for a pattern with {graph_rows:,} rows and {graph_slots:,} slots, "
            f"but this one has {rows:,} and {slots:,}"
        )
