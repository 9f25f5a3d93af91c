"""The attention function that transformers calls in each layer."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from ...functional import sparse_attention
from ...pattern import Pattern
from ...runtime.private import unobserved
from .context import Context, PatternCache
from .keywords import check_keywords
from .packing import check_lengths, with_documents
from .rule import MaskRule, RuleTensor, make_mask

_MEANINGFUL_NAME = re.compile(r"^eager$|^$|sdpa|flash|flex_attention|[/|]")
_registered: set[str] = set()


def register(
    name: str, make_pattern: Callable[[Context], Pattern], *, per_layer: bool = True, engine: str = "auto"
) -> None:
    """Makes `attn_implementation=name` attend over the patterns that `make_pattern` returns.

    A query sees the keys that both the pattern lists and the model's own mask allows. Registering a name again
    replaces it.

    Args:
        name: The name to give transformers.
        make_pattern: From a `Context` to a `Pattern` with its numbers of queries and keys. Equal contexts build once.
        per_layer: With False, all layers share one call of `make_pattern`, which makes generation faster.
        engine: As in `sparse_attention`.
    """
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {type(name).__name__}")
    if _MEANINGFUL_NAME.search(name) or (name in AttentionInterface() and name not in _registered):
        raise ValueError(f"name {name!r} already means something to transformers; choose another, such as 'window'")
    if not callable(make_pattern):
        raise TypeError(
            f"make_pattern must be a function from a Context to a Pattern, got {type(make_pattern).__name__}"
        )
    attention = _Attention(PatternCache(make_pattern), per_layer, engine)
    AttentionInterface.register(name, torch.compiler.disable(attention.forward))  # builders read values on the host
    AttentionMaskInterface.register(name, make_mask)
    _registered.add(name)


class _Attention:
    def __init__(self, patterns: PatternCache, per_layer: bool, engine: str) -> None:
        self.patterns, self.per_layer, self.engine = patterns, per_layer, engine

    def forward(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        dropout: float = 0.0,
        scaling: float | None = None,
        position_bias: Tensor | None = None,
        s_aux: Tensor | None = None,
        sinks: Tensor | None = None,
        **options: Any,
    ) -> tuple[Tensor, None]:
        check_keywords(module, options)
        if s_aux is not None and sinks is not None and s_aux is not sinks:
            raise ValueError("s_aux and sinks are two names for the learnt sinks; pass one")
        sinks = s_aux if sinks is None else sinks
        dense_mask = None if isinstance(attention_mask, RuleTensor) else attention_mask
        with unobserved():
            rule = _rule_for(module, query, key, attention_mask, options)
            padding = None if rule.padding is None else rule.padding.to(query.device)
            is_placed = _knows_positions(module, rule)
            context = Context(
                num_queries=rule.num_queries,
                num_keys=rule.key_end,
                query_start=rule.query_start if is_placed else None,
                layer=getattr(module, "layer_idx", None) if self.per_layer else None,
                device=query.device,
                key_padding_mask=None if padding is None else padding[:, : rule.key_end],
            )
            packed = rule
            if dense_mask is None:  # a mask of the user's own has the last word on who sees whom
                packed = with_documents(rule, options, query.device) if is_placed else rule
                check_lengths(packed, options, query.device)
            pattern = packed.restrict(self.patterns.get(context, rule.padding_bytes))

        is_additive = dense_mask is not None and dense_mask.is_floating_point()
        result = sparse_attention(
            query, key, value, pattern,
            key_padding_mask=None if padding is None else padding[:, rule.key_start :],
            attn_mask=None if is_additive else dense_mask,
            bias=_bias(pattern, position_bias, dense_mask if is_additive else None),
            is_causal=rule.is_causal, query_start=rule.query_start - rule.key_start if rule.is_causal else None,
            scale=scaling, dropout_p=dropout, return_lse=sinks is not None, engine=self.engine,
        )  # fmt: skip
        out = result if sinks is None else _with_sinks(sinks, *result)
        return out.transpose(1, 2).contiguous(), None


def _rule_for(module: nn.Module, query: Tensor, key: Tensor, mask: Tensor | None, options: dict[str, Any]) -> MaskRule:
    batch, rows, keys = query.shape[0], query.shape[2], key.shape[2]
    if isinstance(mask, RuleTensor):
        rule = mask.rule
        if (rule.num_queries, rule.num_keys) != (rows, keys):
            raise ValueError(
                f"attention_mask is for {rule.num_queries} queries and {rule.num_keys} keys, but the layer has "
                f"{rows} and {keys}; pass a mask with one value for each key"
            )
        return rule
    if mask is None:
        return _implied_rule(module, batch, rows, keys, options)
    if mask.dim() != 4:
        raise ValueError(f"{type(module).__name__} got an attention_mask that is not 4-D: {list(mask.shape)}")
    return MaskRule(masking_utils.bidirectional_mask_function, batch, rows, keys, 0)


def _implied_rule(module: nn.Module, batch: int, rows: int, keys: int, options: dict[str, Any]) -> MaskRule:
    """The rule of a model that makes no mask. Like transformers, it takes an unmarked layer to be causal."""
    causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    if options.get("sliding_window") is not None or (causal and rows not in (1, keys)):
        raise NotImplementedError(
            f"{type(module).__name__} has a sliding window or cached keys but no mask that places them; "
            "pass an attention_mask, or use attn_implementation='eager'"
        )
    if causal:
        return MaskRule(masking_utils.causal_mask_function, batch, rows, keys, keys - rows)
    return MaskRule(masking_utils.bidirectional_mask_function, batch, rows, keys, 0)


def _knows_positions(module: nn.Module, rule: MaskRule) -> bool:
    """Whether the queries are among the keys, at `rule.query_start`. Models mark cross-attention in several ways."""
    if not rule.is_bidirectional:
        return True
    return rule.query_start + rule.num_queries == rule.key_end and not (
        getattr(module, "is_cross_attention", False)
        or "CrossAttention" in type(module).__name__
        or (getattr(module, "is_decoder", False) and not getattr(module, "is_causal", True))
    )


def _bias(pattern: Pattern, position_bias: Tensor | None, additive_mask: Tensor | None) -> Tensor | None:
    bias = None if position_bias is None else pattern.gather(position_bias)
    if additive_mask is None:
        return bias
    added = pattern.gather(additive_mask)
    added = added.masked_fill(added == torch.finfo(added.dtype).min, -torch.inf)  # how transformers spells hidden
    return added if bias is None else bias + added


def _with_sinks(sinks: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    """Each head's learnt sink is one more score, whose value is zero."""
    if sinks.numel() != out.shape[1]:
        raise ValueError(f"sinks must hold one value for each of the {out.shape[1]} heads, got {list(sinks.shape)}")
    return (out * (lse - sinks.reshape(-1, 1)).sigmoid()[..., None]).to(out.dtype)
