"""Patterns in which each query chooses some keys."""

from typing import Any

import torch
from torch import Tensor

from ...runtime.private import is_traced, unobserved, unseen
from ...runtime.tracers import readable
from .. import Pattern, unmeasured
from ..arguments import check_array, check_integers, with_batch_and_heads
from ..checks import MAX_SIZE, Summary, check_count
from ..limits import check_memory, check_total, index_work
from ..origin import Table, packed
from ..storage import tables
from ..storage.cuda import read_reports
from ..storage.entries import Entries
from ..storage.ragged import Ragged
from ..storage.runs import check_shape

_CHUNK = 1 << 24
"""How many distances are held at a time."""

TABLE_BYTES = 16
"""The least memory that sorting a table takes for each index."""


def top_k(indices: Tensor, num_keys: int | None = None, *, check: bool = True) -> Pattern:
    """Each query attends to the keys in its row of `indices`, `[M, k]` or `[b, h, M, k]`.

    A negative index means none. Rows come out sorted and without repeats. `columns` keeps `M * k` slots a head,
    so no shape depends on a value and `torch.compile` can trace this. `num_keys=None` means `M`.
    `align` takes one value for each index, in the order of `indices.flatten(-2)`.
    With `check=False`, indices from `num_keys` on mean none too, and nothing waits for the GPU.
    """
    with unseen():
        table = with_batch_and_heads("indices", check_integers("indices", indices))
        b, h, m, k = table.shape
        keys = number_of_keys(num_keys, m, check)
        check_total("slots", b * h * m * (k + 1), table.device, TABLE_BYTES)
        if not check:
            check_shape(b, h, m, keys)
            return unmeasured.make(Pattern, "keys", [table], unmeasured.Form(m, keys, k))
        return _checked(table if is_traced(table) else readable("indices", table), keys)


def number_of_keys(num_keys: int | None, rows: int, check: Any) -> int:
    if not isinstance(check, bool):
        raise TypeError(f"check must be True or False, got {check!r}")
    if num_keys is None and not check:
        raise ValueError("num_keys is required with check=False, since indices from there on are silently skipped")
    return rows if num_keys is None else check_count("num_keys", num_keys)


def _checked(indices: Tensor, num_keys: int) -> Pattern:
    if tables.has_kernels(indices):
        with unobserved():
            offset, columns, table, reports = tables.by_kernels("keys", indices, num_keys)
        if (summary := read_reports(reports)) is None:
            raise _too_large(indices, num_keys)
        pattern = Pattern._of(Entries(offset, columns, num_keys, Summary(*summary)))
    else:
        table = indices.clamp(-1, MAX_SIZE).int().contiguous()  # a copy, in which what is too large stays so
        ordered = table.sort().values
        try:
            pattern = Pattern(*packed(ordered, ordered), num_keys)
        except ValueError:
            if int(indices.max()) < num_keys:
                raise
            raise _too_large(indices, num_keys) from None
    pattern._origin = Table(table)
    return pattern


def _too_large(indices: Tensor, num_keys: int) -> ValueError:
    return ValueError(f"indices holds {int(indices.max())}, but there are {num_keys} keys; pass num_keys")


@index_work
def knn(points: Tensor, k: int, *, keys: Tensor | None = None, include_self: bool = True) -> Pattern:
    """Each of `points`, `[M, d]` or `[B, M, d]`, attends to its `k` nearest among `keys`, or among the points.

    Distances are Euclidean, in float64. They are taken in chunks, so memory follows the entries, but time does not.
    Without `keys`, a point counts as its own nearest, or is left out if `include_self` is False.
    """
    queries = _check_points("points", points)
    others = queries if keys is None else _check_points("keys", keys)
    if others.device != queries.device:
        raise ValueError(f"points is on {queries.device} but keys is on {others.device}; move one with .to()")
    if others.shape[2] != queries.shape[2] or (len(others) != len(queries) and 1 not in (len(others), len(queries))):
        raise ValueError(f"points {list(queries.shape)} and keys {list(others.shape)} differ in batch or coordinates")
    if keys is not None and not include_self:
        raise ValueError("include_self=False needs points to be their own keys; leave keys out")
    b, m, n = len(queries) if len(others) == 1 else len(others), queries.shape[1], others.shape[1]
    k = min(check_count("k", k), n if include_self else max(n - 1, 0))
    check_total("entries", b * m * k, queries.device, TABLE_BYTES)
    queries = _finite("points", queries)
    others = queries if keys is None else _finite("keys", others)

    centre = others.mean(1, keepdim=True)  # far from the origin, the expansion of |q - k|^2 below would cancel
    queries, others = queries - centre, others - centre
    norms = others.square().sum(2)[:, None]
    table = torch.empty(b, m, k, dtype=torch.int32, device=queries.device)
    step = max(_CHUNK // max(b * n, 1), 1)
    for row in range(0, m, step):
        distances = (queries[:, row : row + step] @ others.mT).mul_(-2).add_(norms)  # less |q|^2, which a row shares
        if keys is None:
            distances.diagonal(row, 1, 2).fill_(-torch.inf if include_self else torch.inf)
        table[:, row : row + step] = distances.topk(k, largest=False, sorted=False).indices
    return table_pattern(table[:, None], n)


def _check_points(name: str, points: Tensor) -> Tensor:
    """`[B, M, d]`."""
    points = check_array(name, points).detach()
    if points.dim() not in (2, 3) or points.is_complex():
        raise ValueError(
            f"{name} must be real, [count, coordinates] or [batch, count, coordinates]; "
            f"got {points.dtype} of shape {list(points.shape)}"
        )
    return points[None] if points.dim() == 2 else points


def _finite(name: str, points: Tensor) -> Tensor:
    """As float64."""
    check_memory("coordinates", points.numel(), points.device, 16)
    if not points.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinite coordinates; remove those points")
    return points.double()


def table_pattern(table: Tensor, num_keys: int) -> Pattern:
    """From `[b, h, M, k]` distinct keys, int32, with -1 for none. Unlike `top_k`, it spends no slot on those."""
    table = table.sort().values
    keep = table >= 0
    return Pattern._of(Ragged(keep.sum(3), table[keep], num_keys))
