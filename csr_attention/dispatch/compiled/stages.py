"""`sddmm`, `softmax`, `spmm` and `attention_weights` as one operator, whose backward runs the stage again."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ...call.core import Call
from ...call.layouts import working_dtype
from ...call.masks import Masks
from ...engines.staged import stages, weights
from ...pattern import Pattern
from ...runtime.private import is_traced
from .backward import by_running_again, in_place_of_inputs, needed_of, save, saved
from .setting import SCHEMA, TAGS, Setting, flatten, leaves_of

WEIGHTS, SUMMED_WEIGHTS = "weights", "summed weights"
SCORE_OPERANDS = ("bias", "edge_key")
_OPERANDS = ", ".join(["Tensor first", *(f"Tensor? {name}" for name in ("second", *SCORE_OPERANDS))])
_COUNT = 2 + len(SCORE_OPERANDS)


def run_stage(
    name: str, first: Tensor, second: Tensor | None, pattern: Pattern, scale: float, options: Mapping[str, Any]
) -> Tensor:
    """The stage called `name`, on checked arguments: directly, or through the operator if the call is traced."""
    if is_traced(first):
        operands = [options.get(option) for option in SCORE_OPERANDS]
        return forward(name, first, second, *operands, *flatten(pattern, scale, options))
    return _run(name, first, second, pattern, scale, options)


def _run(name: str, first: Tensor, second: Any, pattern: Pattern, scale: float, options: Mapping[str, Any]) -> Tensor:
    if name == "sddmm":
        return stages.sddmm(first, second, pattern)
    if name == "softmax":
        return stages.softmax(first, pattern, Masks.among(options), scale)[0]
    if name == "spmm":
        return stages.spmm(first, pattern, second)
    return (weights.of_each_head if name == WEIGHTS else weights.summed)(
        Call(first, second, second, pattern, scale, options)
    )


def _run_in(setting: Setting, name: str, operands: Sequence[Any]) -> Tensor:
    first, second, *others = operands
    options = setting.options(first, dict(zip(SCORE_OPERANDS, others)))
    return _run(name, first, second, setting.pattern(), setting.scale, options)


@torch.library.custom_op(
    "csr_attention::stage", mutates_args=(), tags=TAGS, schema=f"(str name, {_OPERANDS}, {SCHEMA}) -> Tensor"
)
def forward(name: str, *arguments: Any) -> Tensor:
    return _run_in(Setting(*arguments[_COUNT:]), name, arguments[:_COUNT]).contiguous()


@forward.register_fake
def _forward_shape(name: str, *arguments: Any) -> Tensor:
    (first, second), setting = arguments[:2], Setting(*arguments[_COUNT:])
    rows, slots = setting.sizes
    trailing = (rows, second.shape[3]) if name == "spmm" else (slots,)
    heads = setting.offset.shape[1] if name == SUMMED_WEIGHTS else first.shape[1]
    return first.new_empty((first.shape[0], heads, *trailing), dtype=working_dtype(first.dtype))


@torch.library.custom_op(
    "csr_attention::stage_backward",
    mutates_args=(),
    tags=TAGS,
    schema=f"(bool[] needed, Tensor grad, str name, {_OPERANDS}, {SCHEMA}) -> Tensor[]",
)
def backward(needed: list[bool], grad: Tensor, name: str, *arguments: Any) -> list[Tensor]:
    """The gradients of the `needed` operands."""
    setting = Setting(*arguments[_COUNT:])
    gradients = by_running_again(
        lambda own: [_run_in(setting._replace(tensors=own[_COUNT:]), name, own[:_COUNT])],
        leaves_of(arguments, _COUNT), needed, [grad],
    )  # fmt: skip
    return [gradient.contiguous() for gradient in gradients]


@backward.register_fake
def _backward_shapes(needed: list[bool], grad: Tensor, name: str, *arguments: Any) -> list[Tensor]:
    leaves = leaves_of(arguments, _COUNT)
    return [leaf.new_empty(leaf.shape) for leaf in compress(leaves, needed)]


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    return in_place_of_inputs(ctx, backward(needed_of(ctx, 1, _COUNT), grad, *saved(ctx)))


forward.register_autograd(_differentiate, setup_context=lambda ctx, inputs, output: save(ctx, inputs))
