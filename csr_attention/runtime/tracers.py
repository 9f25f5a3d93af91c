"""What tracers and `vmap` may do with work that reads values, and the refusals of what they would get wrong."""

import numbers
import os
from collections.abc import Callable
from types import EllipsisType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import private

_CONSTANTS: Any = (
    *(numbers.Number, str, slice, range, type, NoneType, EllipsisType, os.PathLike),
    *(np.ndarray, torch.device, torch.dtype),
)


def refuse_jit_trace() -> None:
    if torch.jit.is_tracing():
        raise RuntimeError(
            "torch.jit.trace cannot record csr_attention, whose work depends on a pattern's values; "
            "use torch.export or torch.compile"
        )


def refuse_recording_backward() -> None:
    """For a backward that a forward outside any trace has set up."""
    if private.is_recording():
        raise RuntimeError(
            "the backward of csr_attention cannot be traced apart from its forward; call both in the traced function"
        )


def readable(name: str, indices: Tensor) -> Tensor:
    """The plain tensor whose values a pattern may be made of."""
    refuse_jit_trace()
    indices = private.same_for_all_examples(name, indices)
    if _hides_from_kernels(indices) and _hides_from_kernels(indices := indices.clone()):
        raise TypeError(f"{name} is a {type(indices).__name__}, which kernels cannot read; pass the tensor inside it")
    return indices


def _hides_from_kernels(tensor: Tensor) -> bool:
    """A subclass that wraps other tensors has no address. The copy of some, such as a collective's result, is plain."""
    if type(tensor) is Tensor or not tensor.is_cuda or private.is_traced(tensor):
        return False
    return tensor.numel() > 0 and tensor.data_ptr() == tensor.storage_offset() * tensor.itemsize


def call_on_indices(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls a function that reads indices, out of sight of `torch.compile` and of the caller's dispatch modes.

    A recorded graph holds its result as a constant, so there its arguments must be constants too.
    """
    if torch.compiler.is_dynamo_compiling():
        return private.call_uncompiled(function, *args, **kwargs)
    refuse_jit_trace()
    name, arguments = function.__name__.strip("_"), (*args, *kwargs.values())
    if private.transforms_active():
        for tensor in filter(torch.is_tensor, arguments):
            private.same_for_all_examples(f"an argument of {name}", tensor)
    if not private.is_recording():
        with private.unseen(), private.listing_through_wrappers():
            return function(*args, **kwargs)
    if not _is_constant(arguments):
        raise RuntimeError(
            f"{name} cannot be traced, since it reads values that the graph may compute; build the pattern outside "
            "the traced function, or inside it by Pattern(offset, columns), patterns.top_k or check=False"
        )
    with private.opaque():
        return function(*args, **kwargs)


def _is_constant(value: Any) -> bool:
    """A function is not, as it may have captured anything."""
    if isinstance(value, (list, tuple)):
        return all(map(_is_constant, value))
    if isinstance(value, Tensor):
        return not private.is_recorded(value)
    if getattr(value, "is_checked", None) is True:  # a pattern, and not its class
        return _is_constant(value.storage.offset)
    return isinstance(value, _CONSTANTS)
