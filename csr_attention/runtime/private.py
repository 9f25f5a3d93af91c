"""Every use of torch's private API, so that a new release of torch is checked in one place."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

_NO_CHANGE = contextlib.nullcontext()


# How PyTorch is running the call


def is_traced(tensor: Tensor) -> bool:
    """Whether values must not be read: under `torch.compile` or `make_fx`, or on the meta device."""
    if torch.compiler.is_compiling() or tensor.is_meta or type(tensor) is FakeTensor:
        return True
    return modes_active() and torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def modes_active() -> bool:
    """Whether a `TorchDispatchMode` watches every operation, as in selective checkpointing."""
    return torch._C._len_torch_dispatch_stack() > 0


def transforms_active() -> bool:
    """Whether the caller is inside a `torch.func` transform or forward-mode AD."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def unobserved() -> contextlib.AbstractContextManager[Any]:
    """For looking up, checking and planning patterns, which only some calls do, and whose tensors outlast the call.

    The caller's dispatch modes see nothing of the block, and tensors made in it are plain ones, usable after the
    caller's inference mode or `torch.func` level ends.
    """
    is_plain = not (modes_active() or torch.is_inference_mode_enabled() or torch._C._are_functorch_transforms_active())
    return _NO_CHANGE if is_plain else _plain_mode()


@contextlib.contextmanager
def _plain_mode() -> Iterator[None]:
    with _disable_current_modes(), torch.inference_mode(False), torch.no_grad(), torch._C._DisableFuncTorch():
        yield


def opaque() -> contextlib.AbstractContextManager[Any]:
    """The caller's dispatch modes see as little of the block as of the inside of one of torch's own kernels."""
    return _disable_current_modes() if modes_active() else _NO_CHANGE


def graph_break(reason: str) -> None:
    torch._dynamo.graph_break(reason)


# Autograd


def apply(function: type[torch.autograd.Function], *args: Any) -> Any:
    """`function.apply(*args)`. With gradients off, the function must be of the kind that has a `setup_context`.

    `Function.apply` inspects the signature of that kind on every call, which costs more than a small kernel. Only
    `torch.func` needs it. To a dispatch mode the forward is as opaque as one of torch's own kernels.
    """
    if transforms_active():
        return _apply_untraced(function, *args)
    args = torch._functorch.utils.unwrap_dead_wrappers(args)
    run = direct_apply(function) if torch.is_grad_enabled() else function.forward
    if not modes_active() or any(isinstance(arg, Tensor) and is_traced(arg) for arg in args):
        return run(*args)
    with _disable_current_modes():
        return run(*args)


def direct_apply(function: type[torch.autograd.Function]) -> Any:
    """`function.apply` without its Python half, for callers that know that no transform is active."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


@torch._disable_dynamo
def _apply_untraced(function: type[torch.autograd.Function], *args: Any) -> Any:
    """Compiled code that meets a transform runs it eagerly, but would start tracing again inside the backend."""
    return function.apply(*args)


# Tensors


def version_of(tensor: Tensor) -> int | None:
    """The count of writes in place; None for a tensor made in inference mode, which keeps none."""
    try:
        return tensor._version
    except RuntimeError:
        return None


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that a view was taken from, or the tensor itself."""
    return tensor if tensor._base is None else tensor._base


def uncoalesced(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The indices and values of a COO tensor as they are stored. Coalescing would trust the indices."""
    return matrix._indices(), matrix._values()


def without_subclasses() -> contextlib.AbstractContextManager[Any]:
    """Torch's functions treat tensor subclasses as plain tensors inside."""
    return torch._C.DisableTorchFunctionSubclass()


no_torch_function: Any = torch._C._disabled_torch_function_impl
"""The `__torch_function__` of a subclass that has only a `__torch_dispatch__`."""


def indexing_by_scalars() -> contextlib.AbstractContextManager[Any]:
    """Lets a function under `vmap` index a tensor with its scalar arguments, as FlexAttention's rules do."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


# CUDA, without the objects that the public functions build


def current_device() -> int:
    return torch._C._cuda_getDevice()


def stream_handle(device_index: int) -> int:
    return torch._C._cuda_getCurrentRawStream(device_index)


def stream_fields(device_index: int) -> tuple[int, int, int]:
    """What `stream_from` needs to name the current stream later."""
    return torch._C._cuda_getCurrentStream(device_index)


def stream_from(fields: tuple[int, int, int]) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream_id=fields[0], device_index=fields[1], device_type=fields[2])


def _public_empty_strided(shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device="cuda")


empty_strided = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", _public_empty_strided)
"""A new tensor on the current device. Inductor's allocator takes half the time of the public one."""


# Modules


script_overload: Any = torch.jit._overload_method
"""Declares one signature of a method to TorchScript, which compiles the method's body for each."""


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling the module runs a hook, its own or one registered for all modules."""
    every = torch.nn.modules.module
    return bool(
        module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
        or every._global_forward_pre_hooks or every._global_forward_hooks
        or every._global_backward_pre_hooks or every._global_backward_hooks
    )  # fmt: skip


def wrapper_tensor(cls: type[Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a subclass, with a shape but no memory."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def assert_when_run(condition: Tensor, message: str) -> None:
    """A check that a compiled or captured graph can hold, since the host does not wait for it."""
    torch._assert_async(condition, message)


def call_unseen(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` out of sight of `torch.compile` and of the caller's dispatch modes.

    `make_fx` and fake tensors keep theirs, since a graph would otherwise take a result for a constant.
    """
    if torch.compiler.is_compiling():
        return _call_untraced(function, *args, **kwargs)
    with unseen():
        return function(*args, **kwargs)


def unseen() -> contextlib.AbstractContextManager[Any]:
    """As `call_unseen`, for a block that `torch.compile` may trace."""
    if torch.compiler.is_compiling() or not modes_active():
        return contextlib.nullcontext()
    keys = torch._C._TorchDispatchModeKey
    is_tracing = any(torch._C._get_dispatch_mode(key) is not None for key in (keys.PROXY, keys.FAKE))
    return _NO_CHANGE if is_tracing else _disable_current_modes()


@torch._disable_dynamo
def _call_untraced(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


# Process groups


def timeout_of(group: Any) -> Any:
    """How long the group's collectives may take, a `timedelta`."""
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", torch.distributed.default_pg_timeout)
