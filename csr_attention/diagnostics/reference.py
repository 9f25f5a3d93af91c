"""Dense float64 attention on a sample of rows, which checks a result of any size."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..pattern import Pattern

TOLERANCE = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2.5e-2}
"""Three machine epsilons in half precision. In the wider types the rounding of long sums dominates."""


class SampledReference:
    """The exact output of a few rows, and the exact gradients when `grad_out` is zero on all the others.

    The sample holds the first, last and longest rows, and random ones. Only those are spelled out.
    """

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, *, rows: int = 64) -> None:
        self.rows = _sample(pattern, rows)
        self.keys, counts = _listed_keys(pattern[self.rows])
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


def _sample(pattern: Pattern, count: int) -> Tensor:
    rows = pattern.shape[2]
    longest = int(pattern.storage.row_lengths().argmax()) % rows
    random = torch.randperm(rows, generator=torch.Generator().manual_seed(0))[:count].tolist()
    return torch.tensor(sorted({0, rows - 1, longest, *random}), device=pattern.device)


def _listed_keys(pattern: Pattern) -> tuple[Tensor, Tensor]:
    """The keys that it lists, and how often each row lists each: `[K]` and `[b, h, M, K]`."""
    b, h, _ = slots = pattern.listed.nonzero(as_tuple=True)
    keys, key = pattern.columns[slots].long().unique(return_inverse=True)
    counts = torch.zeros(*pattern.shape[:3], len(keys), dtype=torch.float64, device=pattern.device)
    return keys, counts.index_put_((b, h, pattern.rows[slots].long(), key), counts.new_ones(()), accumulate=True)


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
