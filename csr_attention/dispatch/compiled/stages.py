"""`sddmm`, `softmax`, `spmm` and `attention_weights` as one operator, whose backward runs the stage again."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ...call.core import Call
from ...call.layouts import working_dtype
from ...call.masks import Masks
from ...engines.staged import stages
from ...engines.staged.scores import weigh
from ...pattern import Pattern
from ...runtime.private import is_traced
from .backward import by_running_again, in_place_of_inputs, save, saved
from .setting import SCHEMA, TAGS, Setting, flatten

SCORE_OPERANDS = ("bias", "edge_key")
_OPERANDS = ", ".join(["Tensor first", *(f"Tensor? {name}" for name in ("second", *SCORE_OPERANDS))])
_COUNT = 2 + len(SCORE_OPERANDS)


def run_stage(
    name: str, first: Tensor, second: Tensor | None, pattern: Pattern, scale: float, options: Mapping[str, Any]
) -> Tensor:
    """The stage called `name`, on checked arguments: directly, or through the operator if the call is traced."""
    operands = [first, second, *[options.get(option) for option in SCORE_OPERANDS]]
    if is_traced(first):
        return forward(name, *operands, *flatten(pattern, scale, options))
    return _run(name, operands, pattern, scale, options)


def _run(name: str, operands: Sequence[Any], pattern: Pattern, scale: float, options: Mapping[str, Any]) -> Tensor:
    first, second, *others = operands
    if name == "sddmm":
        return stages.sddmm(first, second, pattern)
    if name == "softmax":
        return stages.softmax(first, pattern, Masks.among(options), scale)[0]
    if name == "spmm":
        return stages.spmm(first, pattern, second)
    return weigh(Call(first, second, second, pattern, scale, options).having(**dict(zip(SCORE_OPERANDS, others))))[0]


@torch.library.custom_op(
    "csr_attention::stage", mutates_args=(), tags=TAGS, schema=f"(str name, {_OPERANDS}, {SCHEMA}) -> Tensor"
)
def forward(name: str, *arguments: Any) -> Tensor:
    setting = Setting(*arguments[_COUNT:])
    return _run(name, arguments[:_COUNT], setting.pattern(), setting.scale, setting.options()).contiguous()


@forward.register_fake
def _forward_shape(name: str, *arguments: Any) -> Tensor:
    (first, second), setting = arguments[:2], Setting(*arguments[_COUNT:])
    rows, slots = setting.sizes
    trailing = (rows, second.shape[3]) if name == "spmm" else (slots,)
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
    fixed = setting.pattern(), setting.scale, setting.options()
    gradients = by_running_again(lambda operands: [_run(name, operands, *fixed)], arguments[:_COUNT], needed, [grad])
    return [gradient.contiguous() for gradient in gradients]


@backward.register_fake
def _backward_shapes(needed: list[bool], grad: Tensor, name: str, *arguments: Any) -> list[Tensor]:
    return [operand.new_empty(operand.shape) for operand in compress(arguments, needed)]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return in_place_of_inputs(ctx, backward(ctx.needs_input_grad[1 : 1 + _COUNT], grad, *saved(ctx)))


forward.register_autograd(_differentiate, setup_context=lambda ctx, inputs, output: save(ctx, inputs))
