"""Refuses the keywords that could bear on attention and that we do not honour.

Models hand each layer whatever they were called with, so most keywords that arrive were never meant for attention.
"""

import contextlib
import inspect
import re
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...runtime.cache import Cache

HONOURED = {
    *("is_causal", "sliding_window", "indices", "block_indices"),
    *("position_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k"),
}
"""Beside the attention function's named arguments."""

UNSUPPORTED = {
    "score_mod": "modifies its attention scores",
    "window_size": "has a window that its mask may not",
    "output_attentions": "was asked for dense attention weights",
    "head_mask": "was given a mask over heads",
    "cache": "uses a paged cache",
}

_FOR_OTHER_PARTS = re.compile(
    r"max_length_[qk]|num_items_in_batch|logits_to_keep|cache_position|position_embeddings|rope_deltas|offset_mapping"
    r"|special_tokens_mask|length|encoder_(hidden_states|attention_mask)|(\w+_)?(labels?|token_type_ids|input_ids)"
    r"|(pixel|input)_(values|features)\w*|(image|video|audio)_(sizes|grid_thw)|second_per_grid_ts"
)
"""What trainers, tokenizers and processors add to a call, for the loss or the embeddings."""


class _Names(NamedTuple):
    """The words in a model's code."""

    eager: set[str]  # in its own attention function
    layer: set[str]  # in the `forward` that calls ours
    inputs: set[str]  # the arguments of every `forward` in its file


def check_keywords(module: nn.Module, keywords: dict[str, Any]) -> None:
    for name, value in keywords.items():
        if value is None or value is False or name in HONOURED:
            continue
        if name in UNSUPPORTED or _may_matter(type(module), name, _holds_tensor(value)):
            meaning = UNSUPPORTED.get(name, "gives its attention an unknown keyword")
            raise NotImplementedError(
                f"this model {meaning} ({name}), which attention over a pattern cannot honour; "
                "leave that out, or use attn_implementation='eager'"
            )


_names: Cache[_Names] = Cache(256)


@torch.compiler.assume_constant_result
def _may_matter(layer: type, name: str, holds_tensor: bool) -> bool:
    """A tensor does, unless it only passes through the layer on its way to another part of the model."""
    if _FOR_OTHER_PARTS.fullmatch(name):
        return False
    names = _names.get(layer, lambda: _read(layer))
    return name in names.eager or (holds_tensor and (name in names.layer or name not in names.inputs))


def _holds_tensor(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple)):
        return any(_holds_tensor(item) for item in value)
    return isinstance(value, Tensor)


def _read(layer: type) -> _Names:
    members = vars(sys.modules[layer.__module__]) if layer.__module__ in sys.modules else {}
    modules = [member for member in members.values() if isinstance(member, type) and issubclass(member, nn.Module)]
    inputs = {name for module in modules for name in inspect.signature(module.forward).parameters}
    eager = members.get("eager_attention_forward")
    taken = (
        {*inspect.signature(eager).parameters, *_words(eager, r"kwargs\W+(?:get|pop)?\W*(\w+)['\"]")}
        if eager
        else set()
    )
    return _Names(taken, _words(getattr(layer, "forward", None), r"\w+"), inputs)


def _words(function: Any, pattern: str) -> set[str]:
    with contextlib.suppress(OSError, TypeError):  # it has no source
        return set(re.findall(pattern, inspect.getsource(function)))
    return set()
