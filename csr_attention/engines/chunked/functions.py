"""A function on the cells of one block, and its gradients."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from ...call.functions import Function, reads
from ...call.functions.tape import Tape


class Applied:
    """With `training` it keeps autograd's graph for `backward`, in which each read of a learnt tensor is a leaf.

    So a block's gradient costs as much as its cells, however large the tensor is.
    """

    def __init__(self, function: Function, inputs: Sequence[Tensor], visible: Tensor | None, *, training: bool) -> None:
        self._name, self._dtype = function.program.signature.name, inputs[0].dtype
        self._reals = list(inputs[: len(function.program.signature.reals)])
        self._leaves: list[tuple[int, Sequence[Tensor] | None, Tensor]] = []
        if not training:
            with torch.no_grad():
                self.value = function.evaluate(inputs)
            return
        with _differentiating():
            self._reals = [x.detach().requires_grad_(x.dim() > 0) for x in self._reals]
            tensors = [tensor.detach() for tensor in function.tensors]
            for place in function.learnt if isinstance(function.program, Tape) else ():
                tensors[place] = tensors[place].to(self._dtype).requires_grad_()
                self._leaves.append((place, None, tensors[place]))
            inputs = [*self._reals, *inputs[len(self._reals) :]]
            self._tensors, self._learnt = tensors, function.learnt
            self._result = function.with_tensors(tensors).evaluate(inputs, visible, self._read)
        self.value = self._result.detach()

    def backward(self, grad: Tensor, grads: Mapping[str, Tensor]) -> Sequence[Tensor]:
        """Adds the shares of the captured tensors to `grads`, and returns the gradients of the arguments given."""
        reals = [x for x in self._reals if x.requires_grad]
        with _differentiating():
            leaves = [*reals, *(leaf for _, _, leaf in self._leaves)]
            found = torch.autograd.grad(self._result, leaves, grad.expand_as(self._result), allow_unused=True)
        for (place, indices, _), share in zip(self._leaves, found[len(reals) :]):
            if share is None:
                continue
            total = grads[f"{self._name}.{place}"]
            if indices is None:
                total.add_(share)
            else:
                reads.add_reads(total, indices, share)
        return found[: len(reals)]

    def _read(self, place: int, indices: Sequence[Tensor]) -> Tensor:
        values = reads.read(self._tensors[place], indices)
        if place in self._learnt:
            values = values.to(self._dtype).detach().requires_grad_()
            self._leaves.append((place, indices, values))
        return values


@contextlib.contextmanager
def _differentiating() -> Iterator[None]:
    """Leaving inference mode is what turns autograd on inside an operator."""
    with torch.inference_mode(False), torch.enable_grad():
        yield
