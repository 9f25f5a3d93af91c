"""Checks a result of any size against float64, on a sample of its rows."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from csr_attention.diagnostics.reference import TOLERANCE

from .case import Case, Formula

SAMPLED_ROWS = 64

Rule = Callable[[Tensor, Tensor], Tensor]
"""Whether rows `i` list keys `j`."""


class Reference:
    """The exact output of the sample, and the exact gradients when the output's is zero on all other rows.

    The gradients are rounded once, to the inputs' precision, since full-size ones in float64 would crowd the device.
    """

    def __init__(self, case: Case, formula: Formula) -> None:
        first = case.inputs[0]
        self._inputs, self._num_rows = case.inputs, first.shape[-2]
        random = torch.randperm(self._num_rows, generator=torch.Generator().manual_seed(0))[:SAMPLED_ROWS].tolist()
        self._rows = torch.tensor(sorted({0, self._num_rows - 1, case.longest_row, *random}), device=first.device)
        out = formula(self._rows, torch.float64)
        self._grad_rows = torch.randn_like(out).to(first.dtype)
        self._expected = self._with_gradients(out)

        self.tolerance = TOLERANCE[torch.float16 if case.tf32 else first.dtype]  # TF32 has float16's ten bits
        if case.rounds:  # then allow twice the error of plain torch at the same precision
            plain = self._errors(self._with_gradients(formula(self._rows, first.dtype)))
            self.tolerance = max(self.tolerance, 2 * max(plain.values()))

    def grad_out(self) -> Tensor:
        """The gradient to send into the output."""
        *leading, _, width = self._grad_rows.shape
        return self._grad_rows.new_zeros(*leading, self._num_rows, width).index_copy_(-2, self._rows, self._grad_rows)

    def errors(self, results: Sequence[Tensor]) -> dict[str, float]:
        """The largest error in the output and in each gradient, as a share of its largest exact value."""
        return self._errors([results[0].detach().index_select(-2, self._rows), *results[1:]])

    def _with_gradients(self, out: Tensor) -> list[Tensor]:
        grads = torch.autograd.grad(out, self._inputs, self._grad_rows.to(out.dtype)) if out.requires_grad else ()
        return [out.detach(), *grads]

    def _errors(self, results: Sequence[Tensor]) -> dict[str, float]:
        return {
            f"gradient {i}" if i else "out": _largest(result - expected) / (_largest(expected) or 1.0)
            for i, (result, expected) in enumerate(zip(results, self._expected, strict=True))
        }


def _largest(tensor: Tensor) -> float:
    """The largest magnitude, with NaN counted as infinite."""
    return tensor.abs().max().double().nan_to_num(torch.inf, torch.inf).item()


def attention(
    qkv: Sequence[Tensor], counts: Callable[[Tensor], Tensor], score: Callable[..., Tensor] | None = None
) -> Formula:
    """Dense attention over the keys that the rows list. `counts(rows)`, `[b, h, R, N]`, says how often they do.

    `score(q, k, i, j)`, `[B, H, R, K]`, replaces the scaled product.
    """

    def formula(rows: Tensor, dtype: torch.dtype) -> Tensor:
        listed = counts(rows)
        keys = listed.flatten(0, 2).any(0).nonzero().flatten()
        query, key, value = (t.index_select(2, index).to(dtype) for t, index in zip(qkv, (rows, keys, keys)))
        listed = listed[..., keys].to(dtype).repeat_interleave(query.shape[1] // listed.shape[1], dim=1)
        is_empty = listed.sum(3, keepdim=True) == 0
        scores = score(query, key, rows[:, None], keys) if score else scaled_product(query, key)
        weights = (scores + listed.masked_fill(is_empty, 1).log()).softmax(3).masked_fill(is_empty, 0)
        return _grouped_product(weights, value)

    return formula


def by_rule(qkv: Sequence[Tensor], rule: Rule, score: Callable[..., Tensor] | None = None) -> Formula:
    """`attention` where `rule` gives `[R, N]` or `[b, h, R, N]`."""

    def counts(rows: Tensor) -> Tensor:
        listed = rule(rows[:, None], torch.arange(qkv[1].shape[2], device=rows.device))
        return listed if listed.dim() == 4 else listed[None, None]

    return attention(qkv, counts, score)


def scaled_product(query: Tensor, key: Tensor) -> Tensor:
    return _grouped_product(query, key.mT) * query.shape[3] ** -0.5


def _grouped_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` where `b` has fewer heads."""
    return (a.reshape(*b.shape[:2], -1, a.shape[3]) @ b).view(*a.shape[:3], -1)
