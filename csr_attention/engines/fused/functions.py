"""How a call's functions reach the kernels: their structure as a header, and all else as slots that each run fills."""

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from torch import Tensor

from ...call.core import Call
from ...call.functions import Function, Program
from ...call.functions.emitter import Bounds, Captured, emit, numbers_of, tensors_of
from ...call.functions.ranges import INT_MAX
from ...call.options import FUNCTIONS
from ...runtime.compiler import Header
from ...runtime.recipe import TensorSpec
from ...runtime.structs import Number, float_bits


def functions_of(call: Call) -> Iterator[tuple[str, Function, Program]]:
    """In the order of their slots."""
    for name in FUNCTIONS:
        if (function := call.options.get(name)) is not None:
            yield name, function, function.program


def add_numbers(function: Any, numbers: list[int], facts: list[Hashable]) -> None:
    """What a run is given besides the tensors, and what its recipe depends on. Every call comes here."""
    program, _, given, learnt = function
    facts += program, learnt
    for place, is_integer in numbers_of(program):
        if is_integer:
            numbers.append(given[place])
            facts.append(given[place].bit_length())
        else:
            numbers.append(float_bits(given[place]))


def number_names(call: Call) -> list[str]:
    """For the numbers of `add_numbers`."""
    return [f"{name} {slot}" for name, _, program in functions_of(call) for slot in range(len(numbers_of(program)))]


def slots(call: Call, inputs: Mapping[str, TensorSpec], numbers: Mapping[str, Number]) -> tuple[Any, ...]:
    """The `arguments` of a `Problem`. They end in a spare one, since C++ has no empty arrays."""
    found: list[Any] = []
    for name, _, program in functions_of(call):
        found += [numbers[f"{name} {slot}"] for slot in range(len(numbers_of(program)))]
        for place in tensors_of(program):
            tensor = inputs[f"{name}.{place}"]
            found.append(tensor.address)
            for size, stride in zip(*tensor.layout):
                found += size, stride * tensor.dtype.itemsize
    return (*found, 0)


def headers(call: Call, *, learns: bool) -> dict[str, Header]:
    """By the functions' names. Unless it `learns`, they have no code for the gradients of their tensors."""
    found = {}
    for name, function, program in functions_of(call):
        sizes = dict(zip("bhidj", (*call.query.shape, call.key.shape[2])))
        bounds = Bounds(
            tuple([sizes[index].bit_length() for index in program.signature.indices]),
            tuple([function.numbers[place].bit_length() for place, is_integer in numbers_of(program) if is_integer]),
        )
        tensors = tuple([_captured(function.tensors[place]) for place in tensors_of(program)])
        found[name] = Header(emit(program, tensors, bounds, function.learnt if learns else ()))
    return found


def _captured(tensor: Tensor) -> Captured:
    size = math.prod([max(size, 1) for size in tensor.shape])
    return Captured(tensor.dtype, tensor.dim(), max((size, *[s * tensor.itemsize for s in tensor.stride()])) > INT_MAX)
