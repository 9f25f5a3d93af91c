"""What sharding does with each option, which follows from the dimensions that the table of options gives it."""

import numbers
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..call.core import Call
from ..call.options import OPTIONS, PER_ENTRY, PROJECTED, PROJECTIONS, Context, checked_options
from ..call.projection import spelled_out
from ..runtime.cache import Cache
from ..runtime.private import unobserved, version_of
from .agreement import Facts
from .sharded import ShardedPattern

PER_PAIR = tuple(name for name, option in OPTIONS.items() if {"rows", "keys"} <= {*option.dims})
"""Each rank gives its own rows, and the keys of all ranks. These are the last two dimensions."""
PER_KEY = tuple(name for name, option in OPTIONS.items() if "keys" in option.dims and name not in PER_PAIR)
"""Each rank gives its own keys, in the last dimension, and they travel with the keys."""
_PER_ROW = (*PER_PAIR, *PER_ENTRY, *PROJECTIONS)
COMMON = tuple(name for name in OPTIONS if name not in (*_PER_ROW, *PER_KEY))
"""These describe the whole call, so the ranks must agree on them."""

_contents: Cache[tuple[Tensor, Any]] = Cache(16)


def with_options(call: Call, given: Mapping[str, Any], sharded: ShardedPattern) -> Call:
    """Checks each option against the rows and keys that it spans. `score_mod` is left to be traced for each part."""
    (batch, heads, own_rows, dim), (_, _, own_keys, value_dim) = call.query.shape, call.value.shape
    spans = {PER_KEY: (own_rows, own_keys), _PER_ROW: (own_rows, sharded.shape[3]), COMMON: sharded.shape[2:]}
    converted: dict[str, Any] = {}
    for names, (rows, keys) in spans.items():
        sizes = batch, heads, rows, keys, dim, value_dim
        options = {name: value for name, value in given.items() if name in names and name != "score_mod"}
        converted |= checked_options(options, Context(*sizes, sharded.outline, call.query.dtype, sharded.device, given))
    for name in PROJECTIONS if sharded.shape[1] > 1 else ():  # each head's parts would need features of their own
        if name in converted:
            converted[name.removesuffix(PROJECTED)] = spelled_out(converted.pop(name), heads)
    return call.having(**converted)


def facts_of(call: Call, given: Mapping[str, Any], sharded: ShardedPattern) -> Facts:
    """What decides the messages, and what makes the ranks' rows those of one call."""
    key, value = call.key, call.value
    needs_gradient = torch.is_grad_enabled() and (key.requires_grad or value.requires_grad)
    common = {name: _plain(name, given[name]) for name in COMMON if name in given}
    return {
        "the ShardedPattern, numbered as it was built,": sharded.number,
        "the dtype of key": str(key.dtype),
        "the [batch, heads, dim] of key": [*key.shape[:2], key.shape[3]],
        "the dim of value": value.shape[3],
        "the number of query heads": call.query.shape[1],
        "whether key or value needs a gradient": needs_gradient,
        "scale": float(call.scale),
        **{f"whether {name} is given": name in call.options for name in PER_KEY},
        **{name: plain for name, plain in common.items() if plain != 0},  # 0 is every default
    }


def _plain(name: str, value: Any) -> Any:
    """What stands for an option between processes. A learnt tensor changes in every step, so only its shape does."""
    if isinstance(value, Tensor):
        return f"of shape {list(value.shape)}" if OPTIONS[name].is_differentiable else _read(value)
    if isinstance(value, numbers.Real):
        return value if isinstance(value, int) else float(value)
    return getattr(value, "__qualname__", type(value).__qualname__)


def _read(tensor: Tensor) -> Any:
    """The values, or the one value that they all have. The GPU is asked only about a new or changed tensor."""

    def read() -> tuple[Tensor, Any]:
        with unobserved():
            values = tensor.flatten().tolist()
            return tensor.detach(), values[0] if len({*values}) == 1 else values  # which keeps its address taken

    if not tensor.is_cuda:
        return read()[1]
    if torch.cuda.is_current_stream_capturing():
        return "a tensor in a captured graph"
    if tensor.is_inference():
        return read()[1]
    return _contents.get((tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, version_of(tensor)), read)[1]
