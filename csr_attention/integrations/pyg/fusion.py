"""Tells whether a layer's message passing is still PyG's own, which is all that the fused call stands for."""

from typing import Any

import torch
import torch_geometric.nn
from torch import Tensor, nn
from torch_geometric.nn import Linear, MessagePassing, SumAggregation

from ...runtime.private import has_hooks, is_traced

_STEPS = {
    name: getattr(torch_geometric.nn.TransformerConv, name)
    for name in (
        "message", "aggregate", "update", "message_and_aggregate",
        "_check_input", "_collect", "_lift", "_set_size", "_index_select",
    )
}  # fmt: skip
_HOOKS = tuple(
    f"_{step}_forward{when}_hooks" for step in ("propagate", "message", "aggregate") for when in ("_pre", "")
)


def can_fuse(layer: MessagePassing) -> bool:
    """Whether nothing reads or changes the messages: no override, hook, explainer or other aggregation."""
    propagate = layer.__dict__.get("propagate", type(layer).propagate)  # explainers leave PyG's own on the instance
    return (
        not layer.explain
        and layer.node_dim == 0
        and _is_plain(layer.aggr_module, SumAggregation)
        and is_pygs_propagate(getattr(propagate, "__func__", propagate))
        and all(name not in layer.__dict__ and getattr(type(layer), name) is step for name, step in _STEPS.items())
        and not has_message_hooks(layer)
    )


def has_message_hooks(layer: MessagePassing) -> bool:
    return any(getattr(layer, hooks) for hooks in _HOOKS)


def can_convert(graph: Any) -> bool:
    """Whether a graph can become a `Pattern`. A trace would keep this graph's pattern for every later one."""
    if torch.jit.is_tracing() or torch.compiler.is_exporting() or not isinstance(graph, Tensor):
        return False
    return torch.compiler.is_compiling() or not is_traced(graph)


def is_pygs_propagate(function: Any) -> bool:
    """Whether it is the general one, or one that PyG generated for a class."""
    return function is MessagePassing.propagate or _is_generated(function)


@torch.compiler.assume_constant_result
def _is_generated(function: Any) -> bool:
    names = getattr(function, "__globals__", {})
    return names.get("propagate") is function and "CollectArgs" in names


def is_linear_map(module: nn.Module) -> bool:
    """Whether calling the module multiplies by a matrix, and nobody can tell on which rows."""
    return _is_plain(module, Linear) and module.bias is None and type(module.weight) in (nn.Parameter, Tensor)


def _is_plain(module: nn.Module, kind: Any) -> bool:
    return type(module) is kind and "forward" not in module.__dict__ and not has_hooks(module)
