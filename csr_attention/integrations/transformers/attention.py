"""The attention function that transformers calls in each layer."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from ...functional import sparse_attention
from ...pattern import Pattern
from ...runtime.private import call_uncompiled, is_traced, unobserved
from .context import Context, PatternCache
from .decoding import attend_densely
from .keywords import check_keywords
from .layer import Layer
from .mask import Mask, RuleTensor, make_eager_mask, make_mask
from .scores import Scores
from .sight import Sight
from .tables import refuse_in_tables

_MEANINGFUL_NAME = re.compile(r"^eager$|^$|sdpa|flash|flex_attention|[/|]")
_registered: set[str] = set()


def register(
    name: str = "csr",
    make_pattern: Callable[[Context], Pattern | None] | None = None,
    *,
    per_layer: bool = True,
    engine: str = "auto",
) -> None:
    """Makes `attn_implementation=name` work. Registering a name again replaces it.

    A query sees the keys that the model's own mask allows, and that the model chose if it is a sparse one.

    Args:
        name: The name to give transformers.
        make_pattern: Narrows that further. From a `Context` to a `Pattern` with its numbers of queries and keys, or to
            None for a layer that stays as it is. Equal contexts build once.
        per_layer: With False, all layers share one call of `make_pattern`, which makes generation faster.
        engine: As in `sparse_attention`.
    """
    if not isinstance(name, str):
        remedy = "; pass a function as make_pattern" if callable(name) else ""
        raise TypeError(f"name must be a string, got {type(name).__name__}{remedy}")
    if _MEANINGFUL_NAME.search(name) or (name in AttentionInterface() and name not in _registered):
        raise ValueError(f"name {name!r} already means something to transformers; choose another, such as 'window'")
    if make_pattern is None:
        AttentionInterface.register(name, _Attention(None, per_layer, engine).forward)
        AttentionMaskInterface.register(name, make_mask)
    elif callable(make_pattern):
        attention = _Attention(PatternCache(make_pattern), per_layer, engine)
        AttentionInterface.register(name, torch.compiler.disable(attention.forward))  # builders read values on the host
        AttentionMaskInterface.register(name, make_eager_mask)
    else:
        raise TypeError(
            f"make_pattern must be a function from a Context to a Pattern, got {type(make_pattern).__name__}"
        )
    refuse_in_tables(name)
    _registered.add(name)


class _Attention:
    def __init__(self, patterns: PatternCache | None, per_layer: bool, engine: str) -> None:
        self.patterns, self.per_layer, self.engine = patterns, per_layer, engine
        self.may_be_dense = patterns is None and engine == "auto"

    def forward(
        self,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        dropout: float = 0.0,
        scaling: float | None = None,
        position_bias: Tensor | None = None,
        softcap: float | None = None,
        s_aux: Tensor | None = None,
        sinks: Tensor | None = None,
        **keywords: Any,
    ) -> tuple[Tensor, None]:
        check_keywords(module, keywords)
        sinks = _sinks(s_aux, sinks, query.shape[1])
        mask = attention_mask.mask if isinstance(attention_mask, RuleTensor) else attention_mask
        layer, dense_mask = Layer.of(module, query, key, mask, keywords), None if isinstance(mask, Mask) else mask
        is_additive = dense_mask is not None and dense_mask.is_floating_point()
        scores = Scores(position_bias, softcap, dense_mask if is_additive else None)

        is_plain = scores.are_plain and sinks is None and dense_mask is None and not dropout
        if is_plain and self.may_be_dense and (out := attend_densely(layer, query, key, value, scaling)) is not None:
            return out, None

        pattern, padding, start = self._sight(layer, query)
        out = sparse_attention(
            query, key, value, pattern, key_padding_mask=padding, attn_mask=None if is_additive else dense_mask,
            **scores.options(pattern, (*query.shape[:3], key.shape[2]), is_thin=self.patterns is not None),
            sink_logits=sinks, is_causal=start is not None, query_start=start,
            scale=scaling, dropout_p=dropout, engine=self.engine,
        )  # fmt: skip
        return out.transpose(1, 2).contiguous(), None

    def _sight(self, layer: Layer, query: Tensor) -> Sight:
        if not is_traced(query):
            return self._eager_sight(layer)
        return layer.traced_sight() or call_uncompiled(self._eager_sight, layer)

    def _eager_sight(self, layer: Layer) -> Sight:
        with unobserved():
            return layer.sight() if self.patterns is None else layer.sight_within(self.patterns, self.per_layer)


def _sinks(s_aux: Tensor | None, sinks: Tensor | None, heads: int) -> Tensor | None:
    if s_aux is not None and sinks is not None and s_aux is not sinks:
        raise ValueError("s_aux and sinks are two names for the learnt sinks; pass one")
    sinks = s_aux if sinks is None else sinks
    if sinks is not None and sinks.numel() != heads:
        raise ValueError(f"sinks must hold one value for each of the {heads} heads, got {list(sinks.shape)}")
    return None if sinks is None else sinks.flatten()
