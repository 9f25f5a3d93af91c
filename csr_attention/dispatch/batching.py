"""Turns the examples of `torch.vmap` into one larger batch, so that they run on the call's own engine."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..call.checks import check_pattern_fits
from ..call.core import DENSE, Call
from ..call.options import OPTIONS
from ..runtime.private import call_uncompiled, varies_in_innermost_vmap

Attend = Callable[[Call], tuple[Tensor, Tensor | None]]


def can_join(call: Call) -> bool:
    """Not if the pattern or an option, such as dropout, depends on an element's place in the batch."""
    is_placeless = all(name == "is_causal" or OPTIONS[name].dims[:1] == ("batch",) for name in call.options)
    return is_placeless and call.pattern.shape[0] == 1 and any(map(varies_in_innermost_vmap, _tensors(call).values()))


def attend_joined(attend: Attend, call: Call) -> tuple[Tensor, Tensor | None]:
    """The results of `attend`, which is called once, outside the innermost `vmap`."""
    tensors, (batch, heads, rows, _) = _tensors(call), call.query.shape

    def run(count: int, dims: tuple[int | None, ...], *given: Tensor) -> list[Tensor | None]:
        check_pattern_fits("pattern", call.pattern.shape, count * batch, heads, rows, call.key.shape[2])
        joined = {
            name: _joined(tensor, dim, count, batch) if dim is not None or name in DENSE or len(tensor) > 1 else tensor
            for name, tensor, dim in zip(tensors, given, dims)
        }
        return [t if t is None else t.unflatten(0, (count, batch)) for t in attend(call.having(**joined))]

    return call_uncompiled(_Joined.apply, run, *tensors.values())


class _Joined(torch.autograd.Function):
    """Only its rule for `vmap` ever runs."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        raise NotImplementedError

    @staticmethod
    def vmap(info: Any, dims: Any, run: Any, *tensors: Tensor) -> Any:
        return tuple(run(info.batch_size, dims[1:], *tensors)), 0


def _tensors(call: Call) -> dict[str, Tensor]:
    return {name: value for name, value in {**call.operands, **call.options}.items() if isinstance(value, Tensor)}


def _joined(tensor: Tensor, dim: int | None, count: int, batch: int) -> Tensor:
    examples = tensor[None] if dim is None else tensor.movedim(dim, 0)
    return examples.expand(count, batch, *examples.shape[2:]).flatten(0, 1)
