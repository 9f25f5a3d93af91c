"""Repeats a call without options straight from its recipes. On a small problem that nearly halves the step.

The first call with a given signature is checked and gets its engine as usual. Later ones only confirm the signature.
"""

from collections.abc import Hashable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..call.arguments import check_call
from ..call.core import Call, Forward, Operands
from ..call.masks import NO_MASKS
from ..engines.choice import choose
from ..engines.fused import job as fused
from ..engines.staged import engine as staged
from ..pattern import Pattern
from ..pattern.cache import cached_pattern
from ..runtime.launch import stream_handle
from ..runtime.private import transforms_active
from ..runtime.recipe import Recipe
from . import autograd


class _Shortcut(NamedTuple):
    """It is kept on the pattern, so it must not hold the pattern."""

    engine: ModuleType
    scale: float
    forward: Recipe
    numbers: Sequence[int]


def attend(query: Any, key: Any, value: Any, offset: Any, columns: Any, scale: Any, engine: Any) -> Tensor | None:
    """The output, or None if the call must take the full way. The arguments are not yet checked."""
    if torch.compiler.is_compiling() or not (type(query) is type(key) is type(value) is Tensor and query.is_cuda):
        return None
    if type(engine) is not str or engine == staged.NAME or (scale is not None and type(scale) is not float):
        return None
    layouts = None if transforms_active() else _layouts((query, key, value))
    pattern = None if layouts is None else _pattern_of(offset, columns, key)
    if layouts is None or pattern is None:
        return None

    training = torch.is_grad_enabled() and (query.requires_grad or key.requires_grad or value.requires_grad)
    autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
    stream = stream_handle(query.device)
    shortcut = pattern.store.recent(
        (engine, scale, training, autocast, stream, *layouts),
        lambda: _find((query, key, value), offset, columns, scale, engine, training),
    )
    if shortcut is None:
        return None
    if training:
        return _apply(shortcut, pattern, stream, query, key, value)
    return shortcut.forward.run((query, key, value, *fused.NO_OPTIONS), shortcut.numbers, stream)[0]


def _pattern_of(offset: Any, columns: Any, key: Tensor) -> Pattern | None:
    if columns is None:
        return offset if isinstance(offset, Pattern) and offset.is_checked else None
    if type(offset) is type(columns) is Tensor and key.dim() == 4 and _layouts((offset, columns)):
        return cached_pattern(offset, columns, key.shape[2])
    return None


def _layouts(tensors: Sequence[Tensor]) -> list[Hashable] | None:
    """All that the checks and the recipes depend on. None if a tensor is sparse, nested or has no memory."""
    try:
        return [(t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % fused.VECTOR_BYTES) for t in tensors]
    except RuntimeError:
        return None


def _find(
    given: tuple[Tensor, Tensor, Tensor], offset: Any, columns: Any, scale: float | None, name: str, training: bool
) -> _Shortcut | None:
    """None unless a fused engine reads the given tensors as they are, with no cast, broadcast or copy."""
    call = check_call(*given, offset, columns, scale=scale)
    engine = choose(call, name)
    if engine is staged or not _read_as_they_are(given, call.operands):
        return None
    run = fused.prepare(call, (), engine.forward_launches(call, training=training))
    return _Shortcut(engine, call.scale, run.recipe, run.numbers)


def _read_as_they_are(given: Sequence[Tensor | None], used: Sequence[Tensor | None]) -> bool:
    return all(fused.vectorised(theirs) is ours for ours, theirs in zip(given, used))


class _Repeated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shortcut: _Shortcut, pattern: Pattern, stream: int, *operands: Tensor) -> Tensor:
        results = shortcut.forward.run((*operands, *fused.NO_OPTIONS), shortcut.numbers, stream)
        ctx.shortcut, ctx.pattern = shortcut, pattern
        ctx.save_for_backward(*operands, *results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> Any:
        shortcut, pattern, tensors = ctx.shortcut, ctx.pattern, (*ctx.saved_tensors, grad_out)
        operands, saved = tensors[:3], Forward(*tensors[3:-1])
        more, add_launches = (*saved, grad_out, None), shortcut.engine.backward_launches()

        def call() -> Call:
            return Call(Operands(*operands), pattern, NO_MASKS, shortcut.scale)

        def find_recipe() -> Recipe | None:
            rows = (*operands, saved.out, saved.residual, grad_out)  # a hook may have moved the saved ones
            return fused.prepare(call(), more, add_launches).recipe if _read_as_they_are(rows, rows) else None

        layouts, stream = None if torch.is_grad_enabled() else _layouts(tensors), stream_handle(grad_out.device)
        recipe = None if layouts is None else pattern.store.recent((add_launches, stream, *layouts), find_recipe)
        if recipe is None:
            return None, None, None, *autograd.backward(shortcut.engine, call(), saved, grad_out, None)[:3]
        gradients = recipe.run((*operands, *fused.NO_OPTIONS, *more), shortcut.numbers, stream)
        return None, None, None, *map(fused.fitted, gradients, operands)


_apply = super(torch.autograd.Function, _Repeated).apply  # type: ignore[misc]  # see `functions.apply`
