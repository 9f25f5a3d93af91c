"""Regular patterns over a sequence."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import Pattern
from ..checks import check_below, check_count, check_positive
from ..limits import check_rows, check_total, index_work
from ..scans import prefix_sums, repeated
from ..storage.entries import check_integers, copied_runs
from .diagonals import ALL, diagonals
from .positions import Device, Start, between, place, visible_keys

Tokens = int | Sequence[int] | Tensor


@index_work
def full(n: int, *, num_keys: int | None = None, device: Device = None) -> Pattern:
    """Each of `n` queries attends to every key."""
    return diagonals(place(n, num_keys, 0, device), ALL, ALL)


@index_work
def causal(n: int, *, num_keys: int | None = None, query_start: Start = None, device: Device = None) -> Pattern:
    """Each query attends to the keys up to its own position."""
    return diagonals(place(n, num_keys, query_start, device), ALL, 0)


@index_work
def window(
    n: int,
    left: int,
    right: int = 0,
    dilation: int = 1,
    *,
    num_keys: int | None = None,
    query_start: Start = None,
    device: Device = None,
) -> Pattern:
    """Each query attends to its own position, `left` keys before it and `right` after it, `dilation` apart."""
    left, right, step = check_count("left", left), check_count("right", right), check_positive("dilation", dilation)
    return diagonals(place(n, num_keys, query_start, device), left, right, step)


@index_work
def strided(
    n: int,
    stride: int,
    *,
    causal: bool = False,
    num_keys: int | None = None,
    query_start: Start = None,
    device: Device = None,
) -> Pattern:
    """Each query attends to the keys a multiple of `stride` away; with `causal`, to none after it."""
    stride = check_positive("stride", stride)
    return diagonals(place(n, num_keys, query_start, device), ALL, 0 if causal else ALL, stride)


@index_work
def documents(lengths: Sequence[int] | Tensor, *, causal: bool = False, device: Device = None) -> Pattern:
    """Documents packed into one sequence: each query attends within its own, with `causal` up to itself.

    `lengths` is `[documents]`, or `[B, documents]` with one total for all rows; a length may be 0.
    """
    sizes = check_integers("lengths", lengths).to(device=device, dtype=torch.int64)
    if sizes.dim() not in (1, 2):
        raise ValueError(f"lengths must be [documents] or [batch, documents], got {list(sizes.shape)}")
    sizes = torch.atleast_2d(sizes)
    for extreme in torch.aminmax(sizes) if sizes.numel() else ():
        check_count("each of lengths", int(extreme))
    totals = sorted(set(sizes.sum(1).tolist())) or [0]
    if len(totals) > 1:
        raise ValueError(f"each row of lengths must have the same sum, got {totals}; add the padding as a document")
    n = totals[0]
    check_rows(len(sizes) * n, sizes.device)
    check_total("entries", int((sizes * (sizes + 1) // 2 if causal else sizes * sizes).sum()), sizes.device)
    ends, document = prefix_sums(sizes)[:, 1:], repeated(sizes.flatten(), len(sizes) * n)
    first, end = (t.flatten()[document].view(len(sizes), 1, n) for t in (ends - sizes, ends))
    return Pattern._of(between(first, torch.arange(n, device=sizes.device) if causal else end - 1, n))


@index_work
def global_tokens(
    n: int,
    tokens: Tokens,
    *,
    causal: bool = False,
    num_keys: int | None = None,
    query_start: Start = None,
    device: Device = None,
) -> Pattern:
    """Some tokens attend to every key, and every query attends to them; with `causal`, none looks ahead.

    `tokens` lists their positions, or is a count of leading tokens.
    """
    where = place(n, num_keys, query_start, device)
    position, num_keys = where.positions(), where.num_keys
    every_key = torch.arange(check_total("keys", num_keys, where.device), dtype=torch.int32, device=position.device)
    chosen = check_integers("tokens", tokens)
    if chosen.dim() > 1:
        raise ValueError(f"tokens must be a count or a 1-D list of positions, got shape {list(chosen.shape)}")
    if chosen.dim() == 0:
        chosen = every_key[: check_count("tokens", int(chosen))]
    check_below("tokens", chosen, num_keys, "the number of keys")
    chosen = chosen.to(position.device, torch.int64).unique()

    visible = visible_keys(position, num_keys, causal)
    is_global = torch.searchsorted(chosen, position, right=True) > torch.searchsorted(chosen, position)
    lengths = torch.where(is_global, visible, torch.searchsorted(chosen, visible))
    return Pattern._of(copied_runs(torch.cat([chosen.int(), every_key]), is_global * len(chosen), lengths, num_keys))
