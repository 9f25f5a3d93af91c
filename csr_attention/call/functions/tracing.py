"""Traces a function in each call, unless it is sure to give the same steps: a closure's values change under it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.cache import Cache
from .. import checks
from .closures import Watch, captures_of
from .function import Function
from .program import PROGRAMS_KEPT, Program, Signature, program_of
from .recorder import Recorder, Value
from .symbols import Symbol
from .tape import Entry, Tape
from .taping import record
from .vocabulary import WORDS

_SPOKEN = {"__getitem__": "indexing by anything but one integer for each dimension", "__get__": "a tensor's attribute"}


class _Known(NamedTuple):
    """A `Function` without its tensors."""

    program: Program
    places: Sequence[int]  # of its tensors among those of `captures_of`
    numbers: tuple[Any, ...]


_SEEN, _UNSURE = "seen once", "must be traced"
_known: Cache[_Known | str] = Cache(PROGRAMS_KEPT)


def trace(function: Callable[..., Any], signature: Signature, dtype: torch.dtype, device: torch.device) -> Function:
    """`dtype` is the call's working dtype."""
    if (captures := captures_of(function)) is None:
        return _traced(function, signature, dtype, device)
    key, captured = (captures[0], signature.name, dtype, device), captures[1]
    known = _known.find(key)
    if isinstance(known, _Known):
        tensors = tuple([captured[place] for place in known.places])
        return Function(known.program, tensors, known.numbers, _learnt(tensors, known.program.learnable))
    traced = _traced(function, signature, dtype, device)
    if known is not _UNSURE:  # numbers that change in every call are not worth a watched run
        _known.put(key, _SEEN if known is None else _watched(function, captured, signature, dtype, device))
    return traced


def _watched(
    function: Callable[..., Any],
    captured: Sequence[Tensor],
    signature: Signature,
    dtype: torch.dtype,
    device: torch.device,
) -> _Known | str:
    recorder, places = Recorder(signature, dtype, device, Symbol), {id(t): place for place, t in enumerate(captured)}
    try:
        with Watch() as watch:
            recorder.finish(function(*recorder.inputs()))
    except Exception:
        return _UNSURE
    is_apart = len(places) == len(captured) and all(tensor.device == device for tensor in captured)
    if watch.is_disturbed or not is_apart:
        return _UNSURE
    program = program_of(signature, tuple(recorder.steps))
    return _Known(program, [places[id(tensor)] for tensor in recorder.tensors], tuple(recorder.numbers))


def _traced(function: Callable[..., Any], signature: Signature, dtype: torch.dtype, device: torch.device) -> Function:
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
