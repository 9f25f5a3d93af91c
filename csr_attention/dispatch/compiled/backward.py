"""What the operators' backwards share."""

from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor


def save(ctx: Any, values: Sequence[Any]) -> None:
    """Keeps tensors and other values alike for the backward."""
    ctx.others = [None if isinstance(value, Tensor) else value for value in values]
    ctx.save_for_backward(*(value if isinstance(value, Tensor) else None for value in values))


def saved(ctx: Any) -> list[Any]:
    return [other if tensor is None else tensor for tensor, other in zip(ctx.saved_tensors, ctx.others)]


def in_place_of_inputs(ctx: Any, gradients: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    """Spreads the needed gradients over all the inputs."""
    remaining = iter(gradients)
    return tuple(next(remaining) if needed else None for needed in ctx.needs_input_grad)


def by_running_again(
    function: Callable[[list[Any]], Sequence[Tensor]],
    operands: Sequence[Tensor | None],
    needed: Sequence[bool],
    grads: Sequence[Tensor | None],
) -> Iterable[Tensor]:
    """The gradients of the `needed` operands. Leaving inference mode is what turns autograd on inside an operator."""
    with torch.inference_mode(False), torch.enable_grad():
        leaves: list[Any] = [t if t is None else t.detach().requires_grad_(need) for t, need in zip(operands, needed)]
        pairs = zip(function(leaves), grads)
        results, given = zip(*((result, grad) for result, grad in pairs if grad is not None and result.requires_grad))
        return torch.autograd.grad(results, list(compress(leaves, needed)), given)
