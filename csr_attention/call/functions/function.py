"""A traced function, and its evaluation in plain PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.private import transforms_active
from ...runtime.private.reentry import allowing_vmap
from . import reads
from .operations import BOOL, FLOAT, INT, KINDS, OPERATIONS
from .program import Program
from .tape import Tape, run_in_torch

Reader = Callable[[int, Sequence[Tensor]], Tensor]
"""Reads the tensor in some place at some indices."""


class Function(NamedTuple):
    """What engines get for `score_mod` and `product_mod`."""

    program: Program | Tape  # a tape only in a traced call, or with the option "uncompiled_function"
    tensors: tuple[Tensor, ...]  # those that it captured, as they are, with any dtype and strides
    numbers: tuple[Any, ...]
    learnt: tuple[int, ...]  # the places of the tensors that need gradients

    def with_tensors(self, tensors: Sequence[Any]) -> "Function":
        return Function(self.program, tuple(tensors), self.numbers, self.learnt)

    def evaluate(self, inputs: Sequence[Tensor], visible: Tensor | None = None, read: Reader | None = None) -> Tensor:
        """On arguments that broadcast, with floats in the working dtype and int64 indices; differentiably.

        Outside `visible` the result means nothing, and no gradient comes from there, not even NaN.
        """
        reals = len(self.program.signature.reals)
        inputs = [_guarded(x, visible) if place < reals else x for place, x in enumerate(inputs)]
        if isinstance(self.program, Tape):
            result, unused = self._play(self.program, inputs, visible), inputs[:reals]
        else:
            result = self._run(self.program, inputs, visible, read or self.read)
            active = [self.program.nodes[number].detail for number in self.program.active]
            unused = [x for name, x in zip(self.program.signature.reals, inputs) if name not in active]
        for x in unused:  # which gets a gradient of zero, rather than none
            if x.dim():
                result = torch.where(x.new_ones((), dtype=torch.bool), result, x)
        return result.expand(torch.broadcast_tensors(*inputs)[0].shape)

    def read(self, place: int, indices: Sequence[Tensor]) -> Tensor:
        """Its gradient is summed in at least float32."""
        tensor = self.tensors[place]
        return reads.read(tensor.float() if place in self.learnt and tensor.itemsize < 4 else tensor, indices)

    def _run(self, program: Program, inputs: Sequence[Tensor], visible: Tensor | None, read: Reader) -> Tensor:
        dtypes = {BOOL: torch.bool, INT: torch.int64, FLOAT: inputs[0].dtype}
        last_use = {arg: number for number, node in enumerate(program.nodes) for arg in node.args}
        values: list[Any] = []
        for number, (op, args, detail, kind) in enumerate(program.nodes):
            operands = [values[arg] for arg in args]
            if op == "input":
                value = inputs[program.signature.arguments.index(detail)]
            elif op in ("number", "constant"):
                fill = detail if op == "constant" else self.numbers[detail]
                value = torch.full((), fill, dtype=dtypes[kind], device=inputs[0].device)
            elif op == "read":
                value = _guarded(read(detail, operands).to(dtypes[kind]), visible)
            elif op in KINDS:
                value = operands[0].to(dtypes[kind])
            elif op == "leaky_relu":  # which takes only a Python number
                value = OPERATIONS[op].run(operands[0], self.numbers[program.nodes[args[1]].detail])
            else:
                value = OPERATIONS[op].run(*operands)
            values.append(value)
            for arg in args:
                values[arg] = None if last_use[arg] == number else values[arg]
        return values[-1]

    def _play(self, tape: Tape, inputs: Sequence[Tensor], visible: Tensor | None) -> Tensor:
        """Hidden cells are given a visible one's arguments, at which the function's derivatives are sound."""
        *inputs, seen = torch.broadcast_tensors(*inputs, inputs[0].new_ones(()) if visible is None else visible)
        flat, like = [x.flatten() for x in inputs], inputs[0]
        if like.numel() == 0:
            return like
        if visible is not None:
            stand_in = seen.flatten().byte().argmax()[None]
            flat = [torch.where(seen.flatten(), x, x.index_select(0, stand_in)) for x in flat]
        tensors = [
            _guarded(t.to(like.dtype), None if visible is None else seen.any()) if t.is_floating_point() else t
            for t in (tensor.to(like.device) for tensor in self.tensors)
        ]

        def one(*scalars: Tensor) -> Tensor:
            result = tape.play(scalars, tensors, self.numbers, run_in_torch)
            return torch.as_tensor(result, device=like.device).reshape(())

        with torch.autocast(like.device.type, enabled=False), allowing_vmap():
            return torch.vmap(one)(*flat).to(like.dtype).view(like.shape)


def _guarded(x: Tensor, visible: Tensor | None) -> Tensor:
    may_need_gradient = x.requires_grad or (transforms_active() and x.is_floating_point())
    return torch.where(visible, x, x.detach()) if visible is not None and may_need_gradient else x
