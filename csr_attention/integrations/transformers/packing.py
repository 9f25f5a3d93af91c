"""Keeps the documents of a packed sequence apart, whether or not the model's own mask does."""

import warnings
from typing import Any

import torch
from torch import Tensor

from .rule import MaskRule


def with_documents(rule: MaskRule, keywords: dict[str, Any], device: torch.device) -> MaskRule:
    """A self-attention rule, confined to the documents that `position_ids` or `seq_idx` mark."""
    shapes = ((1, rule.num_queries), (rule.batch, rule.num_queries))
    marks = keywords.get("position_ids", rule.positions), keywords.get("seq_idx")
    positions, numbers = (t if isinstance(t, Tensor) and t.shape in shapes else None for t in marks)
    if positions is None and numbers is None:
        return rule

    def build() -> tuple[MaskRule | None, Any]:
        starts = torch.zeros(shapes[1], dtype=torch.bool, device=device)
        if positions is not None:
            starts |= _restarts(rule, positions.to(device).expand(shapes[1]))
        if numbers is not None:
            starts[:, 1:] |= numbers.to(device).diff() != 0
        # The marks are kept so that their ids stay theirs.
        return rule.within(starts.cumsum(1)) if starts.any() else None, marks

    return rule.derived.get((id(positions), id(numbers), device), build)[0] or rule


def _restarts(rule: MaskRule, positions: Tensor) -> Tensor:
    """`[B, M]`: where a position falls back, or the lowest comes again. Padding is skipped, whatever its position."""
    first, count = rule.query_start, rule.num_queries
    is_real = torch.ones_like(positions, dtype=torch.bool)
    if rule.padding is not None:
        is_real = rule.padding[:, first : first + count].to(positions.device)
    if first:
        _warn_of_cached_documents(rule, positions, is_real)
    if count < 2:
        return torch.zeros_like(is_real)
    latest = torch.where(is_real, torch.arange(count, device=positions.device), -1).cummax(1).values
    previous = torch.nn.functional.pad(latest[:, :-1], (1, 0), value=-1)
    follows, step = is_real & (previous >= 0), positions - positions.gather(1, previous.clamp(min=0))
    lowest = torch.where(is_real, positions, positions.max()).amin(1, keepdim=True)
    starts = follows & ((step < 0) | ((step == 0) & (positions == lowest)))
    place = positions.new_full((1, 1, 1), first, dtype=torch.long)
    looks_ahead = rule.allows(place, place + 1)[:, 0]  # an encoder, which may be given its tokens in any order
    return starts & ~(looks_ahead & (follows & (step > 1)).any(1, keepdim=True))


def _warn_of_cached_documents(rule: MaskRule, positions: Tensor, is_real: Tensor) -> None:
    cached = rule.query_start if rule.padding is None else rule.padding[:, : rule.query_start].sum(1).to(is_real.device)
    if (is_real[:, 0] & (positions[:, 0] < cached)).any():
        warnings.warn(
            "position_ids start below the number of cached tokens, and the first document sees all of those; "
            "if they belong to other documents, hide them with attention_mask",
            stacklevel=1,
        )


def check_lengths(rule: MaskRule, keywords: dict[str, Any], device: torch.device) -> None:
    """Sequence lengths passed for flash attention must also be in the rule, or sequences would see each other."""
    for name, first, count in (
        ("cu_seq_lens_q", rule.query_start, rule.num_queries),
        ("cu_seq_lens_k", 0, rule.key_end),
    ):
        if keywords.get(name) is None:
            continue
        bounds = keywords[name].to(device)
        starts = bounds[(bounds > 0) & (bounds < count)].long()[None, None] + first
        if starts.numel() and rule.allows(starts, starts - 1).any():
            raise NotImplementedError(
                f"{name} marks packed sequences that the model's mask does not separate; pass position_ids that "
                "restart with each sequence, use_cache=False and no attention_mask"
            )
