"""The stages on the CPU, from torch's CSR operators."""

import warnings

import torch
from torch import Tensor

from ..masks import Masks
from ..pattern import Pattern
from ..pattern.csr import per_head, segment_lengths
from .matrix import Matrix

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta", UserWarning, __name__)


@torch.autocast("cpu", enabled=False)
def sddmm(matrix: Matrix, a: Tensor, b: Tensor) -> Tensor:
    b = matrix.make_room(b)
    sampled = _csr(matrix.offset, matrix.columns, a.new_zeros(len(matrix.columns)), len(b))
    return torch.sparse.sampled_addmm(sampled, a.contiguous(), b.T, beta=0.0).values()


@torch.autocast("cpu", enabled=False)
def spmm(matrix: Matrix, values: Tensor, dense: Tensor, *, skip_zeros: bool) -> Tensor:
    columns, dense = matrix.columns, matrix.make_room(dense)
    if skip_zeros and not dense.sum().isfinite():
        columns = torch.where(values == 0, len(dense), columns)
        dense = torch.nn.functional.pad(dense, (0, 0, 0, 1))
    return _csr(matrix.offset, columns, values, len(dense)) @ dense


def softmax(values: Tensor, pattern: Pattern, masks: Masks, scale: float) -> tuple[Tensor, Tensor]:
    rows = _Rows(pattern, values)
    hidden = values == -torch.inf
    if masks.can_hide or pattern.is_padded:
        hidden |= ~masks.visible(pattern, values.shape[1])
    scores = (values * scale).masked_fill_(hidden, -torch.inf)
    peak = rows.reduce(scores, "max").clamp_(min=torch.finfo(values.dtype).min)
    weights = scores.sub_(rows.spread(peak)).exp_()
    total = rows.reduce(weights, "sum")
    weights.div_(rows.spread(total.clamp(min=1))).masked_fill_(hidden, 0)
    return weights, (peak + total.log())[..., :-1].contiguous()


def softmax_backward(weights: Tensor, grad: Tensor, grad_lse: Tensor | None, pattern: Pattern, scale: float) -> Tensor:
    rows = _Rows(pattern, weights)
    hidden = weights == 0
    delta = rows.reduce((weights * grad).masked_fill_(hidden, 0), "sum")
    if grad_lse is not None:
        delta[..., :-1] -= grad_lse
    return (grad - rows.spread(delta)).mul_(weights).mul_(scale).masked_fill_(hidden, 0)


def _csr(offset: Tensor, columns: Tensor, values: Tensor, width: int) -> Tensor:
    return torch.sparse_csr_tensor(offset, columns, values, (len(offset) - 1, width), check_invariants=False)


class _Rows:
    """Moves between `[B, H, E]` and `[B, H, M + 1]`, where each head's padding counts as a last row."""

    def __init__(self, pattern: Pattern, like: Tensor) -> None:
        batch, heads, entries = self.shape = like.shape
        lengths = segment_lengths(pattern.indices()[0], entries)
        self.lengths = per_head(lengths, heads).expand(batch, heads, -1).flatten().long()

    def reduce(self, values: Tensor, how: str) -> Tensor:
        reduced = torch.segment_reduce(values.flatten(), how, lengths=self.lengths, unsafe=True)
        return reduced.view(*self.shape[:2], -1)

    def spread(self, per_row: Tensor) -> Tensor:
        return per_row.flatten().repeat_interleave(self.lengths, output_size=self.shape.numel()).view(self.shape)
