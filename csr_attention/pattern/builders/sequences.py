"""Regular patterns over a sequence."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import Pattern
from ..checks import check_below, check_count, check_positive
from ..storage.entries import check_integers, check_total, copied_runs
from .positions import Device, Start, between, place, visible_keys

Tokens = int | Sequence[int] | Tensor


def full(n: int, *, num_keys: int | None = None, device: Device = None) -> Pattern:
    """Each of `n` queries attends to every key."""
    n = check_count("n", n)
    num_keys = n if num_keys is None else check_count("num_keys", num_keys)
    check_total("entries", n * num_keys)
    first = torch.zeros(1, 1, n, dtype=torch.int64, device=device)
    return Pattern._of(between(first, first + num_keys - 1, num_keys))


def causal(n: int, *, num_keys: int | None = None, query_start: Start = None, device: Device = None) -> Pattern:
    """Each query attends to the keys up to its own position."""
    position, num_keys = place(n, num_keys, query_start, device)
    return Pattern._of(between(torch.zeros_like(position), position, num_keys))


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
    position, num_keys = place(n, num_keys, query_start, device)
    return Pattern._of(between(position - left * step, position + right * step, num_keys, step))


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
    position, num_keys = place(n, num_keys, query_start, device)
    return Pattern._of(between(position % stride, visible_keys(position, num_keys, causal) - 1, num_keys, stride))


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
    check_total("rows", len(sizes) * n)
    ends = sizes.cumsum(1)
    first, end = (t.flatten().repeat_interleave(sizes.flatten()).view(len(sizes), 1, n) for t in (ends - sizes, ends))
    return Pattern._of(between(first, torch.arange(n, device=sizes.device) if causal else end - 1, n))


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
    position, num_keys = place(n, num_keys, query_start, device)
    every_key = torch.arange(num_keys, dtype=torch.int32, device=position.device)
    chosen = check_integers("tokens", tokens)
    if chosen.dim() > 1:
        raise ValueError(f"tokens must be a count or a 1-D list of positions, got shape {list(chosen.shape)}")
    if chosen.dim() == 0:
        chosen = every_key[: check_count("tokens", int(chosen))]
    check_below("tokens", chosen, num_keys, "the number of keys")
    chosen = chosen.to(position.device, torch.int64).unique()

    visible = visible_keys(position, num_keys, causal)
    is_global = torch.isin(position, chosen)
    lengths = torch.where(is_global, visible, torch.searchsorted(chosen, visible))
    return Pattern._of(copied_runs(torch.cat([chosen.int(), every_key]), is_global * len(chosen), lengths, num_keys))
