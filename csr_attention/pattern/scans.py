"""Running sums, and what torch builds on them, for integer tensors of any length.

On CUDA, a scan of more than 2^30 elements reads past its input (pytorch/pytorch#196624). That takes in `cumsum`,
`repeat_interleave` by a tensor of counts, `unique` with an inverse, and `isin`: use these instead wherever a tensor may
have an element for each row or entry. Sorting, searching and `nonzero` hold up to 2^31 - 1 elements.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

LONGEST = 1 << 30


def cumsum_(values: Tensor) -> Tensor:
    """In place, for a 1-D tensor."""
    if values.shape[0] <= LONGEST:
        return values.cumsum_(0)
    pieces = values.split(LONGEST)
    pieces[0].cumsum_(0)
    for before, piece in itertools.pairwise(pieces):
        piece[:1] += before[-1:].clone()
        piece.cumsum_(0)
    return values


def prefix_sums(values: Tensor, dtype: torch.dtype = torch.int64) -> Tensor:
    """`[..., K + 1]` from `[..., K]`: the sum of what comes before each place, and the total."""
    *leading, size = values.shape
    if size == 0:
        return values.new_zeros(*leading, 1, dtype=dtype)
    # One scan through everything: a GPU scans a few long rows far more slowly.
    sums = cumsum_(torch.cat([values.new_zeros(1, dtype=dtype), values.flatten().to(dtype)]))
    if values.numel() == size:
        return sums.view(*leading, size + 1)
    rows = sums.unfold(0, size + 1, size) if values.numel() else sums.new_zeros(0, size + 1)
    return (rows - rows[:, :1]).contiguous().view(*leading, size + 1)


def chunks_of(work: Tensor, size: int) -> Iterator[tuple[int, int]]:
    """Each start and stop in the 1-D `work` between which it adds up to about `size`, or is a single item."""
    cuts = (prefix_sums(work)[:-1] // size).diff().nonzero()[:, 0] + 1
    return itertools.pairwise([0, *cuts.tolist(), len(work)])


def repeated(counts: Tensor, total: int) -> Tensor:
    """`[total]`: each position of the 1-D `counts`, as many times as it says."""
    if counts.shape[0] <= LONGEST:
        return torch.repeat_interleave(counts, output_size=total)
    steps = counts.new_zeros(total + 1).index_add_(0, prefix_sums(counts)[1:], counts.new_ones(1).expand_as(counts))
    return cumsum_(steps)[:total]


def firsts(ordered: Tensor) -> Tensor:
    """True for each value of a 1-D tensor that differs from the one before it."""
    return torch.cat([ordered.new_ones(min(len(ordered), 1), dtype=torch.bool), ordered[1:] != ordered[:-1]])


def distinct(values: Tensor) -> tuple[Tensor, Tensor]:
    """`values.unique(return_inverse=True)`."""
    ordered, source = values.flatten().sort()
    is_first = firsts(ordered)
    inverse = torch.empty_like(source).index_put_((source,), cumsum_(is_first.long()).sub_(1))
    return ordered[is_first], inverse.view(values.shape)
