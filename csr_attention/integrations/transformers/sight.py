"""What each query sees, as a pattern: by the model's own rule, among the keys that it chose, or of a user's pattern."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import patterns
from ...pattern import Pattern
from ...pattern.scans import prefix_sums
from ...runtime.cache import Cache
from .reach import ALL
from .rule import MaskRule

_bands: Cache[Pattern] = Cache(16)


class Sight(NamedTuple):
    """Arguments of `sparse_attention`. Columns count from the first key that the cache holds."""

    pattern: Pattern
    key_padding_mask: Tensor | None = None
    query_start: Any = None  # unless None, causality is left to the call


def by_rule(rule: MaskRule, device: torch.device) -> Sight:
    """All that a rule allows. It must be settled, unless it has a single query, for which nothing waits for the GPU."""
    if rule.reach.is_band and not isinstance(rule.query_start, Tensor):
        pattern = _band(rule, device)
    elif rule.num_queries == 1:
        return without_waiting(rule, device)
    elif rule.reach.is_range:
        pattern = _of_spans(rule, device, check=True)
    else:
        pattern = _by_asking(rule).to(device)
    return Sight(pattern, rule.held_padding(device))


def without_waiting(rule: MaskRule, device: torch.device) -> Sight:
    """As `by_rule`, for one that `is_range` or has a single query. It reads no value on the host, so it compiles."""
    padding = rule.held_padding(device) if rule.reach.is_range else rule.dense()[:, 0].to(device)
    return Sight(_of_spans(rule, device, check=False), padding)


def _band(rule: MaskRule, device: torch.device) -> Pattern:
    """Passes of one size share it, and so its plans. A full sliding cache has one size for every token."""
    rows, keys, (back, ahead, *_) = rule.num_queries, rule.num_keys, rule.reach
    start = 0 if rule.is_bidirectional else rule.query_start - rule.key_start
    back, ahead = min(back, abs(start) + rows), min(ahead, abs(start) + keys)

    def build() -> Pattern:
        if rows != 1:
            return patterns.window(rows, back, ahead, num_keys=keys, query_start=start, device=device)
        first, last = (torch.full((1,), end, device=device) for end in (start - back, start + ahead + 1))
        return patterns.ranges(first, last, keys, check=False)

    return _bands.get((rows, keys, start, back, ahead, device), build)


def _of_spans(rule: MaskRule, device: torch.device, *, check: bool) -> Pattern:
    starts, stops = rule.held_spans(device)
    return patterns.ranges(starts[:, None, :, None], stops[:, None, :, None], rule.num_keys, check=check)


def _by_asking(rule: MaskRule) -> Pattern:
    """For a function of the model's or the user's own. Memory follows the result."""
    within = _of_spans(rule, rule.device, check=True) if rule.reach.back < ALL else None
    sizes: dict[str, Any] = {"batch": rule.batch, "heads": 1, "num_keys": rule.num_keys, "device": rule.device}
    return patterns.from_rule(
        lambda b, h, i, j: rule.allows(i, j + rule.key_start, b), rule.num_queries, within=within, **sizes
    )


def of_keys(rule: MaskRule, indices: Tensor, *, check: bool) -> Sight:
    """Each query's chosen keys, `[B, M, k]`. An early query has too few to choose from, so some are hidden ones."""
    _check_choice("indices", indices, 3, rule)
    rows, is_key = torch.arange(rule.num_queries, device=indices.device)[:, None], indices >= 0
    if not rule.reach.is_range:  # its function may index with them
        is_key &= indices < rule.num_keys
        indices = indices * is_key
    table = indices.where(is_key & rule.allows(rows, indices + rule.key_start), -1)
    return Sight(patterns.top_k(table[:, None], rule.num_keys, check=check), rule.held_padding(indices.device))


def of_blocks(rule: MaskRule, indices: Tensor, module: nn.Module, *, check: bool) -> Sight:
    """Each query's chosen blocks of keys, `[B, h, M, k]`, with -1 for none."""
    _check_choice("block_indices", indices, 4, rule)
    width = getattr(getattr(module, "config", None), "index_block_size", None)
    if width is None:
        raise NotImplementedError(
            f"{type(module).__name__} passes block_indices, but its config has no index_block_size to say how long "
            "a block is; use attn_implementation='eager'"
        )
    padding = rule.held_padding(indices.device)
    if rule.is_causal:  # whole blocks are quicker
        start = rule.query_start - rule.key_start
        start = start.to(indices.device).reshape(1) if isinstance(start, Tensor) else start
        return Sight(patterns.blocks(indices, (1, width), num_keys=rule.num_keys, check=check), padding, start)
    if not rule.reach.is_range:
        allowed, padding, _ = by_rule(rule, indices.device)
        return Sight(patterns.blocks(indices, (1, width), num_keys=rule.num_keys) & allowed, padding)
    first, last = rule.held_spans(indices.device)
    starts = (indices * width).maximum(first[:, None, :, None])
    stops = ((indices + 1) * width).minimum(last[:, None, :, None])
    return Sight(patterns.ranges(starts, stops, rule.num_keys, check=check), padding)


def _check_choice(name: str, indices: Any, rank: int, rule: MaskRule) -> None:
    is_table = isinstance(indices, Tensor) and indices.dim() == rank and not indices.is_floating_point()
    if not is_table or indices.shape[-2] != rule.num_queries or indices.shape[0] not in (1, rule.batch):
        found = f"{indices.dtype} of shape {list(indices.shape)}" if isinstance(indices, Tensor) else type(indices)
        heads = "heads, " * (rank - 3)
        raise ValueError(f"{name} must be integers, [{rule.batch}, {heads}{rule.num_queries}, chosen]; got {found}")


def of_pattern(rule: MaskRule, pattern: Pattern) -> Sight:
    """The entries of a user's pattern that a settled rule allows and the cache holds.

    Plain causality is left to the attention call, so that the pattern and its plans serve the next pass too.
    """
    start = rule.query_start - rule.key_start if rule.is_causal else None
    if rule.key_start > 0 or not (rule.is_causal or rule.is_bidirectional):
        pattern = rule.derived.get(pattern, lambda: _restricted(rule, pattern))
    return Sight(pattern, rule.held_padding(pattern.device), start)


def with_keys(pattern: Pattern, count: int) -> Pattern:
    """A user's pattern may leave out the unwritten end of a static cache."""
    return pattern if pattern.shape[3] == count else Pattern(pattern.offset, pattern.columns, count)


def _restricted(rule: MaskRule, pattern: Pattern) -> Pattern:
    is_compact = pattern.is_compact and rule.reach.is_range
    if is_compact and rule.key_start == 0 and pattern.shape[3] == rule.num_keys:
        both = pattern & _of_spans(rule, pattern.device, check=True)
        return pattern if both.nnz * pattern.shape[0] == pattern.nnz * both.shape[0] else both
    columns = pattern.columns.long()
    keep = pattern.listed & (columns >= rule.key_start)
    if pattern.nnz:
        keep = keep & rule.allows(pattern.rows.long(), columns * pattern.listed)
    unchanged = rule.key_start == 0 and bool((keep == pattern.listed).all())
    return pattern if unchanged else _select(pattern, keep, rule.key_start)


def _select(pattern: Pattern, keep: Tensor, first_key: int) -> Pattern:
    kept_before = prefix_sums(keep)
    offset = kept_before.gather(2, pattern.offset.long().expand(len(keep), -1, -1))
    counts = offset[..., -1:]
    columns = pattern.columns.new_zeros(*keep.shape[:2], int(counts.max()))
    columns[torch.arange(columns.shape[2], device=keep.device) < counts] = pattern.columns.expand_as(keep)[keep]
    return Pattern(offset, columns - first_key, max(pattern.shape[3] - first_key, 0))
