"""What the operators' backwards share."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor


def save(ctx: Any, values: Sequence[Any]) -> None:
    """Keeps tensors, lists of them and other values alike for the backward."""
    tensors: list[Tensor] = []
    ctx.others = _taken_out([*values], tensors)
    ctx.save_for_backward(*tensors)


def saved(ctx: Any) -> list[Any]:
    return _filled(ctx.others, iter(ctx.saved_tensors))


def _taken_out(value: Any, tensors: list[Tensor]) -> Any:
    if isinstance(value, Tensor):
        tensors.append(value)
        return Tensor
    return [_taken_out(each, tensors) for each in value] if isinstance(value, list) else value


def _filled(values: list[Any], tensors: Iterator[Tensor]) -> list[Any]:
    return [next(tensors) if v is Tensor else _filled(v, tensors) if isinstance(v, list) else v for v in values]


def needed_of(ctx: Any, first: int, count: int) -> list[bool]:
    """Which need gradients, of `count` operands and then of the setting's tensors."""
    needs = ctx.needs_input_grad
    return [*needs[first : first + count], *[need for each in needs if isinstance(each, list) for need in each]]


def in_place_of_inputs(ctx: Any, gradients: Sequence[Tensor]) -> tuple[Any, ...]:
    """Spreads the needed gradients over all the inputs."""
    return tuple(_spread(ctx.needs_input_grad, iter(gradients)))


def _spread(needs: Sequence[Any], gradients: Iterator[Tensor]) -> list[Any]:
    """A recursive closure would be a cycle, which holds the gradients until it is collected."""
    return [_spread(need, gradients) if isinstance(need, list) else next(gradients) if need else None for need in needs]


def detached(operands: Sequence[Tensor | None], needed: Sequence[bool]) -> list[Any]:
    """Each says whether it needs a gradient, which a graph's own tensors do not."""
    return [t if t is None else t.detach().requires_grad_(need) for t, need in zip(operands, needed)]


def by_running_again(
    function: Callable[[list[Any]], Sequence[Tensor]],
    operands: Sequence[Tensor | None],
    needed: Sequence[bool],
    grads: Sequence[Tensor | None],
) -> Iterable[Tensor]:
    """The gradients of the `needed` operands. Leaving inference mode is what turns autograd on inside an operator."""
    with torch.inference_mode(False), torch.enable_grad():
        leaves = detached(operands, needed)
        pairs = zip(function(leaves), grads)
        results, given = zip(*((result, grad) for result, grad in pairs if grad is not None and result.requires_grad))
        return torch.autograd.grad(results, list(compress(leaves, needed)), given, materialize_grads=True)
