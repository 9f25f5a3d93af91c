"""The stages on the CPU, from torch's CSR operators."""

import warnings

import torch
from torch import Tensor

from ...call.masks import Masks
from ...pattern import Pattern
from ...pattern.storage.csr import per_head
from .matrix import Matrix, avoiding_zeros, row_count

# torch warns once a process that CSR is in beta (and 2.11 that its checks are off), which is no concern of our callers.
# A filter would not outlast the caller's own, such as pytest's, so the warnings are used up here.
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    _none = torch.zeros(1, dtype=torch.int32, device="cpu")
    torch.sparse_csr_tensor(_none, _none[:0], _none[:0], (0, 0), device="cpu", check_invariants=False)


@torch.autocast("cpu", enabled=False)
def sddmm(values: Tensor, matrix: Matrix, a: Tensor, b: Tensor) -> None:
    # In inference mode `out=` counts as a write to the indices, which may be a pattern's own; `.data` counts apart.
    sampled = _csr(matrix.offset.data, matrix.columns.data, values.zero_(), row_count(b))
    torch.sparse.sampled_addmm(sampled, a.flatten(0, -2), b.flatten(0, -2).T, beta=0.0, out=sampled)
    values.view(-1).copy_(sampled.values())  # free while the product works in place


def spmm(out: Tensor, matrix: Matrix, values: Tensor, dense: Tensor, *, skip_zeros: bool) -> None:
    columns = matrix.columns
    if skip_zeros and not dense.sum().isfinite():
        columns, dense = avoiding_zeros(columns, values, dense)
    out.flatten(0, -2).copy_(product(matrix._replace(columns=columns), values.view(-1), dense.flatten(0, -2)))


@torch.autocast("cpu", enabled=False)
def product(matrix: Matrix, values: Tensor, dense: Tensor) -> Tensor:
    """In float32, a weighted bag of embeddings is the same product in 40% of the time."""
    if dense.dtype != torch.float32:
        return _csr(matrix.offset, matrix.columns, values, len(dense)) @ dense
    return torch.nn.functional.embedding_bag(
        matrix.columns,
        dense.detach(),
        matrix.offset,
        mode="sum",
        per_sample_weights=values.detach(),
        include_last_offset=True,
    )


@torch.autocast("cpu", enabled=False)
def row_sums(matrix: Matrix, values: Tensor, width: int) -> Tensor:
    """As a product with ones, since `segment_reduce` gives a single matrix to one thread."""
    return _csr(matrix.offset, matrix.columns, values, width) @ values.new_ones(width)


class Rows:
    """Moves between `[B, H, E]` and `[B, H, M]`, each way by whichever torch operator does it fastest."""

    def __init__(self, pattern: Pattern, like: Tensor) -> None:
        batch, heads, entries = like.shape
        _, patterns, self.count, _ = pattern.shape
        self.offset = per_head(pattern.indices()[0], heads).expand(batch, heads, -1).contiguous()
        self.groups = (patterns, heads // patterns)  # the heads of a group read one copy of the index
        rows = pattern.derived("rows", lambda: pattern.rows.long())
        self.index = rows[:, :, None].expand(batch, *self.groups, entries)

    def sum(self, values: Tensor) -> Tensor:
        values = values.view(-1).view(values.shape)  # `segment_reduce` steps by strides even along sizes of 1
        return torch.segment_reduce(values, "sum", offsets=self.offset, axis=2, unsafe=True)

    def peak(self, values: Tensor) -> Tensor:
        """Each row's maximum, but never -inf. Padding counts towards row 0, so it must hold -inf."""
        peak = values.new_full((*values.shape[:2], self.count), torch.finfo(values.dtype).min)
        self._grouped(peak).scatter_reduce_(3, self.index, self._grouped(values), "amax")
        return peak

    def spread(self, per_row: Tensor, *, out: Tensor) -> Tensor:
        """Writes into `out`, since fresh memory of this size costs more in page faults than the copy does."""
        torch.gather(self._grouped(per_row), 3, self.index, out=self._grouped(out))
        return out

    def _grouped(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(1, self.groups)


def softmax(
    values: Tensor, pattern: Pattern, masks: Masks, scale: float, rows_of: type[Rows] = Rows
) -> tuple[Tensor, Tensor]:
    rows = rows_of(pattern, values)
    hidden = _where_least(values, -torch.inf)
    if masks.can_hide or pattern.is_padded:
        masked = ~masks.visible(pattern, values.shape[1])
        hidden = masked if hidden is None else hidden | masked
    scores = _fill(values * scale, hidden, -torch.inf)
    peak = rows.peak(scores)
    scratch = torch.empty_like(scores)
    weights = scores.sub_(rows.spread(peak, out=scratch)).exp_()
    total = rows.sum(weights)
    weights.div_(rows.spread(total.clamp(min=1), out=scratch))  # a row's peak adds 1, so only empty rows are clamped
    return _fill(weights, hidden, 0), peak + total.log()


def softmax_backward(
    weights: Tensor, grad: Tensor, grad_lse: Tensor | None, pattern: Pattern, scale: float, rows_of: type[Rows] = Rows
) -> Tensor:
    rows = rows_of(pattern, weights)
    hidden = _where_least(weights, 0)
    scratch = _fill(weights * grad, hidden, 0)
    delta = rows.sum(scratch)
    if grad_lse is not None:
        delta -= grad_lse
    centred = torch.sub(grad, rows.spread(delta, out=scratch), out=scratch)
    return _fill(centred.mul_(weights).mul_(scale), hidden, 0)


def _csr(offset: Tensor, columns: Tensor, values: Tensor, width: int) -> Tensor:
    return torch.sparse_csr_tensor(offset, columns, values.view(-1), (len(offset) - 1, width), check_invariants=False)


def _where_least(values: Tensor, least: float) -> Tensor | None:
    """`values == least`, or None if all are above it, which takes a tenth of the time to find out."""
    return None if values.amin() > least else values == least


def _fill(values: Tensor, where: Tensor | None, value: float) -> Tensor:
    return values if where is None else values.masked_fill_(where, value)
