"""Where a builder's queries stand among its keys."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..arguments import check_integers
from ..checks import MAX_SIZE, check_count, check_positive
from ..limits import check_rows
from ..storage.ragged import Ragged
from ..storage.stretches import stretches

Device = torch.device | str | int | None
Start = int | Sequence[int] | Tensor | None


class Placement(NamedTuple):
    """`n` queries for each batch element. Nothing is allocated until `positions` is called."""

    starts: list[int]
    n: int
    num_keys: int
    device: torch.device

    @property
    def rows(self) -> int:
        return len(self.starts) * self.n

    def positions(self) -> Tensor:
        """`[b, 1, n]`, int64."""
        check_rows(self.rows, self.device)
        if len(self.starts) == 1:
            return torch.arange(self.starts[0], self.starts[0] + self.n, device=self.device)[None, None]
        starts = sent(torch.tensor(self.starts, device="cpu"), self.device)
        return starts[:, None, None] + torch.arange(self.n, device=self.device)

    def batch_size(self, batch: int | None) -> int:
        """None means as many elements as `query_start` gave."""
        if batch is None:
            return len(self.starts)
        if len(self.starts) not in (1, batch := check_positive("batch", batch)):
            raise ValueError(f"batch is {batch}, but query_start has {len(self.starts)} values")
        return batch


def place(n: int, num_keys: int | None, query_start: Start, device: Device) -> Placement:
    n = check_count("n", n)
    if num_keys is not None:
        num_keys = check_count("num_keys", num_keys)
    if query_start is None and num_keys is not None and num_keys != n:
        raise ValueError(
            f"query_start is required for {n} queries and {num_keys} keys; pass {num_keys - n} "
            "if the queries are the last positions, as in decoding, or 0 if they are the first"
        )
    if query_start is None or type(query_start) is int:
        starts = [query_start or 0]
    else:
        start = check_integers("query_start", query_start)
        if start.dim() > 1 or start.numel() == 0:
            raise ValueError(f"query_start must be an integer or one per batch element, got shape {list(start.shape)}")
        starts, device = start.flatten().tolist(), start.device if device is None else device
    if max(map(abs, starts)) > MAX_SIZE:
        raise ValueError(f"query_start must be within ±{MAX_SIZE:,}, got {query_start}")
    if num_keys is None:
        num_keys = check_count("query_start + n", max(*starts, 0) + n)
    return Placement(starts, n, num_keys, resolved(device))


def resolved(device: Device) -> torch.device:
    """A model built under `torch.device("meta")` still needs its pattern's values."""
    if device is not None:
        return torch.device(device)
    default = torch.get_default_device()
    return torch.device("cpu") if default.type == "meta" else default


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """A CPU tensor that no caller holds, on `device`, without waiting for a GPU."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def between(first: Tensor, last: Tensor, num_keys: int, step: int = 1) -> Ragged:
    """Each row lists those of `first, first + step, ...` up to `last` that are keys."""
    first = torch.where(first < 0, first % step, first)
    lengths = ((last.clamp(max=num_keys - 1) - first) // step + 1).clamp(min=0)
    return Ragged(lengths, stretches(first, lengths, step), num_keys)
