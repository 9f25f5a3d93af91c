"""Collects a function's steps, and apart from them its tensors and numbers. Every call does so, so it does little."""

import itertools
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.private import is_traced
from .operations import BOOL, FLOAT, INT
from .program import SIGNATURES, Signature, Step, kind_of

KIND_OF_DTYPE = {
    **dict.fromkeys((torch.float16, torch.bfloat16, torch.float32, torch.float64), FLOAT),
    **dict.fromkeys((torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64), INT),
    torch.bool: BOOL,
}
_LARGEST = {torch.float32: torch.finfo(torch.float32).max, torch.float64: torch.finfo(torch.float64).max}
_LARGEST_FLOAT32 = _LARGEST[torch.float32]
_KIND_OF_NUMBER = {int: INT, float: FLOAT}
_INPUTS: dict[str, list[Step]] = {
    each.name: [("input", (), name, FLOAT if name in each.reals else INT) for name in each.arguments]
    for each in SIGNATURES.values()
}


class Unsupported(Exception):
    """The function does something that no program can."""


class Constant(NamedTuple):
    """A number that is part of an operation's definition, and so is compiled in."""

    value: float


class Value:
    """A scalar that is known only by the step that computes it."""

    __slots__ = ("number", "recorder")

    def __init__(self, recorder: "Recorder", number: int) -> None:
        self.recorder, self.number = recorder, number

    @property
    def device(self) -> torch.device:
        return self.recorder.device


class Slice:
    """A tensor with only its first indices, as in `table[h][i]`."""

    def __init__(self, recorder: "Recorder", tensor: Tensor, indices: Sequence[Any]) -> None:
        self.recorder, self.tensor, self.indices = recorder, tensor, indices

    def __getitem__(self, index: Any) -> Any:
        return self.recorder.read(self.tensor, [*self.indices, *(index if isinstance(index, tuple) else [index])])

    def _refuse(self, *_: Any) -> Any:
        raise Unsupported

    __iter__ = __bool__ = __eq__ = __ne__ = _refuse


class Recorder:
    def __init__(self, signature: Signature, dtype: torch.dtype, device: torch.device, wrap: type[Value]) -> None:
        self.name, self.dtype, self.device, self._wrap = signature.name, dtype, device, wrap
        self.steps = [*_INPUTS[signature.name]]
        self.tensors: list[Tensor] = []
        self.numbers: list[Any] = []

    def inputs(self) -> list[Value]:
        """They are not kept, since a cycle would hold the captured tensors until the garbage collector next ran."""
        return [*map(self._wrap, itertools.repeat(self), range(len(self.steps)))]

    def apply(self, op: str, *operands: Any) -> Any:
        steps, args = self.steps, self._numbers_of(operands)
        steps.append((op, args, None, None))
        return self._wrap(self, len(steps) - 1)

    def finish(self, result: Any) -> None:
        self.steps.append((FLOAT, self._numbers_of((result,)), None, None))

    def read(self, tensor: Any, index: Any) -> Any:
        if type(tensor) is Slice:
            return tensor[index]
        indices = index if isinstance(index, (tuple, list)) else (index,)
        if not isinstance(tensor, Tensor) or len(indices) > (rank := tensor.dim()):
            raise Unsupported
        if len(indices) < rank:
            return Slice(self, tensor, indices)
        return self._wrap(self, self._read(tensor, self._numbers_of(indices)))

    def kind(self, operand: Any) -> str:
        """Worked out only for the few functions that ask."""
        if isinstance(operand, Tensor):
            return KIND_OF_DTYPE[operand.dtype]
        kinds: list[str] = []
        for op, args, _, kind in self.steps[: self._number_of(operand) + 1]:
            kinds.append(kind or kind_of(op, [kinds[arg] for arg in args]))
        return kinds[-1]

    def _add(self, step: Step) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def _numbers_of(self, operands: Sequence[Any]) -> tuple[int, ...]:
        """The two usual kinds of operand cost no further call."""
        found: tuple[int, ...] = ()
        for each in operands:
            kind = type(each)
            if kind is self._wrap and each.recorder is self:
                found += (each.number,)
            elif kind in _KIND_OF_NUMBER and -_LARGEST_FLOAT32 < each < _LARGEST_FLOAT32:
                found += (len(self.steps),)
                self.steps.append(("number", (), len(self.numbers), _KIND_OF_NUMBER[kind]))
                self.numbers.append(each)
            else:
                found += (self._number_of(each),)
        return found

    def _number_of(self, operand: Any) -> int:
        if isinstance(operand, Value):
            if operand.recorder is not self:
                raise TypeError(f"{self.name} uses a value that it kept from an earlier call; it must keep none")
            return operand.number
        if isinstance(operand, (float, torch.SymFloat)):
            if operand > _LARGEST[self.dtype] or operand < -_LARGEST[self.dtype]:
                return self._add(("constant", (), math.inf if operand > 0 else -math.inf, FLOAT))
            return self._argument(operand, FLOAT)
        if isinstance(operand, bool):
            return self._add((BOOL, (self._argument(int(operand), INT),), None, None))
        if isinstance(operand, (int, torch.SymInt)):
            return self._argument(operand, INT)
        if isinstance(operand, Constant):
            return self._add(("constant", (), operand.value, INT if isinstance(operand.value, int) else FLOAT))
        if isinstance(operand, Tensor) and operand.numel() == 1:
            return self._scalar(operand)
        if isinstance(operand, numbers.Real):
            return self._number_of(int(operand) if isinstance(operand, numbers.Integral) else float(operand))
        raise Unsupported

    def _argument(self, number: Any, kind: str) -> int:
        self.numbers.append(number)
        return self._add(("number", (), len(self.numbers) - 1, kind))

    def _scalar(self, tensor: Tensor) -> int:
        """As in torch, a scalar on the CPU goes with any device."""
        if tensor.is_cpu and self.device.type != "cpu" and tensor.dim() == 0:
            if not (tensor.requires_grad or is_traced(tensor)):
                return self._number_of(tensor.item())
            tensor = tensor.to(self.device)
        return self._read(tensor, ())

    def _read(self, tensor: Tensor, indices: tuple[int, ...]) -> int:
        if (kind := KIND_OF_DTYPE.get(tensor.dtype)) is None:
            raise Unsupported
        return self._add(("read", indices, place_in(self.tensors, tensor), kind))


def place_in(tensors: list[Tensor], tensor: Tensor) -> int:
    """It is added if it is new."""
    for place, known in enumerate(tensors):
        if known is tensor:
            return place
    tensors.append(tensor)
    return len(tensors) - 1
