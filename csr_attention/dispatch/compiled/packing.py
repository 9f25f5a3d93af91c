"""Functions, projections and sinks as an operator's arguments: a text, and the tensors and numbers that it names."""

import ast
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...call.functions import SIGNATURES, Function, tape_of, translated
from ...call.functions.program import PROGRAMS_KEPT
from ...call.options import DIFFERENTIABLE, PER_ENTRY, TWINS, is_twin, with_obstacle
from ...call.projection import EdgeProjection

PACKED = tuple(name for name in DIFFERENTIABLE if name not in PER_ENTRY)
INTEGER, REAL, VARYING = range(3)
"""How a number travels. A float that changes becomes a tensor, or each of its values would need a graph."""


def pack(options: Mapping[str, Any]) -> tuple[Any, ...]:
    """Nothing if there is nothing to pack. Each line of the text is an option's name, its tensors, and any details."""
    lines: list[Any] = []
    tensors: list[Tensor] = []
    integers: list[Any] = []
    reals: list[Any] = []
    for name in PACKED:
        if name not in options or is_twin(name, options):
            continue
        value, details = options[name], None
        own = [value] if isinstance(value, Tensor) else [*value.tensors]
        count = len(own)
        if isinstance(value, Function):
            kinds = [_kind_of(number) for number in value.numbers]
            for number, kind in zip(value.numbers, kinds):
                if kind == VARYING:
                    own.append(torch.ones((), dtype=torch.float64, device="cpu") * number)
                else:
                    (reals if kind == REAL else integers).append(number)
            details = options[name].program.as_text(), kinds, value.learnt
        lines.append((name, count, details))
        tensors.extend(own)
    twins = [name for name in TWINS if is_twin(name, options)]
    return (repr((lines, twins)), tensors or None, integers or None, reals or None) if lines or twins else ()


def _kind_of(number: Any) -> int:
    from torch.fx.experimental.symbolic_shapes import has_static_value  # which is slow to import

    if not isinstance(number, (float, torch.SymFloat)):
        return INTEGER
    return REAL if has_static_value(number) else VARYING


def per_entry_operands(names: Sequence[str], options: Mapping[str, Any]) -> list[Tensor | None]:
    return [None if is_twin(name, options) else options.get(name) for name in names]


def unpacked(
    options: dict[str, Any],
    text: str,
    tensors: Sequence[Tensor],
    integers: Sequence[int],
    reals: Sequence[float],
    dtype: torch.dtype,
    device: torch.device,
) -> dict[str, Any]:
    """`options`, and those that were packed. `dtype` is the call's working dtype."""
    (lines, twins), remaining = _parsed(text), iter(tensors)
    numbers: Any = iter(integers), iter(reals), map(float, remaining)
    for name, count, details in lines:
        own = [next(remaining) for _ in range(count)]
        if name in SIGNATURES:
            tape, kinds, learnt = details
            given = tuple([next(numbers[kind]) for kind in kinds])
            options[name] = translated(Function(tape_of(SIGNATURES[name], tape), (*own,), given, learnt), dtype, device)
        else:
            options[name] = own[0] if count == 1 else EdgeProjection(*own)
    options.update({name: options[TWINS[name]] for name in twins})
    return with_obstacle(options)


_parsed = functools.lru_cache(maxsize=PROGRAMS_KEPT)(ast.literal_eval)
