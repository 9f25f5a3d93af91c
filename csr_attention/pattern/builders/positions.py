"""Where a builder's queries stand among its keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..checks import MAX_SIZE, check_count, check_positive
from ..storage.entries import Entries, check_integers, check_total, runs

Device = torch.device | str | int | None
Start = int | Sequence[int] | Tensor | None


def place(n: int, num_keys: int | None, query_start: Start, device: Device) -> tuple[Tensor, int]:
    """Each query's position, `[b, 1, n]`, and the number of keys."""
    n = check_count("n", n)
    if num_keys is not None:
        num_keys = check_count("num_keys", num_keys)
    if query_start is None and num_keys is not None and num_keys != n:
        raise ValueError(
            f"query_start is required for {n} queries and {num_keys} keys; pass {num_keys - n} "
            "if the queries are the last positions, as in decoding, or 0 if they are the first"
        )
    start = check_integers("query_start", 0 if query_start is None else query_start).long()
    if start.dim() > 1 or start.numel() == 0:
        raise ValueError(f"query_start must be an integer or one per batch element, got shape {list(start.shape)}")
    starts = start.flatten().tolist()
    if max(map(abs, starts)) > MAX_SIZE:
        raise ValueError(f"query_start must be within ±{MAX_SIZE:,}, got {query_start}")
    if num_keys is None:
        num_keys = check_count("query_start + n", max(*starts, 0) + n)
    check_total("rows", len(starts) * n)
    start = start if device is None else start.to(device)
    return start.reshape(-1, 1, 1) + torch.arange(n, device=start.device), num_keys


def per_batch(position: Tensor, batch: int | None) -> Tensor:
    """The positions of `batch` elements; None means as many as `query_start` gave."""
    if batch is None:
        return position
    if len(position) not in (1, check_positive("batch", batch)):
        raise ValueError(f"batch is {batch}, but query_start has {len(position)} values")
    return position.expand(batch, -1, -1)


def visible_keys(position: Tensor, num_keys: int, causal: bool) -> Tensor:
    """How many leading keys each query may see."""
    return (position + 1).clamp(0, num_keys) if causal else torch.full_like(position, num_keys)


def between(first: Tensor, last: Tensor, num_keys: int, step: int = 1) -> Entries:
    """Each row lists those of `first, first + step, ...` up to `last` that are keys."""
    first = torch.where(first < 0, first % step, first)
    lengths = ((last.clamp(max=num_keys - 1) - first) // step + 1).clamp(min=0)
    return Entries(lengths, runs(first, lengths, step), num_keys)
