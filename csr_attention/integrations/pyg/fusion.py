"""Tells whether a layer's message passing is still PyG's own, which is all that the fused call stands for."""

from typing import Any

import torch
from torch import Tensor, nn
from torch_geometric.nn import Linear, MessagePassing, SumAggregation

from ...runtime.private import has_hooks, is_recording

_STEPS = (
    "message", "aggregate", "update", "message_and_aggregate", "edge_update",
    "_check_input", "_collect", "_lift", "_set_size", "_index_select",
)  # fmt: skip
_HOOKS = tuple(
    f"_{step}_forward{when}_hooks"
    for step in ("propagate", "message", "aggregate", "edge_update")
    for when in ("_pre", "")
)
GENERATED = ("propagate", "edge_updater")
"""PyG replaces these methods with code that it generates for each class."""


def can_fuse(layer: MessagePassing, original: type[MessagePassing]) -> bool:
    """Whether nothing reads or changes the messages: no override, hook, explainer or other aggregation."""
    own, kind = layer.__dict__, type(layer)
    for name in _STEPS:
        if name in own or getattr(kind, name) is not getattr(original, name):
            return False
    for name in GENERATED:
        method = own[name] if name in own else getattr(kind, name)  # explainers leave PyG's own on the instance
        if not is_pygs(name, getattr(method, "__func__", method)):
            return False
    is_sum = _is_plain(layer.aggr_module, SumAggregation)
    return is_sum and not layer.explain and layer.node_dim == 0 and not has_message_hooks(layer)


def has_message_hooks(layer: MessagePassing) -> bool:
    return any([getattr(layer, hooks) for hooks in _HOOKS])  # noqa: C419  # a generator is slower


def is_pygs(name: str, function: Any) -> bool:
    """Whether it is the general method of that name, or one that PyG generated for a class."""
    return function is getattr(MessagePassing, name) or _is_generated(name, function)


@torch.compiler.assume_constant_result
def _is_generated(name: str, function: Any) -> bool:
    names = getattr(function, "__globals__", {})
    return names.get(name) is function and "CollectArgs" in names


def is_linear_map(module: nn.Module) -> bool:
    """Whether calling the module is `linear` with its weight and bias, and nobody can tell on which rows."""
    return _is_plain(module, Linear) and (type(module.weight) in (nn.Parameter, Tensor) or is_recording())


def _is_plain(module: nn.Module, kind: Any) -> bool:
    return type(module) is kind and "forward" not in module.__dict__ and not has_hooks(module)
