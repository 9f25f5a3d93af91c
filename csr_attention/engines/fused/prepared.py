"""A direction of a fused engine that is ready to run, and the short way from a forward to its backward."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...call.core import Gradients
from ...call.layouts import VECTOR_BYTES, empty_rows, is_shared
from ...pattern import Pattern
from ...runtime.captures import is_capturing
from ...runtime.private import is_deterministic, stream_handle
from ...runtime.recipe import Routine
from . import copies


class Prepared(NamedTuple):
    """A forward or a backward for one pattern, stream and layout of the tensors."""

    routine: Routine
    copied: dict[int, Tensor]  # by place, the inputs that kernels do not read where they lie: their copies' layouts
    indices: int  # how many of the pattern's it takes after its inputs; with any, it serves all patterns that are alike
    fits: bool  # whether the gradients come in their operands' shapes and dtypes
    backwards: dict[Hashable, "Prepared"]  # those that have followed this forward, by `_placing`

    def run(self, values: list[int], inputs: list[Tensor]) -> list[Tensor]:
        """`values` are the job's numbers, and the addresses of the `inputs` and the indices. Both lists are changed."""
        if self.copied:
            first = len(values) - len(inputs) - self.indices
            for place, layout in self.copied.items():
                inputs[place] = copies.made(inputs[place], layout)
                values[first + place] = inputs[place].data_ptr()
        return self.routine.run(values)


class Shortcut(NamedTuple):
    """A `Sequel`. Python is slow on autograd's own thread, so a forward leaves it little more than a lookup."""

    backwards: dict[Hashable, Prepared]
    numbers: list[int]
    pattern: Pattern

    def backward(self, saved: Sequence[Tensor], grad_out: Tensor) -> Gradients | None:
        if is_capturing(stream := stream_handle(grad_out.get_device())):
            return None
        inputs, values = [*saved, grad_out], [*self.numbers]
        prepared = self.backwards.get(_placing(inputs, values, stream))
        if prepared is None and not (copies.is_aligned(grad_out) or is_shared(grad_out)):
            # It needs a copy anyway, as a sum's does, and one like the output fits what the forward prepared.
            inputs[-1] = empty_rows(saved[0], grad_out.shape, grad_out.dtype).copy_(grad_out)
            prepared = self.backwards.get(_placing(inputs, values := [*self.numbers], stream))
        if prepared is None or not prepared.fits:
            return None
        self.pattern.store  # noqa: B018  # which refuses indices that were changed in place
        return prepared.run(values, inputs)

    def remember(self, prepared: Prepared, inputs: Sequence[Tensor]) -> None:
        if not is_capturing(stream := stream_handle(inputs[0].get_device())):
            self.backwards[_placing(inputs, [], stream)] = prepared


def _placing(inputs: Sequence[Tensor], values: list[int], stream: int) -> Hashable:
    """All that can differ between the backwards of one forward. The inputs' addresses are added to `values`."""
    facts: list[Any] = [stream, is_deterministic(), inputs[1].data_ptr() == inputs[2].data_ptr()]
    for tensor in inputs:
        values.append(address := tensor.data_ptr())
        facts += tensor.stride(), address % VECTOR_BYTES
    return tuple(facts)
