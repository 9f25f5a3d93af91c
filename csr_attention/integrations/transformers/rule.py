"""A transformers model's attention mask, kept as the rule that makes it and evaluated only at a pattern's entries."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ...pattern import Pattern
from ...pattern.scans import prefix_sums
from ...runtime.cache import Cache
from ...runtime.private import indexing_by_scalars, no_torch_function, unobserved, wrapper_tensor


@dataclass(eq=False)
class MaskRule:
    """One mask of one forward pass. Positions count from the start of the sequence, whatever the cache still holds."""

    function: Callable[..., Any]  # (batch, head, query, key) -> attends
    batch: int
    num_queries: int
    num_keys: int  # as handed to the attention function
    query_start: int
    key_start: int = 0  # above 0 once a sliding cache has dropped its oldest keys
    padding: Tensor | None = None  # [B, key_start + num_keys], False for padding; None if there is none
    needs_vmap: bool = False  # `function` takes one position at a time
    positions: Any = None  # the model's `position_ids`
    derived: Cache[Any] = field(default_factory=lambda: Cache(256), init=False)  # what the pass's layers share

    @property
    def is_causal(self) -> bool:
        """Whether the rule is causality and nothing more."""
        return self.function is masking_utils.causal_mask_function

    @property
    def is_bidirectional(self) -> bool:
        """Whether the rule hides nothing."""
        return self.function is masking_utils.bidirectional_mask_function

    @property
    def key_end(self) -> int:
        """One past the last key that matters, which leaves out the unwritten end of a static cache."""
        end = self.key_start + self.num_keys
        return min(end, self.query_start + self.num_queries) if self.is_causal else end

    @cached_property
    def padding_bytes(self) -> bytes | None:
        """The padding's contents, for telling whether two forward passes have the same."""
        return None if self.padding is None else self.padding.cpu().numpy().tobytes()

    def allows(self, queries: Tensor, keys: Tensor) -> Tensor:
        """`[B or 1, h, E]`: the rule at the `[B or 1, h, E]` positions given."""
        batch = torch.arange(self.batch, device=keys.device)[:, None, None]
        head = batch.new_zeros(1, 1, 1)  # transformers gives all heads one mask
        if not self.needs_vmap:
            return torch.broadcast_tensors(self.function(batch, head, queries, keys), keys)[0]
        positions = torch.broadcast_tensors(batch, head, queries, keys)
        with indexing_by_scalars():
            return torch.vmap(self.function)(*(t.flatten() for t in positions)).view(positions[0].shape)

    def within(self, documents: Tensor) -> "MaskRule":
        """This rule, among tokens of one document. `documents`, `[B, M]`, counts from 0, which cached keys are in."""
        unwritten = max(self.key_start + self.num_keys - self.query_start - self.num_queries, 0)
        documents = torch.nn.functional.pad(documents, (self.query_start, unwritten))
        same_document = masking_utils.packed_sequence_mask_function(documents)
        return replace(self, function=masking_utils.and_masks(self.function, same_document))

    def restrict(self, pattern: Pattern) -> Pattern:
        """The entries that the rule allows and the cache holds, with columns counted from the first key held.

        Plain causality is left to the attention call, so that the pattern and its plans serve the next pass too.
        """
        if self.key_start == 0 and (self.is_causal or self.is_bidirectional):
            return pattern
        return self.derived.get(pattern, lambda: self._restricted(pattern))

    def _restricted(self, pattern: Pattern) -> Pattern:
        columns = pattern.columns.long()
        keep = pattern.listed & (columns >= self.key_start)
        if pattern.nnz:
            keep = keep & self.allows(pattern.rows.long() + self.query_start, columns * pattern.listed)
        unchanged = self.key_start == 0 and bool((keep == pattern.listed).all())
        return pattern if unchanged else _select(pattern, keep, self.key_start)


def _select(pattern: Pattern, keep: Tensor, first_key: int) -> Pattern:
    kept_before = prefix_sums(keep)
    offset = kept_before.gather(2, pattern.offset.long().expand(len(keep), -1, -1))
    counts = offset[..., -1:]
    columns = pattern.columns.new_zeros(*keep.shape[:2], int(counts.max()))
    columns[torch.arange(columns.shape[2], device=keep.device) < counts] = pattern.columns.expand_as(keep)[keep]
    return Pattern(offset, columns - first_key, max(pattern.shape[3] - first_key, 0))


class RuleTensor(Tensor):
    """Carries a `MaskRule` through a model, in the guise of a `[B, 1, M, N]` boolean mask with no storage.

    transformers passes 4-D tensors along untouched. A model that computes with this one instead gets an error.
    """

    rule: MaskRule
    __torch_function__ = no_torch_function

    @staticmethod
    def __new__(cls: type["RuleTensor"], rule: MaskRule, device: torch.device | str) -> "RuleTensor":
        shape = (rule.batch, 1, rule.num_queries, rule.num_keys)
        mask = wrapper_tensor(cls, shape, torch.bool, torch.device(device))
        mask.rule = rule
        return mask

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tensor:  # type: ignore[override]
        aten, options = torch.ops.aten, kwargs or {}
        copies = (aten.detach, aten.alias, aten.clone, aten._to_copy)  # by checkpointing and device maps
        if func.overloadpacket in copies and options.get("dtype") in (None, torch.bool):
            return cls(args[0].rule, options.get("device") or args[0].device)
        raise NotImplementedError(
            f"this model computes with its attention mask ({func}) instead of handing it to the attention function, "
            "so it cannot attend over a pattern; load it with attn_implementation='sdpa' or 'eager'"
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"RuleTensor(shape={tuple(self.shape)})"


@torch.compiler.disable
def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Any] = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **_: Any,
) -> RuleTensor:
    """The mask function that transformers calls once per forward pass and kind of layer."""
    if attention_mask is not None and attention_mask.dim() != 2:
        raise ValueError(f"attention_mask must be [batch, keys] or 4-D, got {list(attention_mask.shape)}")
    with unobserved():
        # A static cache's offset is a tensor that its layers advance in place: read it now.
        starts = int(q_offset), int(kv_offset)
        rule = MaskRule(mask_function, batch_size, q_length, kv_length, *starts, needs_vmap=use_vmap)
        rule.positions = _models_positions()
        if attention_mask is not None:
            unlisted = rule.key_start + kv_length - attention_mask.shape[1]
            padding = torch.nn.functional.pad(attention_mask.bool(), (0, unlisted))
            rule.padding = None if padding[:, : rule.key_end].all() else padding
    return RuleTensor(rule, device)


def _models_positions() -> Any:
    """The `position_ids` of the model that asks for a mask. Some, such as ModernBERT, hand them to nothing of ours."""
    frame = inspect.currentframe()
    while frame is not None and not isinstance(frame.f_locals.get("self"), torch.nn.Module):
        frame = frame.f_back
    return None if frame is None else frame.f_locals.get("position_ids")
