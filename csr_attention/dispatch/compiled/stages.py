"""`sddmm`, `softmax`, `spmm` and `attention_weights` as one operator, whose backward runs the stage again."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ...call.core import Call, Operands, working_dtype
from ...call.masks import NO_MASKS, Masks
from ...engines.staged import engine as staged
from ...engines.staged import stages
from ...pattern import Pattern
from ...runtime.private import is_traced
from .backward import by_running_again, in_place_of_inputs, save, saved
from .setting import SCHEMA, TAGS, Setting, flatten

_OPERANDS = "Tensor first, Tensor? second, Tensor? bias, Tensor? edge_key"
_COUNT = 4


def run_stage(
    name: str, operands: Sequence[Any], pattern: Pattern, masks: Masks = NO_MASKS, scale: float = 1.0
) -> Tensor:
    """The stage called `name`, on checked arguments: directly, or through the operator if the call is traced."""
    operands = [*operands, *[None] * (_COUNT - len(operands))]
    if is_traced(operands[0]):
        return forward(name, *operands, *flatten(pattern, masks, scale))
    return _run(name, operands, pattern, masks, scale)


def _run(name: str, operands: Sequence[Any], pattern: Pattern, masks: Masks, scale: float) -> Tensor:
    first, second, bias, edge_key = operands
    if name == "sddmm":
        return stages.sddmm(first, second, pattern)
    if name == "softmax":
        return stages.softmax(first, pattern, masks, scale)[0]
    if name == "spmm":
        return stages.spmm(first, pattern, second)
    return staged.weigh(Call(Operands(first, second, second, bias, edge_key), pattern, masks, scale))[0]


@torch.library.custom_op(
    "csr_attention::stage", mutates_args=(), tags=TAGS, schema=f"(str name, {_OPERANDS}, {SCHEMA}) -> Tensor"
)
def forward(name: str, *arguments: Any) -> Tensor:
    setting = Setting(*arguments[_COUNT:])
    return _run(name, arguments[:_COUNT], setting.pattern(), setting.masks(), setting.scale).contiguous()


@forward.register_fake
def _forward_shape(name: str, *arguments: Any) -> Tensor:
    (first, second), setting = arguments[:2], Setting(*arguments[_COUNT:])
    trailing = (setting.offset.shape[2] - 1, second.shape[3]) if name == "spmm" else (setting.columns.shape[2],)
    return first.new_empty((*first.shape[:2], *trailing), dtype=working_dtype(first.dtype))


@torch.library.custom_op(
    "csr_attention::stage_backward",
    mutates_args=(),
    tags=TAGS,
    schema=f"(bool[] needed, Tensor grad, str name, {_OPERANDS}, {SCHEMA}) -> Tensor[]",
)
def backward(needed: list[bool], grad: Tensor, name: str, *arguments: Any) -> list[Tensor]:
    """The gradients of the `needed` operands."""
    setting = Setting(*arguments[_COUNT:])
    fixed = setting.pattern(), setting.masks(), setting.scale
    gradients = by_running_again(lambda operands: [_run(name, operands, *fixed)], arguments[:_COUNT], needed, [grad])
    return [gradient.contiguous() for gradient in gradients]


@backward.register_fake
def _backward_shapes(needed: list[bool], grad: Tensor, name: str, *arguments: Any) -> list[Tensor]:
    return [operand.new_empty(operand.shape) for operand in compress(arguments, needed)]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return in_place_of_inputs(ctx, backward(ctx.needs_input_grad[1 : 1 + _COUNT], grad, *saved(ctx)))


forward.register_autograd(_differentiate, setup_context=lambda ctx, inputs, output: save(ctx, inputs))
