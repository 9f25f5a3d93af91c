"""Traces a function anew in every call, since a closure's tensors and numbers change while the function stays."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import checks
from .function import Function
from .operations import FLOAT
from .program import Signature, program_of
from .recorder import Recorder, Value
from .symbols import Symbol
from .tape import Entry, Tape, record
from .vocabulary import WORDS


def trace(function: Callable[..., Any], signature: Signature, dtype: torch.dtype, device: torch.device) -> Function:
    """`dtype` is the call's working dtype."""
    recorder = Recorder(signature, dtype, device, Symbol)
    try:
        recorder.apply(FLOAT, function(*recorder.inputs))
    except Exception:  # if it is the function's own fault, real tensors will show that more clearly
        pass
    else:
        return _function_of(recorder, signature)
    _check_arguments(function, signature)
    tape, tensors = record(function, signature, dtype, device)
    recorder = Recorder(signature, dtype, device, Value)
    if _translate(tape, tensors, recorder):
        return _function_of(recorder, signature)
    _check_captured(signature, [tensor for tensor in tensors if tensor.dim() or not tensor.is_cpu], device)
    return Function(tape, tuple(tensors), (), _learnt(tensors, range(len(tensors))))


def _function_of(recorder: Recorder, signature: Signature) -> Function:
    program, tensors = program_of(signature, tuple(recorder.steps)), recorder.tensors
    _check_captured(signature, tensors, recorder.device)
    return Function(program, tuple(tensors), tuple(recorder.numbers), _learnt(tensors, program.learnable))


def _translate(tape: Tape, tensors: Sequence[Tensor], recorder: Recorder) -> bool:
    """Whether the vocabulary has all of the tape. If not, the tape is told what stood in the way."""

    def run(entry: Entry) -> Any:
        tape.obstacle = _SPOKEN.get(entry.name, entry.name.strip("_").removeprefix("special_"))
        return WORDS[entry.name](recorder, *entry.args, **entry.kwargs)

    try:
        recorder.apply(FLOAT, tape.play(recorder.inputs, tensors, run))
    except Exception:
        return False
    return True


_SPOKEN = {"__getitem__": "indexing by anything but one integer for each dimension", "__get__": "a tensor's attribute"}


def _learnt(tensors: Sequence[Tensor], places: Sequence[int]) -> tuple[int, ...]:
    return tuple([place for place in places if tensors[place].requires_grad]) if torch.is_grad_enabled() else ()


def _check_captured(signature: Signature, tensors: Sequence[Tensor], device: torch.device) -> None:
    for tensor in tensors:
        if tensor.device != device or tensor.layout != torch.strided or tensor.is_nested:
            checks.check_tensor(f"a tensor that {signature.name} captures", tensor, device)


def _check_arguments(function: Callable[..., Any], signature: Signature) -> None:
    try:
        inspect.signature(function).bind(*signature.arguments)
    except TypeError as error:
        raise TypeError(f"{signature.name} must take ({', '.join(signature.arguments)}): {error}") from None
    except ValueError:  # a builtin does not tell
        pass
