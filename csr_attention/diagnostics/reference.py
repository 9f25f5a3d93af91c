"""Dense float64 attention on a sample of rows, which checks a result of any size."""

from collections.abc import Sequence

import torch
from torch import Tensor

TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}
"""Three machine epsilons in half precision. In the wider types the rounding of long sums dominates."""


class SampledReference:
    """The exact output of a few rows, and the exact gradients when `grad_out` is zero on all the others.

    The sample holds the first, last and longest rows, and random ones. `offset` and `columns` are 3-D.
    """

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, offset: Tensor, columns: Tensor, *, rows: int = 64):
        self.rows = _sample(offset, rows)
        self.keys, counts = _listed_keys(offset, columns, self.rows)
        inputs = [t.detach()[:, :, index].double() for t, index in zip((query, key, value), self._indices[1:])]
        out = _dense_attention(*(t.requires_grad_() for t in inputs), counts=counts)
        self._grad_rows = torch.randn_like(out).to(query.dtype)
        self._out_shape = (*query.shape[:3], value.shape[3])
        # Through a sum: cuBLAS warns if its product is the first work of the backward's thread.
        self._expected = (out.detach(), *torch.autograd.grad((out * self._grad_rows).sum(), inputs))

    def grad_out(self) -> Tensor:
        """The gradient to send into the output."""
        return self._grad_rows.new_zeros(self._out_shape).index_copy_(2, self.rows, self._grad_rows)

    def errors(self, results: Sequence[Tensor]) -> dict[str, float]:
        """The largest error in each of `(out, dq, dk, dv)`, as a share of its largest exact value."""
        errors = {}
        for name, result, expected, index in zip(("out", "dq", "dk", "dv"), results, self._expected, self._indices):
            result = result.detach()
            error = _largest(result[:, :, index].double() - expected)
            if name != "out":
                extremes = torch.stack(result.aminmax(dim=3), dim=3)  # these must be zero outside the sample
                error = max(error, _largest(extremes.index_fill_(2, index, 0)))
            errors[name] = error / (_largest(expected) or 1.0)
        return errors

    @property
    def _indices(self) -> tuple[Tensor, ...]:
        return self.rows, self.rows, self.keys, self.keys


def _largest(tensor: Tensor) -> float:
    """The largest magnitude, with NaN counted as infinite."""
    return tensor.abs().max().double().nan_to_num(torch.inf, torch.inf).item() if tensor.numel() else 0.0


def _sample(offset: Tensor, count: int) -> Tensor:
    rows = offset.shape[2] - 1
    longest = int(offset.diff().argmax()) % rows
    random = torch.randperm(rows, generator=torch.Generator().manual_seed(0))[:count].tolist()
    return torch.tensor(sorted({0, rows - 1, longest, *random}), device=offset.device)


def _listed_keys(offset: Tensor, columns: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The keys that `rows` list, and how often each row lists each: `[K]` and `[b, h, R, K]`."""
    starts, lengths = offset[..., rows].long(), offset.diff()[..., rows]
    is_entry = torch.arange(int(lengths.max()), device=rows.device) < lengths[..., None]
    b, h, row, place = is_entry.nonzero(as_tuple=True)
    keys, key = columns[b, h, starts[b, h, row] + place].long().unique(return_inverse=True)
    counts = torch.zeros(*lengths.shape, len(keys), dtype=torch.float64, device=rows.device)
    return keys, counts.index_put_((b, h, row, key), counts.new_ones(()), accumulate=True)


def _dense_attention(query: Tensor, key: Tensor, value: Tensor, *, counts: Tensor) -> Tensor:
    heads, rows, dim = query.shape[1:]
    group = heads // key.shape[1]

    def product(a: Tensor, b: Tensor) -> Tensor:
        """`a @ b` with the query heads of a group stacked as rows."""
        return (a.unflatten(1, (-1, group)).flatten(2, 3) @ b).unflatten(2, (group, rows)).flatten(1, 2)

    counts = counts.repeat_interleave(heads // counts.shape[1], dim=1)
    is_empty = counts.sum(3, keepdim=True) == 0
    scores = product(query, key.mT) * dim**-0.5 + counts.masked_fill(is_empty, 1).log()
    return product(scores.softmax(3).masked_fill(is_empty, 0), value)
