"""Tells whether a caller's tensor still holds what a pattern was made of."""

from collections.abc import Hashable

import torch
from torch import Tensor

from ..runtime.private import version_of


class Stamp:
    """Goes by the version counter on a GPU, where comparing would wait, and by a copy where that cannot be trusted.

    On the CPU, NumPy can write behind the counter's back, and comparing costs little beside attention.
    """

    def __init__(self, tensor: Tensor, *, compare: bool = False) -> None:
        self._facts = _facts(tensor, compare)
        self._copy = tensor.detach().clone() if self._facts[0] is None else None

    def matches(self, tensor: Tensor, *, compare: bool = False) -> bool:
        """For the same tensor, or one that is made anew from the same source."""
        return self._facts == _facts(tensor, compare) and (self._copy is None or torch.equal(self._copy, tensor))


def _facts(tensor: Tensor, compare: bool) -> tuple[Hashable, ...]:
    is_trusted = tensor.is_cuda and not compare and (version := version_of(tensor)) is not None
    return (
        (version, tensor.data_ptr(), tensor.stride()) if is_trusted else None,
        tensor.shape,
        tensor.dtype,
        tensor.device,
    )
