"""A quick way into `torch.autograd.Function`s that also work under `torch.func`."""

from typing import Any

import torch


def transforms_active() -> bool:
    """Whether the caller is inside a `torch.func` transform."""
    return torch._C._are_functorch_transforms_active()


def apply(function: type[torch.autograd.Function], *args: Any) -> Any:
    """`function.apply(*args)` for a function with `setup_context`.

    `Function.apply` inspects the signature of such a function on every call, which costs more than a small kernel.
    Only `torch.func` needs that.
    """
    if transforms_active():
        return function.apply(*args)
    args = torch._functorch.utils.unwrap_dead_wrappers(args)
    if torch.is_grad_enabled():
        return super(torch.autograd.Function, function).apply(*args)
    return function.forward(*args)
