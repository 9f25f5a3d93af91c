"""Keeps the documents of a packed sequence apart, whether or not the model's own mask does."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...runtime.private import assert_when_run, is_traced
from .rule import MaskRule

MARKS = ("position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k")
"""The keywords that tell where documents begin."""


def with_documents(rule: MaskRule, keywords: Mapping[str, Any], *, is_placed: bool = True) -> MaskRule:
    """A rule confined to the documents that the keywords mark. Unless `is_placed`, the queries are not among the keys.

    Outside a trace the rule must be settled, and is returned as it is if there is one document.
    """
    marks = [keywords[name] if isinstance(keywords.get(name), Tensor) else None for name in MARKS]
    if all(mark is None for mark in marks):
        return rule
    if any(mark is not None and is_traced(mark) for mark in marks):
        return _confined(rule, is_placed, *marks) or rule
    key = (is_placed, *map(id, marks))  # the marks are kept, so that their ids stay theirs
    return rule.derived.get(key, lambda: (_confined(rule, is_placed, *marks), marks))[0] or rule


def require(condition: Tensor, message: str) -> None:
    """In a trace, the check is made when the graph runs."""
    if is_traced(condition):
        assert_when_run(condition, message)
    elif not condition:
        raise NotImplementedError(message)


def _confined(rule: MaskRule, is_placed: bool, *marks: Tensor | None) -> MaskRule | None:
    positions, numbers, query_bounds, key_bounds = (None if t is None else t.to(rule.device) for t in marks)
    if not is_placed:
        _check_not_packed(rule, query_bounds, key_bounds)
        return None
    shape = rule.batch, rule.num_queries
    is_first = torch.zeros(shape, dtype=torch.bool, device=rule.device)
    is_real = ~is_first if rule.padding is None else rule.padding[:, rule.positions()]
    if positions is not None and positions.shape in (shape, (1, rule.num_queries)):
        is_first = is_first | _restarts(rule, positions.expand(shape), is_real)
    if numbers is not None and numbers.shape in (shape, (1, rule.num_queries)):
        is_first = is_first | _changes(numbers)
    if query_bounds is not None:
        is_first = is_first | _at_bounds(query_bounds, is_real)
    if key_bounds is not None:
        _check_key_bounds(rule, key_bounds, query_bounds, is_first, is_real)
    return rule.within(is_first) if is_traced(is_first) or is_first.any() else None


def _changes(numbers: Tensor) -> Tensor:
    return numbers.diff(prepend=numbers[:, :1]) != 0


def _restarts(rule: MaskRule, positions: Tensor, is_real: Tensor) -> Tensor:
    """`[B, M]`: where a position falls back, or the lowest comes again. Padding is skipped, whatever its position."""
    if not is_traced(positions) and rule.query_start:
        _warn_of_cached_documents(rule, positions, is_real)
    if rule.num_queries < 2:
        return torch.zeros_like(is_real)
    latest = torch.where(is_real, torch.arange(rule.num_queries, device=rule.device), -1).cummax(1).values
    previous = torch.nn.functional.pad(latest[:, :-1], (1, 0), value=-1)
    follows, step = is_real & (previous >= 0), positions - positions.gather(1, previous.clamp(min=0))
    lowest = torch.where(is_real, positions, positions.max()).amin(1, keepdim=True)
    starts = follows & ((step < 0) | ((step == 0) & (positions == lowest)))
    row = previous.new_zeros(1, 1, 1)
    looks_ahead = rule.allows(row, row + rule.query_start + 1)[:, 0]  # an encoder, whose tokens may come in any order
    return starts & ~(looks_ahead & (follows & (step > 1)).any(1, keepdim=True))


def _warn_of_cached_documents(rule: MaskRule, positions: Tensor, is_real: Tensor) -> None:
    cached = rule.query_start if rule.padding is None else rule.padding[:, : rule.query_start].sum(1)
    if (is_real[:, 0] & (positions[:, 0] < cached)).any():
        warnings.warn(
            "position_ids start below the number of cached tokens, and the first document sees all of those; "
            "if they belong to other documents, hide them with attention_mask",
            stacklevel=1,
        )


def _at_bounds(bounds: Tensor, is_real: Tensor) -> Tensor:
    """`[B, M]`: where flash attention's cumulative lengths begin a sequence.

    By their total, they count the whole batch, or its tokens without the padding, or else each row.
    """
    if bounds.dim() != 1 or bounds.numel() == 0 or bounds.is_floating_point():
        raise ValueError(f"cu_seq_lens must be 1-D integers, got {bounds.dtype} of shape {list(bounds.shape)}")
    (batch, count), total = is_real.shape, bounds[-1]
    slot = torch.arange(batch * count, device=bounds.device).view(batch, count)
    token = (is_real.flatten().cumsum(0) - 1).clamp(min=0).view(batch, count)
    counts_all, counts_real = total == batch * count, total == is_real.sum()
    require(
        (counts_all | counts_real | (total <= count)) & (bounds.diff() >= 0).all(),
        "cu_seq_lens must rise to the number of tokens in the input; correct them, or leave them out",
    )
    index = torch.where(counts_all, slot, torch.where(counts_real, token, slot % count))
    return _changes(torch.searchsorted(bounds.long(), index, right=True))


def _check_key_bounds(
    rule: MaskRule, bounds: Tensor, query_bounds: Tensor | None, is_first: Tensor, is_real: Tensor
) -> None:
    """Each bound among the keys must begin a document of the queries too."""
    if is_traced(bounds) or rule.query_start == 0:
        at_bounds = _at_bounds(bounds, is_real)
        agree = (rule.query_start == 0) & (is_first | ~at_bounds).all()
        if query_bounds is not None:
            agree = agree & (at_bounds == _at_bounds(query_bounds, is_real)).all()
    else:
        inner = bounds[(bounds > 0) & (bounds < rule.query_start + rule.num_queries)]
        agree = torch.isin(inner, rule.positions()[is_first.all(0)]).all()
    require(
        agree,
        "cu_seq_lens_k divides the keys otherwise than cu_seq_lens_q and position_ids divide the queries; "
        "pass the same lengths for both, and no cached keys",
    )


def _check_not_packed(rule: MaskRule, query_bounds: Tensor | None, key_bounds: Tensor | None) -> None:
    for bounds, count in ((query_bounds, rule.num_queries), (key_bounds, rule.num_keys)):
        if bounds is not None:
            require(
                ((bounds <= 0) | (bounds >= count)).all(),
                "cu_seq_lens mark packed sequences, which cross-attention cannot keep apart; give each its own row",
            )
