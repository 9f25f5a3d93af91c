"""One call of the attention function: from its mask and its keywords to what each query sees."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import masking_utils

from . import sight
from .context import Context, PatternCache
from .mask import Mask
from .packing import require, with_documents
from .reach import BIDIRECTIONAL, CAUSAL
from .rule import MaskRule
from .sight import Sight


@dataclass
class Layer:
    module: nn.Module
    mask: Mask
    keywords: dict[str, Any]
    device: torch.device
    has_dense_mask: bool  # which has the last word on who sees whom

    @staticmethod
    def of(module: nn.Module, query: Tensor, key: Tensor, mask: Any, keywords: dict[str, Any]) -> "Layer":
        batch, rows, keys, device = query.shape[0], query.shape[2], key.shape[2], query.device
        if isinstance(mask, Mask):
            if mask.rule.num_queries != rows or mask.rule.num_keys != keys:
                mask = _broadcast(mask, rows, keys)
            return Layer(module, mask, keywords, device, False)
        if mask is not None and mask.dim() != 4:
            raise ValueError(f"{type(module).__name__} got an attention_mask that is not 4-D: {list(mask.shape)}")
        if mask is None and _is_causal_unasked(module, rows, keys, keywords):
            rule = MaskRule(masking_utils.causal_mask_function, CAUSAL, batch, rows, keys, device, keys - rows)
        else:
            rule = MaskRule(masking_utils.bidirectional_mask_function, BIDIRECTIONAL, batch, rows, keys, device)
        return Layer(module, Mask(rule, {}, None), keywords, device, mask is not None)

    @property
    def chooses(self) -> bool:
        """Whether the model picks its own keys."""
        return self.keywords.get("indices") is not None or self.keywords.get("block_indices") is not None

    @property
    def has_lengths(self) -> bool:
        return self.keywords.get("cu_seq_lens_q") is not None or self.keywords.get("cu_seq_lens_k") is not None

    @property
    def _is_lone_query(self) -> bool:
        """Then no document can begin, and looking for one would wait for the GPU."""
        return self.mask.rule.num_queries == 1 and not self.has_lengths

    def sight(self) -> Sight:
        """By the model's own mask and choice."""
        if found := self._of_lone_query():
            return found
        rule = self.mask.rule if self._is_lone_query else self._packed(self.mask.rule.settled())
        if self.chooses:
            return self._chosen_once(rule)
        return rule.derived.get(self.device, lambda: sight.by_rule(rule, self.device))

    def traced_sight(self) -> Sight | None:
        """As `sight`, reading no values. None for a mask function that must be asked about every pair."""
        if found := self._of_lone_query():
            return found
        if not self.mask.rule.reach.is_range:
            return None
        rule = self.mask.rule if self._is_lone_query else self._packed(self.mask.rule)
        return self._chosen(rule, check=False) if self.chooses else sight.without_waiting(rule, self.device)

    def sight_within(self, patterns: PatternCache, per_layer: bool) -> Sight:
        """As `sight`, among the entries of the user's pattern."""
        rule = self.mask.rule.settled()
        packed = self._packed(rule)
        context = Context(
            num_queries=rule.num_queries,
            num_keys=rule.key_end,
            query_start=rule.query_start if self._knows_positions(rule) else None,
            layer=getattr(self.module, "layer_idx", None) if per_layer else None,
            device=self.device,
            key_padding_mask=None if rule.padding is None else rule.padding[:, : rule.key_end].to(self.device),
            document_starts=None if packed.document_starts is None else packed.document_starts.to(self.device),
        )
        pattern = patterns.get(context, packed.derived.get("contents", lambda: _contents(packed)))
        if pattern is None:
            return self.sight()
        found = sight.of_pattern(packed, pattern)
        if not self.chooses:
            return found
        chosen, keys = self._chosen(packed, check=True), packed.num_keys
        return chosen._replace(pattern=sight.with_keys(found.pattern, keys) & chosen.pattern)

    def _of_lone_query(self) -> Sight | None:
        if not self._is_lone_query:
            return None
        rule, step = self.mask.rule, self.mask.step
        if self.chooses:
            return self._chosen(rule, check=False) if rule.reach.is_range else None
        return step if step is not None and step.pattern.device == self.device else None

    def _packed(self, rule: MaskRule) -> MaskRule:
        if self.has_dense_mask:
            return rule
        return with_documents(rule, {**self.mask.marks, **self.keywords}, is_placed=self._knows_positions(rule))

    def _chosen_once(self, rule: MaskRule) -> Sight:
        """Layers that reuse the choice of the one before, as GLM-5's do, share its pattern."""
        indices, (last, found) = self.keywords.get("indices"), rule.derived.find("chosen", (None, None))
        if indices is None or indices is not last:
            found = self._chosen(rule, check=True)
            rule.derived.put("chosen", (indices, found))
        return found

    def _chosen(self, rule: MaskRule, *, check: bool) -> Sight:
        indices, blocks = self.keywords.get("indices"), self.keywords.get("block_indices")
        if indices is not None and blocks is not None:
            raise ValueError("indices and block_indices are two ways to choose keys; pass one")
        if rule.document_starts is not None:
            self._check_choice_knew_documents(rule, rule.document_starts)
        if indices is not None:
            return sight.of_keys(rule, indices, check=check)
        return sight.of_blocks(rule, self.keywords["block_indices"], self.module, check=check)

    def _check_choice_knew_documents(self, rule: MaskRule, starts: Tensor) -> None:
        if self.keywords.get("indices") is None:  # MiniMax-M3's indexer takes a position for a place in the row
            message = "this model chooses its blocks of keys as if the input were not packed; give each document a row"
            require((starts == 0).all(), message)
        elif (known := self.mask.packed_rule()) is not rule:
            require(
                (known.spans().starts.clamp(min=0) >= starts).all(),
                "this model chose its keys without knowing where documents begin; pass position_ids that restart "
                "with each, use_cache=False and no attention_mask",
            )

    def _knows_positions(self, rule: MaskRule) -> bool:
        """Whether the queries are among the keys, at `query_start`. Models mark cross-attention in several ways."""
        if not rule.is_bidirectional:
            return True
        module, start = self.module, rule.query_start
        return (not isinstance(start, Tensor) and start + rule.num_queries == rule.key_end) and not (
            getattr(module, "is_cross_attention", False)
            or "CrossAttention" in type(module).__name__
            or (getattr(module, "is_decoder", False) and not getattr(module, "is_causal", True))
        )


def _broadcast(mask: Mask, rows: int, keys: int) -> Mask:
    """A mask that hides only padding serves any queries, and one that hides nothing any keys."""
    rule = mask.rule
    if not rule.is_bidirectional or (rule.num_keys != keys and rule.padding is not None):
        raise ValueError(
            f"attention_mask is for {rule.num_queries} queries and {rule.num_keys} keys, but the "
            f"layer has {rows} and {keys}; pass a mask with one value for each key"
        )
    return Mask(replace(rule, num_queries=rows, num_keys=keys), mask.marks, None)


def _is_causal_unasked(module: nn.Module, rows: int, keys: int, keywords: dict[str, Any]) -> bool:
    """For a model that makes no mask. Like transformers, it takes an unmarked layer to be causal.

    One that is not sees all the keys that it is given, whatever window it names for flash attention.
    """
    causal = getattr(module, "is_causal", True) if keywords.get("is_causal") is None else keywords["is_causal"]
    if causal and (keywords.get("sliding_window") is not None or rows not in (1, keys)):
        raise NotImplementedError(
            f"{type(module).__name__} has a sliding window or cached keys but no mask that places them; "
            "pass an attention_mask, or use attn_implementation='eager'"
        )
    return causal


def _contents(rule: MaskRule) -> Hashable:
    """For telling whether two forward passes have the same padding and documents."""
    return tuple(None if t is None else t.cpu().numpy().tobytes() for t in (rule.padding, rule.document_starts))
