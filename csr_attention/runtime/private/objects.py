"""What tensors, modules and process groups do not tell in public."""

import contextlib
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def version_of(tensor: Tensor) -> int | None:
    """The count of writes in place; None for a tensor made in inference mode, which keeps none."""
    try:
        return tensor._version
    except RuntimeError:
        return None


tracked_version: Callable[[Tensor], int] = operator.attrgetter("_version")
"""A quicker `version_of`, for a tensor that is known to keep one."""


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


def wrapper_tensor(cls: type[Tensor], shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a subclass, with a shape but no memory."""
    return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)


def indexing_by_scalars() -> contextlib.AbstractContextManager[Any]:
    """Lets a function under `vmap` index a tensor with its scalar arguments, as FlexAttention's rules do."""
    from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

    return TransformGetItemToIndex()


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


def timeout_of(group: Any) -> Any:
    """How long the group's collectives may take, a `timedelta`."""
    options = getattr(group._get_backend(group._device_types[0]), "options", None)
    return getattr(options, "_timeout", torch.distributed.default_pg_timeout)


def store_of(group: Any) -> Any:
    """The store through which the group's ranks met."""
    return torch.distributed.distributed_c10d._get_process_group_store(group)
