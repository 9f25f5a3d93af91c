"""What the benchmark is made of: cases, and the contestants that compute them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

FEWEST_ROWS = 256

Attend = Callable[..., Tensor]
"""A differentiable function of a case's inputs. The rows of its result lie along dimension -2."""

Formula = Callable[[Tensor, torch.dtype], Tensor]
"""Some rows of a case's result, in plain torch at a given precision."""


class NotApplicable(Exception):
    """A contestant cannot run, for the reason given."""


class NotInstalled(NotApplicable):
    """Something is missing that the user can supply."""


@dataclass(frozen=True)
class Layout:
    """The shape of query, key and value, but for their length."""

    batch: int
    heads: int
    dim: int
    kv_heads: int | None = None
    dtype: torch.dtype = torch.bfloat16
    node_major: bool = False  # they are views of [n, heads, dim], as graph code keeps them

    def draw(self, device: str, rows: int, keys: int) -> list[Tensor]:
        def one(heads: int, length: int) -> Tensor:
            if self.node_major:
                return torch.randn(self.batch, length, heads, self.dim, dtype=self.dtype, device=device).transpose(1, 2)
            return torch.randn(self.batch, heads, length, self.dim, dtype=self.dtype, device=device)

        kv_heads = self.kv_heads or self.heads
        return [t.requires_grad_() for t in (one(self.heads, rows), one(kv_heads, keys), one(kv_heads, keys))]


@dataclass(frozen=True)
class Setup:
    """What the command line says about the cases. The CPU gets fewer rows, in float32."""

    device: str
    size: float = 1.0
    files: tuple[str, ...] = ()
    file_layout: Layout = Layout(1, 8, 64)
    data: Path | None = None
    tokens: int | None = None
    edge_dims: tuple[int, ...] = (0, 16)

    def rows(self, on_gpu: int, on_cpu: int, multiple: int = 1) -> int:
        usual = on_cpu if self.device == "cpu" else on_gpu
        return max(round(usual * self.size / multiple) * multiple, FEWEST_ROWS)

    def dtype(self, on_gpu: torch.dtype = torch.bfloat16) -> torch.dtype:
        return torch.float32 if self.device == "cpu" else on_gpu

    def draw(self, layout: Layout, rows: int, keys: int | None = None) -> list[Tensor]:
        return replace(layout, dtype=self.dtype(layout.dtype)).draw(self.device, rows, keys or rows)


class Contestant(NamedTuple):
    step: Callable[[], Any]  # what is timed
    results: Callable[[Tensor], Sequence[Tensor]]  # the output's gradient -> the output and the inputs' gradients
    inputs: Sequence[Tensor]  # the case's own, or copies in another layout
    formula: Formula | None = None  # if it computes something other than the case, as dense attention does
    engine: str | None = None
    pattern_bytes: int | None = None  # with its plans, after a step


Maker = Callable[[], Contestant]
"""Prepares masks, indices and layouts, none of which is timed."""


@dataclass
class Case:
    inputs: Sequence[Tensor]  # the first has the result's rows; a step finds the gradients of those that require one
    formula: Formula
    ours: Callable[[str], Contestant]  # on the engine of that name
    others: dict[str, Maker]
    longest_row: int = 0  # is always among those checked
    rounds: bool = False  # whether intermediate results are stored in the inputs' precision
    tf32: bool = False


class Entry(NamedTuple):
    """What is known of a case before its tensors exist."""

    group: str
    build: Callable[[Setup], Case]
    others: tuple[str, ...]  # the contestants beside "auto"
    yardstick: str | None = None  # by default the fastest peer that is no specialist


def by_autograd(
    attend: Attend,
    inputs: Sequence[Tensor],
    *,
    checked: Attend | None = None,
    formula: Formula | None = None,
    learnt: Sequence[Tensor] = (),
) -> Contestant:
    """The contestant whose step is `attend` and its backward.

    `checked` stands in for one that is random. `learnt` are tensors that it holds itself, which get gradients too.
    """
    grad_out, leaves = torch.randn_like(attend(*inputs)), [*inputs, *learnt]

    def run(function: Attend, grad: Tensor) -> tuple[Tensor, ...]:
        out = function(*inputs)
        return (out, *torch.autograd.grad(out, leaves, grad)) if out.requires_grad else (out,)

    def results(grad: Tensor) -> tuple[Tensor, ...]:
        return run(checked or attend, torch.empty_like(grad_out).copy_(grad))  # with the strides that are timed

    return Contestant(lambda: run(attend, grad_out), results, leaves, formula)


def node_major(qkv: Sequence[Tensor]) -> list[Tensor]:
    """The same values, stored as `[batch, length, heads, dim]`."""
    return [t.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for t in qkv]
