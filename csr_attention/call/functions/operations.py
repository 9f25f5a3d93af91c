"""The operations that a program is made of. Each has its type, its PyTorch, its CUDA and its derivatives on one line.

The CUDA is a format string of the arguments, and its helpers are in kernels/functions/math.cuh. A derivative is a
format string too, one for each argument, in which `{y}` is the result; "" stands for zero.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

BOOL, INT, FLOAT = KINDS = ("bool", "int", "float")
"""In the order of promotion. Integers have 64 bits, and floats the call's working dtype."""

REAL, NUMERIC, BITWISE, COMPARISON, SPECIAL = "real", "numeric", "bitwise", "comparison", "special"
"""How arguments are promoted: to floats; to integers at least; not beyond integers; to one kind, for a truth value."""


class Operation(NamedTuple):
    rule: str
    run: Callable[..., Tensor]
    cuda: str
    slopes: tuple[str, ...] = ()


def _dividing(divide: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """An integer divided by zero gives 0, and leaves 0. Hidden cells are computed too, so it must not raise."""

    def run(x: Tensor, y: Tensor) -> Tensor:
        return divide(x, y) if x.is_floating_point() else divide(x, torch.where(y == 0, 1, y)) * (y != 0)

    return run


def _real(run: Callable[..., Tensor], cuda: str, *slopes: str) -> Operation:
    return Operation(REAL, run, cuda, slopes)


def _numeric(run: Callable[..., Tensor], cuda: str, *slopes: str) -> Operation:
    return Operation(NUMERIC, run, cuda, slopes)


_AT_LEAST, _AT_MOST = "{0} >= {1} ? 1.f : 0.f", "{0} <= {1} ? 1.f : 0.f"
_LEAK = "{0} > 0.f ? 1.f : {1}"

OPERATIONS: Mapping[str, Operation] = {
    "add": _numeric(torch.add, "{0} + {1}", "1.f", "1.f"),
    "sub": _numeric(torch.sub, "{0} - {1}", "1.f", "-1.f"),
    "mul": _numeric(torch.mul, "fn::product({0}, {1})", "{1}", "{0}"),
    "neg": _numeric(torch.neg, "-{0}", "-1.f"),
    "abs": _numeric(torch.abs, "fn::absolute({0})", "fn::sign({0})"),
    "sign": _numeric(torch.sign, "fn::sign({0})"),
    "maximum": _numeric(torch.maximum, "fn::larger({0}, {1})", "fn::lead({0}, {1})", "fn::lead({1}, {0})"),
    "minimum": _numeric(torch.minimum, "fn::smaller({0}, {1})", "fn::lead({1}, {0})", "fn::lead({0}, {1})"),
    "clamp_min": _numeric(torch.clamp_min, "fn::larger({0}, {1})", _AT_LEAST, "{0} < {1} ? 1.f : 0.f"),
    "clamp_max": _numeric(torch.clamp_max, "fn::smaller({0}, {1})", _AT_MOST, "{0} > {1} ? 1.f : 0.f"),
    "relu": _numeric(torch.relu, "fn::relu({0})", "{0} > 0.f ? 1.f : 0.f"),
    "floor_divide": _numeric(_dividing(torch.floor_divide), "fn::floor_divide({0}, {1})"),
    "trunc_divide": _numeric(_dividing(partial(torch.div, rounding_mode="trunc")), "fn::trunc_divide({0}, {1})"),
    "remainder": _numeric(_dividing(torch.remainder), "fn::modulo({0}, {1})", "1.f", "-fn::floor_divide({0}, {1})"),
    "fmod": _numeric(_dividing(torch.fmod), "fn::leftover({0}, {1})", "1.f", "-fn::trunc_divide({0}, {1})"),
    "pow": _numeric(torch.pow, "fn::power({0}, {1})", "fn::by_base({0}, {1})", "fn::by_exponent({0}, {1}, {y})"),
    "floor": _numeric(torch.floor, "floorf({0})"),
    "ceil": _numeric(torch.ceil, "ceilf({0})"),
    "round": _numeric(torch.round, "rintf({0})"),
    "trunc": _numeric(torch.trunc, "truncf({0})"),
    "div": _real(torch.div, "{0} / {1}", "fn::inverse({1})", "-{y} * fn::inverse({1})"),
    "reciprocal": _real(torch.reciprocal, "fn::inverse({0})", "-{y} * {y}"),
    "sqrt": _real(torch.sqrt, "fn::root({0})", "0.5f * fn::inverse({y})"),
    "rsqrt": _real(torch.rsqrt, "rsqrtf({0})", "-0.5f * {y} * {y} * {y}"),
    "exp": _real(torch.exp, "fn::e_to({0})", "{y}"),
    "exp2": _real(torch.exp2, "fn::two_to({0})", "{y} * fn::kLn2"),
    "expm1": _real(torch.expm1, "expm1f({0})", "{y} + 1.f"),
    "log": _real(torch.log, "fn::log_e({0})", "fn::inverse({0})"),
    "log2": _real(torch.log2, "fn::log_two({0})", "fn::inverse({0}) * fn::kLog2E"),
    "log10": _real(torch.log10, "fn::log_ten({0})", "fn::inverse({0}) * 0.43429448190f"),
    "log1p": _real(torch.log1p, "log1pf({0})", "fn::inverse({0} + 1.f)"),
    "sin": _real(torch.sin, "fn::sine({0})", "fn::cosine({0})"),
    "cos": _real(torch.cos, "fn::cosine({0})", "-fn::sine({0})"),
    "tan": _real(torch.tan, "tanf({0})", "1.f + {y} * {y}"),
    "asin": _real(torch.asin, "asinf({0})", "rsqrtf(1.f - {0} * {0})"),
    "acos": _real(torch.acos, "acosf({0})", "-rsqrtf(1.f - {0} * {0})"),
    "atan": _real(torch.atan, "atanf({0})", "fn::inverse(1.f + {0} * {0})"),
    "atan2": _real(torch.atan2, "atan2f({0}, {1})", "fn::by_leg({1}, {0})", "-fn::by_leg({0}, {1})"),
    "sinh": _real(torch.sinh, "sinhf({0})", "coshf({0})"),
    "cosh": _real(torch.cosh, "coshf({0})", "sinhf({0})"),
    "tanh": _real(torch.tanh, "fn::squash({0})", "1.f - {y} * {y}"),
    "asinh": _real(torch.asinh, "asinhf({0})", "rsqrtf({0} * {0} + 1.f)"),
    "atanh": _real(torch.atanh, "atanhf({0})", "fn::inverse(1.f - {0} * {0})"),
    "erf": _real(torch.erf, "erff({0})", "1.12837916710f * fn::e_to(-{0} * {0})"),
    "sigmoid": _real(torch.sigmoid, "fn::logistic({0})", "{y} * (1.f - {y})"),
    "softplus": _real(partial(functional.softplus, threshold=40), "fn::softplus({0})", "fn::logistic({0})"),
    "leaky_relu": _real(functional.leaky_relu, f"fn::product({{0}}, {_LEAK})", _LEAK, ""),
    "and": Operation(BITWISE, torch.bitwise_and, "{0} & {1}"),
    "or": Operation(BITWISE, torch.bitwise_or, "{0} | {1}"),
    "xor": Operation(BITWISE, torch.bitwise_xor, "{0} ^ {1}"),
    "not": Operation(BITWISE, torch.bitwise_not, "fn::flipped({0})"),
    "left_shift": Operation(BITWISE, torch.bitwise_left_shift, "fn::left_shift({0}, {1})"),
    "right_shift": Operation(BITWISE, torch.bitwise_right_shift, "fn::right_shift({0}, {1})"),
    "lt": Operation(COMPARISON, torch.lt, "{0} < {1}"),
    "le": Operation(COMPARISON, torch.le, "{0} <= {1}"),
    "gt": Operation(COMPARISON, torch.gt, "{0} > {1}"),
    "ge": Operation(COMPARISON, torch.ge, "{0} >= {1}"),
    "eq": Operation(COMPARISON, torch.eq, "{0} == {1}"),
    "ne": Operation(COMPARISON, torch.ne, "{0} != {1}"),
    "where": Operation(SPECIAL, torch.where, "{0} ? {1} : {2}", ("", "{0} ? 1.f : 0.f", "{0} ? 0.f : 1.f")),
    "detach": Operation(SPECIAL, torch.detach, "{0}"),
}
"""A program also has casts, named by their kinds, and four leaves: "input", "number", "constant" and "read"."""
