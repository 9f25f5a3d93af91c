"""Regular patterns over a sequence."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import Pattern
from ..arguments import check_integers
from ..checks import Summary, check_below, check_count, check_positive
from ..limits import check_rows, check_total, index_work
from ..scans import prefix_sums
from ..storage.intervals import Intervals, union
from ..storage.runs import RUN_BYTES, Runs, Sizes
from .diagonals import ALL, diagonals
from .positions import Device, Start, place, sent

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
    given = check_integers("lengths", lengths)
    device = given.device if device is None else torch.device(device)
    if given.dim() not in (1, 2):
        raise ValueError(f"lengths must be [documents] or [batch, documents], got {list(given.shape)}")
    check_rows(given.numel(), torch.device("cpu"))
    sizes = torch.atleast_2d(given.to("cpu", torch.int64))
    _, longest = (check_count("each of lengths", int(x)) for x in (sizes.aminmax() if sizes.numel() else (0, 0)))
    bounds = prefix_sums(sizes)
    totals = sorted(set(bounds[:, -1].tolist())) or [0]
    if len(totals) > 1:
        raise ValueError(f"each row of lengths must have the same sum, got {totals}; add the padding as a document")
    b, n = len(sizes), totals[0]
    check_rows(b * n, device)
    entries = (sizes * (sizes + 1) // 2 if causal else sizes * sizes).sum(1).tolist()
    known = Sizes(Summary(sum(entries), longest), max(entries, default=0))

    bounds, row = sent(bounds, device), torch.arange(n, device=device).repeat(b, 1)
    following = torch.searchsorted(bounds, row, right=True)
    starts, stops = bounds.gather(1, following - 1), row + 1 if causal else bounds.gather(1, following)
    starts, stops = starts.view(b, 1, n, 1), stops.view(b, 1, n, 1)
    return Pattern._of(Runs.of_table(starts, stops, 1, n, n, known_sizes=known, known_width=1, is_band=True))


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
    runs, keys = torch.stack(_runs_of(tokens, where.num_keys), 1).int(), where.num_keys
    check_total("runs", where.rows * len(runs), where.device, RUN_BYTES)
    has_empty = len(runs) > 1 or (causal and bool((runs[:, 0] > min(where.starts)).any()))
    whole = torch.full_like(runs, keys)
    whole[:1, 0] = 0  # a global token's first run is every key, which leaves its others empty
    runs, whole = sent(torch.stack([runs, whole]), where.device)

    position = where.positions()[..., None]
    is_global = torch.searchsorted(runs.flatten(), position, right=True, out_int32=True).bitwise_and_(1).bool()
    starts, stops = (torch.where(is_global, whole[:, end], runs[:, end]) for end in (0, 1))
    if causal:
        visible = position.add_(1).clamp_(0, keys).int()
        starts, stops = starts.clamp_(max=visible), stops.clamp_(max=visible)
    table = Runs.of_table(starts, stops, 1, where.n, keys)
    return Pattern._of(table.without_empty() if has_empty else table)


def _runs_of(tokens: Tokens, num_keys: int) -> Intervals:
    chosen = check_integers("tokens", tokens).to("cpu", torch.int64)
    if chosen.dim() > 1:
        raise ValueError(f"tokens must be a count or a 1-D list of positions, got shape {list(chosen.shape)}")
    if chosen.dim() == 0:
        runs = Intervals(chosen.new_zeros(1), chosen.new_full((1,), min(check_count("tokens", int(chosen)), num_keys)))
    else:
        check_below("tokens", chosen, num_keys, "the number of keys")
        runs = Intervals(chosen, chosen + 1)
    return union(runs)
