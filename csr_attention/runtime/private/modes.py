"""Dispatch modes and tracers: who watches a call, and how to work out of their sight."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes, _get_current_dispatch_mode_stack

_NO_CHANGE = contextlib.nullcontext()
_PROXY, _FAKE = torch._C._TorchDispatchModeKey.PROXY, torch._C._TorchDispatchModeKey.FAKE
_count_modes, _has_function_modes = torch._C._len_torch_dispatch_stack, torch._C._is_torch_function_mode_enabled
is_native_fake: Callable[[Tensor], bool] = getattr(torch._C, "_is_fake_tensor", lambda tensor: False)
"""Newer releases of torch also have fake tensors in C++, whose type is `Tensor`."""


def modes_active() -> bool:
    """Whether a `TorchDispatchMode` watches every operation, as in selective checkpointing.

    Those that run before dispatch are slower to ask about, but always come with a `TorchFunctionMode`.
    """
    return _count_modes() > 0 or (_has_function_modes() and torch._ops._len_torch_dispatch_stack_pre_dispatch() > 0)


def is_traced(tensor: Tensor) -> bool:
    """Whether values must not be read: under `torch.compile` or `make_fx`, or on the meta device."""
    if torch.compiler.is_compiling() or tensor.is_meta or type(tensor) is FakeTensor or is_native_fake(tensor):
        return True
    return modes_active() and _recording_mode() is not None


def is_recording() -> bool:
    """Whether `make_fx`, on which `torch.export` is built, is recording a graph."""
    return modes_active() and _recording_mode() is not None


def is_recorded(tensor: Tensor) -> bool:
    """Whether the graph that is being recorded computes this tensor, rather than holding it as a constant."""
    from torch.fx.experimental.proxy_tensor import has_proxy_slot

    tensor = torch.func.debug_unwrap(tensor)
    is_symbol = type(tensor) not in (Tensor, torch.nn.Parameter) or is_native_fake(tensor)
    return is_symbol or has_proxy_slot(tensor, _recording_mode().tracer)


def _recording_mode() -> Any:
    return torch._C._get_dispatch_mode(_PROXY) or torch._ops._get_dispatch_mode_pre_dispatch(_PROXY)


def unobserved() -> contextlib.AbstractContextManager[Any]:
    """For looking up, checking and planning patterns, which only some calls do, and whose tensors outlast the call.

    The caller's dispatch modes see nothing of the block, and tensors made in it are plain ones, usable after the
    caller's inference mode or `torch.func` level ends.
    """
    is_plain = not (modes_active() or torch.is_inference_mode_enabled() or torch._C._are_functorch_transforms_active())
    return _NO_CHANGE if is_plain else _plain_mode()


@contextlib.contextmanager
def _plain_mode() -> Iterator[None]:
    unrecorded = torch._C.DisableTorchFunction() if is_recording() else _NO_CHANGE  # or `no_grad` enters the graph
    with (
        unrecorded,
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch._C._DisableFuncTorch(),
    ):
        yield


def opaque() -> contextlib.AbstractContextManager[Any]:
    """The caller's dispatch modes see as little of the block as of the inside of one of torch's own kernels."""
    return _disable_current_modes() if modes_active() else _NO_CHANGE


def unseen() -> contextlib.AbstractContextManager[Any]:
    """As `opaque`, but tracers and fake tensors keep their modes, or a graph would take a result for a constant."""
    if torch.compiler.is_compiling() or not modes_active():
        return contextlib.nullcontext()
    return _NO_CHANGE if _recording_mode() or torch._C._get_dispatch_mode(_FAKE) else _disable_current_modes()


@torch._disable_dynamo
def call_uncompiled(function: Any, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def graph_break(reason: str) -> None:
    torch._dynamo.graph_break(reason)


def forbids_graph_breaks() -> bool:
    """Whether `torch.compile` is at work with `fullgraph=True`."""
    return torch.compiler.is_dynamo_compiling() and _wants_one_graph()


def _wants_one_graph() -> bool:
    return torch._dynamo.symbolic_convert.InstructionTranslator.current_tx().one_graph


vars(_wants_one_graph)["_dynamo_marked_constant"] = True  # `assume_constant_result`, which would import the compiler


def count_flops(result: Tensor, formula: Callable[..., int], *args: Any) -> None:
    """Tells each `FlopCounterMode` of `formula(*args)` opaque operations, for every example of `vmap` in `result`."""
    if not modes_active():
        return
    modes: list[Any] = _get_current_dispatch_mode_stack()
    for mode in modes:
        if type(mode).__name__ == "_FlopCounterMode":
            examples = torch.func.debug_unwrap(result).numel() // max(result.numel(), 1)
            for module in set(mode.counter.mod_tracker.parents):
                mode.counter.flop_counts[module]["csr_attention"] += examples * formula(*args)


def assert_when_run(condition: Tensor, message: str) -> None:
    """A check that a compiled or captured graph can hold, since the host does not wait for it."""
    torch._assert_async(condition, message)
