"""Sums at indices that repeat, in plain PyTorch."""

from torch import Tensor


def add_at(target: Tensor, dim: int, index: Tensor, values: Tensor) -> None:
    """`index_add_` in a fixed order. That operator has one on the CPU; on a GPU, `index_put_` has, since it sorts."""
    if target.is_cpu:
        target.index_add_(dim, index, values)
    else:
        target.movedim(dim, 0).index_put_((index,), values.movedim(dim, 0), accumulate=True)
