"""Patterns of nearest neighbours."""

import importlib.util

import torch
from torch import Tensor

from ...runtime.private import unobserved
from ...runtime.tracers import readable
from .. import Pattern
from ..arguments import check_array
from ..checks import check_count
from ..limits import check_memory, check_total, index_work
from ..optional import require
from .tables import TABLE_BYTES, table_pattern

_CHUNK = 1 << 24
"""How many distances are held at a time."""

TREE_COORDINATES, TREE_POINTS, TREE_POINTS_ON_A_GPU = 8, 1024, 1 << 16
"""A k-d tree beats comparing every pair with at most so many coordinates, and from so many points on."""

TIED_PAIRS = 1 << 30
"""Where a row's last place is tied, comparing every pair decides, as it does without SciPy: up to so many pairs."""


@index_work
def knn(points: Tensor, k: int, *, keys: Tensor | None = None, include_self: bool = True) -> Pattern:
    """Each of `points`, `[M, d]` or `[B, M, d]`, attends to its `k` nearest among `keys`, or among the points.

    Distances are Euclidean, in float64. Many points in a few dimensions go through SciPy's k-d tree, if that is
    installed. Otherwise every pair is compared, in chunks, so memory follows the entries, but time does not.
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

    centre = others.mean(1, keepdim=True)  # far from the origin, the expansion of |q - k|^2 would cancel
    queries, others = queries - centre, others - centre
    own = None if keys is not None else include_self
    table = torch.empty(b, m, k, dtype=torch.int32, device=queries.device)
    rows = torch.arange(m, device=queries.device)
    if b and _suits_tree(queries, n, k):
        with unobserved():
            pairs = zip(readable("points", queries), readable("keys", others).expand(b, -1, -1))
            found, is_tied = (torch.stack(parts) for parts in zip(*(_by_tree(*pair, k, own) for pair in pairs)))
        table[:] = found
        rows = is_tied.any(0).nonzero()[:, 0].to(rows.device)
        rows = rows if b * len(rows) * n <= TIED_PAIRS else rows[:0]
    norms = others.square().sum(2)[:, None]
    for part in rows.split(max(_CHUNK // max(b * n, 1), 1)):
        distances = (queries[:, part] @ others.mT).mul_(-2).add_(norms)  # less |q|^2, which a row shares
        if own is not None:
            distances[:, torch.arange(len(part), device=part.device), part] = -torch.inf if own else torch.inf
        table[:, part] = distances.topk(k, largest=False, sorted=False).indices.int()
    return table_pattern(table[:, None], n)


def _suits_tree(queries: Tensor, keys: int, k: int) -> bool:
    _, rows, coordinates = queries.shape
    fewest = TREE_POINTS if queries.is_cpu else TREE_POINTS_ON_A_GPU
    is_large = rows * keys >= fewest**2 and rows >= fewest // 16 and 0 < 32 * k <= keys
    return is_large and 0 < coordinates <= TREE_COORDINATES and importlib.util.find_spec("scipy") is not None


def _by_tree(queries: Tensor, keys: Tensor, k: int, own: bool | None) -> tuple[Tensor, Tensor]:
    """On the CPU: `[M, k]` keys, and whether each row's next key is as near as its last, to within rounding.

    `own` says whether a point lists itself, and is None unless the queries are the keys.
    """
    queries, keys = queries.cpu(), keys.cpu()
    tree = require("scipy.spatial", "a k-d tree").KDTree(keys.numpy())
    rounding = 64 * torch.finfo(keys.dtype).eps * max(float(t.square().sum(1).max()) for t in (queries, keys))
    tables, ties = [], []
    for rows in torch.arange(len(queries), device="cpu").split(max(_CHUNK // (4 * k), 1)):
        answer = tree.query(queries[rows].numpy(), k + 1 + (own is False), workers=torch.get_num_threads())
        distances, table = map(torch.from_numpy, answer)
        if own is not None:  # a twin may have come first; whichever key stood there takes the point's place
            table = table.where(table != rows[:, None], table[:, :1])
            table[:, 0] = rows
        tables.append(table[:, -k - 1 : -1].int())
        ties.append(distances[:, -2:].square().diff()[:, 0] <= rounding)
    return torch.cat(tables), torch.cat(ties)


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
