"""A workload or a pattern file as tensors, and what every contestant makes of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from csr_attention import Pattern
from csr_attention.diagnostics.reference import SampledReference

from .workloads import Hints, Layout, Workload


class NotApplicable(Exception):
    """A contestant cannot serve a problem, for the reason given."""


class Contestant(NamedTuple):
    forward: Callable[[], Any]
    step: Callable[[], Any]  # forward and backward
    results: Callable[[Tensor], Sequence[Tensor]]  # grad_out -> out, dq, dk, dv


@dataclass
class Problem:
    layout: Layout
    offset: Tensor
    columns: Tensor
    num_keys: int
    hints: Hints = Hints()
    table: Tensor | None = None

    def __post_init__(self) -> None:
        self.device = self.offset.device
        self.num_rows = self.offset.shape[2] - 1
        heads, kv_heads = self.layout.heads, self.layout.kv_heads or self.layout.heads
        query, self.grad_out = self._draw(heads, self.num_rows), self._draw(heads, self.num_rows)
        self.qkv = (query, self._draw(kv_heads, self.num_keys), self._draw(kv_heads, self.num_keys))

    @classmethod
    def from_workload(cls, workload: Workload, device: str) -> "Problem":
        return cls(workload.layout, *workload.csr(device), workload.n, workload.hints, workload.table(device))

    @classmethod
    def from_pattern(cls, pattern: Pattern, layout: Layout, device: str) -> "Problem":
        torch.manual_seed(0)
        return cls(layout, pattern.offset.to(device), pattern.columns.to(device), pattern.shape[3])

    @cached_property
    def reference(self) -> SampledReference:
        return SampledReference(*self.qkv, self.offset, self.columns)

    @property
    def entries(self) -> int:
        """The scores to compute, over all batch elements and heads."""
        b, h = self.offset.shape[:2]
        return int(self.offset[..., -1].sum()) * (self.layout.batch // b) * (self.layout.heads // h)

    def pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The int64 rows and columns of each distinct pattern."""
        for offset, columns in zip(self.offset.flatten(0, 1), self.columns.flatten(0, 1)):
            yield torch.repeat_interleave(offset.diff().long()), columns[: int(offset[-1])].long()

    def dense_mask(self) -> Tensor:
        """`[b, h, M, N]`, bool."""
        mask = torch.zeros(*self.offset.shape[:2], self.num_rows, self.num_keys, dtype=torch.bool, device=self.device)
        for head, (rows, columns) in zip(mask.flatten(0, 1), self.pairs()):
            head[rows, columns] = True
        return mask

    def _draw(self, heads: int, length: int) -> Tensor:
        batch, dim, dtype = self.layout.batch, self.layout.dim, self.layout.dtype
        if self.layout.node_major:
            return torch.randn(batch, length, heads, dim, dtype=dtype, device=self.device).transpose(1, 2)
        return torch.randn(batch, heads, length, dim, dtype=dtype, device=self.device)


def by_autograd(attend: Callable[..., Tensor], qkv: Sequence[Tensor], grad_out: Tensor) -> Contestant:
    """The contestant for a differentiable `attend(query, key, value)`."""
    leaves = [tensor.detach().requires_grad_() for tensor in qkv]

    def step(grad: Tensor) -> tuple[Tensor, ...]:
        out = attend(*leaves)
        return out, *torch.autograd.grad(out, leaves, grad)

    return Contestant(
        forward=lambda: attend(*qkv),
        step=lambda: step(grad_out),
        results=lambda grad: step(torch.empty_like(grad_out).copy_(grad)),  # checked with the strides that are timed
    )
