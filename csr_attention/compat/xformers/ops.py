"""`xformers.ops.masked_matmul`."""

import torch
from torch import Tensor

from ...call import checks
from .base import SparseTensor

__all__ = ["masked_matmul"]


def masked_matmul(a: Tensor, b: Tensor, mask: Tensor | None = None) -> Tensor:
    """`a @ b` under a mask.

    A sparse mask gives a sparse result on its pattern, whatever its values. With a dense mask the result is dense:
    a boolean one puts -inf where it is False, and any other is added.
    """
    for name, operand in (("a", a), ("b", b)):
        if isinstance(operand, SparseTensor):
            raise TypeError(f"{name} must be dense, as only the mask may be sparse; use {name}.to_dense()")
    if isinstance(mask, SparseTensor):
        return mask._sampled(checks.check_float("a", a, mask.device), checks.check_float("b", b, mask.device))
    product = a @ b
    if mask is None:
        return product
    checks.check_tensor("mask", mask, product.device)
    return product.masked_fill_(~mask, -torch.inf) if mask.dtype == torch.bool else product.add_(mask)
