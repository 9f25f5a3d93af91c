"""Tells how PyTorch is running a call, and enters an `autograd.Function` by the quickest way that allows."""

from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether there are only shapes and no values to work with, as under `torch.compile` or on the meta device."""
    return torch.compiler.is_compiling() or tensor.is_meta or type(tensor) is FakeTensor


def transforms_active() -> bool:
    """Whether the caller is inside a `torch.func` transform or forward-mode AD, which no shortcut may pass by."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def apply(function: type[torch.autograd.Function], *args: Any) -> Any:
    """`function.apply(*args)`. With gradients off, the function must be of the kind that has a `setup_context`.

    `Function.apply` inspects the signature of that kind on every call, which costs more than a small kernel. Only
    `torch.func` needs it.
    """
    if transforms_active():
        return _apply_untraced(function, *args)
    args = torch._functorch.utils.unwrap_dead_wrappers(args)
    if torch.is_grad_enabled():
        return super(torch.autograd.Function, function).apply(*args)  # type: ignore[misc]
    return function.forward(*args)


@torch._disable_dynamo
def _apply_untraced(function: type[torch.autograd.Function], *args: Any) -> Any:
    """Compiled code that meets a transform runs it eagerly, but would start tracing again inside the backend."""
    return function.apply(*args)
