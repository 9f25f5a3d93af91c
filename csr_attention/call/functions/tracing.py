"""Traces a function anew in every call, since a closure's tensors and numbers change while the function stays."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import checks
from .function import Function
from .program import Signature, program_of
from .recorder import Recorder, Value
from .symbols import Symbol
from .tape import Entry, Tape
from .taping import record
from .vocabulary import WORDS

_SPOKEN = {"__getitem__": "indexing by anything but one integer for each dimension", "__get__": "a tensor's attribute"}


def trace(function: Callable[..., Any], signature: Signature, dtype: torch.dtype, device: torch.device) -> Function:
    """`dtype` is the call's working dtype."""
    recorder = Recorder(signature, dtype, device, Symbol)
    try:
        recorder.finish(function(*recorder.inputs()))
    except Exception:  # if it is the function's own fault, real tensors will show that more clearly
        pass
    else:
        return _function_of(recorder, signature)
    return translated(taped(function, signature, dtype, device), dtype, device)


def taped(function: Callable[..., Any], signature: Signature, dtype: torch.dtype, device: torch.device) -> Function:
    """With a tape for its program, which is all that a traced call needs."""
    if not torch.compiler.is_dynamo_compiling():
        _check_arguments(function, signature)
    tape, tensors, numbers = record(function, signature, dtype, device)
    tensors = [t.to(device) if t.requires_grad and t.dim() == 0 and t.is_cpu else t for t in tensors]
    _check_captured(signature, [tensor for tensor in tensors if tensor.dim() or not tensor.is_cpu], device)
    return Function(tape, tuple(tensors), tuple(numbers), _learnt(tensors, range(len(tensors))))


def translated(function: Function, dtype: torch.dtype, device: torch.device) -> Function:
    """With a program for its tape, if the vocabulary has all of that. If not, the tape says what stood in the way."""
    tape, tensors, numbers, learnt = function
    assert isinstance(tape, Tape)
    recorder, names = Recorder(tape.signature, dtype, device, Value), ["its result"]

    def run(entry: Entry) -> Any:
        names.append(entry.name)
        return WORDS[entry.name](recorder, *entry.args, **entry.kwargs)

    try:
        recorder.finish(tape.play(recorder.inputs(), tensors, numbers, run))
    except Exception:
        obstacle = _SPOKEN.get(names[-1], names[-1].strip("_").removeprefix("special_"))
        return function._replace(program=Tape(tape.signature, tape.entries, tape.result, obstacle))
    program, wanted = program_of(tape.signature, tuple(recorder.steps)), {id(tensors[place]) for place in learnt}
    learnt = tuple([place for place in program.learnable if id(recorder.tensors[place]) in wanted])
    return Function(program, tuple(recorder.tensors), tuple(recorder.numbers), learnt)


def renumbered(
    function: Callable[..., Any], signature: Signature, **to_global: Callable[[Any], Any]
) -> Callable[..., Any]:
    """The function for a shard, whose indices count from its own start. `to_global` translates some, by name."""
    if not torch.compiler.is_dynamo_compiling():
        _check_arguments(function, signature)
    return lambda *local: function(
        *[to_global[name](x) if name in to_global else x for name, x in zip(signature.reals + signature.indices, local)]
    )


def _function_of(recorder: Recorder, signature: Signature) -> Function:
    program, tensors = program_of(signature, tuple(recorder.steps)), recorder.tensors
    if not tensors:
        return Function(program, (), tuple(recorder.numbers), ())
    _check_captured(signature, tensors, recorder.device)
    return Function(program, tuple(tensors), tuple(recorder.numbers), _learnt(tensors, program.learnable))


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
