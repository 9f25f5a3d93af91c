"""What `FlopCounterMode` is told of the operators: the same as of eager calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ...call.options import PER_ENTRY
from ...engines.flops import BACKWARD, product_flops
from ...runtime.private import is_traced
from . import attention, stages  # noqa: F401 (they define the operators)
from .setting import Setting

_operators = torch.ops.csr_attention


def _product(first: Tensor, dim: int, arguments: Sequence[Any]) -> int:
    """Where the pattern has no values, its padding counts too."""
    setting = Setting(*arguments)
    if is_traced(first):
        return 2 * dim * first.shape[0] * first.shape[1] * setting.sizes[1]
    return product_flops(setting.pattern(), first.shape, dim)


@register_flop_formula(_operators.attention, get_raw=True)
def _attention(engine: str, training: bool, query: Tensor, key: Tensor, value: Tensor, *rest: Any, **_: Any) -> int:
    return _product(query, query.shape[3] + value.shape[3], rest[len(PER_ENTRY) :])


@register_flop_formula(_operators.attention_backward, get_raw=True)
def _attention_backward(*arguments: Any, **_: Any) -> int:
    query, _key, value, *rest = arguments[7:]
    return BACKWARD * _product(query, query.shape[3] + value.shape[3], rest[len(PER_ENTRY) :])


@register_flop_formula(_operators.stage, get_raw=True)
def _stage(name: str, first: Tensor, second: Tensor | None, *rest: Any, **_: Any) -> int:
    return 0 if second is None else _product(first, second.shape[3], rest[len(stages.SCORE_OPERANDS) :])


@register_flop_formula(_operators.stage_backward, get_raw=True)
def _stage_backward(needed: list[bool], grad: Tensor, *rest: Any, **_: Any) -> int:
    return sum(needed[:2]) * _stage(*rest)
