"""Autograd functions, `torch.func`, forward-mode AD and batched gradients."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from .modes import call_uncompiled, is_traced, modes_active

Function = TypeVar("Function", bound=Callable[..., Any])

_functorch = torch._C._functorch


def transforms_active() -> bool:
    """Whether the caller is inside a `torch.func` transform or forward-mode AD."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def differentiating() -> bool:
    """Whether one of the active transforms takes a derivative."""
    kinds = {interpreter.key() for interpreter in _functorch.get_interpreter_stack() or ()}
    return forward_ad._current_level >= 0 or _functorch.TransformType.Grad in kinds


def is_transformed(grad: Tensor, other: Tensor | None) -> bool:
    """Whether a backward runs inside a transform, or on the batches that `is_grads_batched` and `vectorize` make."""
    is_batch = _functorch.is_legacy_batchedtensor
    return transforms_active() or is_batch(grad) or (other is not None and is_batch(other))


def is_plain_backward(grad: Tensor) -> bool:
    """Whether nothing differentiates, batches or watches the backward that was given `grad`."""
    return not (torch.is_grad_enabled() or is_transformed(grad, None) or modes_active())


def varies_in_innermost_vmap(tensor: Tensor) -> bool:
    """Whether the innermost transform is a `vmap` over this tensor."""
    return _functorch.is_batchedtensor(tensor) and _functorch.maybe_get_level(tensor) == _functorch.current_level()


def same_for_all_examples(name: str, indices: Tensor) -> Tensor:
    """The plain tensor inside the wrappers of `torch.func`, for indices that a pattern is made of."""
    while _functorch.is_functorch_wrapped_tensor(indices):
        if _functorch.is_batchedtensor(indices):
            raise ValueError(
                f"{name} varies along the dimension of vmap, but all examples must share a pattern; give them a "
                "key_padding_mask or attn_mask each, or leave vmap out and join their patterns by patterns.stack_batch"
            )
        if _functorch.is_functionaltensor(indices):
            torch._sync(indices)  # or writes through its views would be missing
        indices = _functorch.get_unwrapped(indices)
    return indices


def listing_through_wrappers() -> contextlib.AbstractContextManager[Any]:
    """Lets `tolist` read indices inside `torch.func`, which some releases of torch refuse and others get wrong."""
    return _Listing() if transforms_active() else contextlib.nullcontext()


class _Listing(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not Tensor.tolist:
            return function(*args, **kwargs or {})
        indices = same_for_all_examples("a tensor that the pattern depends on", *args)
        with torch._C._DisableFuncTorch():
            return indices.tolist()


def batchable(function: Function) -> Function:
    """Runs under `torch.vmap` when given a batch of `is_grads_batched`, whose older vmap knows few rules."""

    def examples_of(arg: Any, level: int) -> Tensor | None:
        if not isinstance(arg, Tensor):
            return None
        examples = torch._remove_batch_dim(arg, level, 0, 0)
        return examples if len(examples) else None  # empty if it has no such level

    def on_batch(batch: Tensor, args: Sequence[Any]) -> Any:
        level = next(level for level in range(1, 64) if examples_of(batch, level) is not None)
        batches = {place: found for place, arg in enumerate(args) if (found := examples_of(arg, level)) is not None}
        results = torch.vmap(lambda own: run(*(own.get(place, arg) for place, arg in enumerate(args))))(batches)
        return torch.utils._pytree.tree_map(lambda each: torch._add_batch_dim(each.contiguous(), 0, level), results)

    @functools.wraps(function)
    def run(*args: Any) -> Any:
        for arg in args:
            if isinstance(arg, Tensor) and _functorch.is_legacy_batchedtensor(arg):
                return on_batch(arg, args)
        return function(*args)

    return cast(Function, run)


@batchable
def apply(function: type[torch.autograd.Function], *args: Any) -> Any:
    """`function.apply(*args)`. With gradients off, the function must be of the kind that has a `setup_context`.

    `Function.apply` inspects the signature of that kind on every call, which costs more than a small kernel. Only
    `torch.func` needs it. To a dispatch mode the forward is as opaque as one of torch's own kernels.
    """
    if modes_active() and not any(isinstance(arg, Tensor) and is_traced(arg) for arg in args):
        with _disable_current_modes():
            return apply(function, *args)
    if transforms_active():
        return call_uncompiled(function.apply, *args)  # or compiled code would start tracing again inside the backend
    args = torch._functorch.utils.unwrap_dead_wrappers(args)
    return (direct_apply(function) if torch.is_grad_enabled() else function.forward)(*args)


def direct_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply` without its Python half, for callers that know that no transform is active."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


@contextlib.contextmanager
def saved_primals(ctx: Any) -> Iterator[list[Tensor]]:
    """For the body of a function's `jvp`, which an outer `jvp` would otherwise take for a constant."""
    with forward_ad._set_fwd_grad_enabled(True):
        yield [forward_ad.unpack_dual(tensor).primal for tensor in ctx.saved_tensors]
