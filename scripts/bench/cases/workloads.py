"""A bare call on a pattern that has run before: thirteen seeded workloads, and pattern files.

Only `offset` and `columns` reach the library. The peers also get what the pattern's maker knows about it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from csr_attention import Pattern, patterns

from .. import ours, reference
from ..case import Case, Entry, Layout, Maker, Setup
from ..peers import cudnn, flex, paddle, pytorch
from ..problem import Problem
from . import patterns as p

ON_ANY_PATTERN = ("new", "paddle", "flex", *pytorch.MASKED_BACKENDS, "scatter")
ON_GRAPHS = ("pyg", "pyg-compiled")


def from_problem(problem: Problem, rule: reference.Rule | None = None, flex_options: Any = None) -> Case:
    qkv, build = problem.qkv, partial(Pattern, problem.offset, problem.columns, problem.num_keys)
    others: dict[str, Maker] = {
        "new": lambda: ours.anew(qkv, build),
        "paddle": lambda: paddle.paddle(problem),
        "flex": lambda: flex.flex(qkv, flex.block_mask(problem, rule), kernel_options=flex_options),
        "scatter": lambda: pytorch.scatter(problem),
        "pyg": lambda: pytorch.pyg(problem, compiled=False),
        "pyg-compiled": lambda: pytorch.pyg(problem, compiled=True),
    }
    for name, backend in pytorch.MASKED_BACKENDS.items():
        others[name] = partial(pytorch.masked, qkv, problem.dense_mask, backend)
    formula = reference.attention(qkv, problem.counts)
    return Case(qkv, formula, lambda engine: ours.kept(qkv, build(), engine), others, problem.longest_row)


def from_file(path: str, layout: Layout, setup: Setup) -> Case:
    pattern = Pattern.load(path)
    batch, _, rows, keys = pattern.shape
    qkv = replace(layout, batch=batch).draw(setup.device, rows, keys)
    return from_problem(Problem(qkv, pattern.offset.to(setup.device), pattern.columns.to(setup.device)))


def file_entry(path: str, layout: Layout) -> Entry:
    return Entry("files", partial(from_file, path, layout), ON_ANY_PATTERN + (ON_GRAPHS if layout.node_major else ()))


@dataclass(frozen=True)
class Workload:
    name: str
    layout: Layout
    n: int
    cpu_n: int
    pairs: Callable[[int], p.Pairs]
    patterns: tuple[int, int] = (1, 1)  # distinct patterns along batch and heads
    is_grid: bool = False
    rule: Callable[[int], reference.Rule] | None = None  # an analytic mask for FlexAttention
    flex_options: Any = None  # its kernel_options
    left: int | None = None  # of a causal window, for the specialists
    lengths: Callable[[int], Tensor] | None = None  # of causal documents, likewise
    table: Callable[[int], Tensor] | None = None  # the index table from which a new pattern starts

    @property
    def others(self) -> tuple[str, ...]:
        specialists = ("flash", "cudnn-frontend") if self.left or self.lengths else ()
        return ON_ANY_PATTERN + (ON_GRAPHS if self.layout.node_major else ()) + specialists

    def rows(self, setup: Setup) -> int:
        """`--size` changes their number, not their length."""
        n = setup.rows(self.n, self.cpu_n)
        return round(n**0.5) ** 2 if self.is_grid else n

    def csr(self, n: int, device: str) -> tuple[Tensor, Tensor]:
        """`[b, h, n + 1]` and `[b, h, E]`."""
        offsets, columns = zip(*self._each(lambda: p.to_csr(self.pairs(n), n), device))
        padded = torch.nn.utils.rnn.pad_sequence(list(columns), batch_first=True)
        return torch.stack(offsets).view(*self.patterns, -1), padded.view(*self.patterns, -1)

    def problem(self, setup: Setup) -> Problem:
        n = self.rows(setup)
        indices = self.csr(n, setup.device)
        return Problem(setup.draw(self.layout, n), *indices)

    def case(self, setup: Setup) -> Case:
        problem = self.problem(setup)
        qkv, n = problem.qkv, problem.num_rows
        with problem.device:
            case = from_problem(problem, self.rule(n) if self.rule else None, self.flex_options)
        if self.table:
            table = torch.stack(self._each(partial(self.table, n), setup.device)).unflatten(0, self.patterns)
            case.others["new"] = lambda: ours.anew(qkv, lambda: patterns.top_k(table))
        if self.left:
            case.others["flash"] = partial(pytorch.flash, qkv, self.left, 0)
            case.others["cudnn-frontend"] = partial(cudnn.frontend, qkv, self.left)
        if self.lengths:
            case.others["flash"] = partial(pytorch.flash, qkv, lengths=self.lengths(n))
            case.others["cudnn-frontend"] = partial(cudnn.frontend, qkv, lengths=self.lengths(n))
        return case

    def _each(self, make: Callable[[], Any], device: str) -> list[Any]:
        torch.manual_seed(0)
        with torch.device(device):
            return [make() for _ in range(self.patterns[0] * self.patterns[1])]


def _selection(n: int) -> Tensor:
    return p.top_k_table(n, min(512, n // 16))


# fmt: off
STANDARD = (
    Workload("graph-small", Layout(1, 8, 32, dtype=torch.float32, node_major=True), 2708, 2708,
             lambda n: p.power_law(n, n * 10_556 // 2708)),
    Workload("graph-hubs", Layout(1, 8, 32, node_major=True), 200_000, 4000, lambda n: p.power_law(n, n * 20)),
    Workload("graph-large", Layout(1, 4, 32, node_major=True), 2_000_000, 20_000, lambda n: p.power_law(n, n * 15)),
    Workload("mesh-knn", Layout(1, 8, 64, node_major=True), 262_144, 4096, lambda n: p.nearest(n, 24), is_grid=True),
    Workload("paddle-fp32", Layout(4, 8, 64, dtype=torch.float32), 4096, 1024,
             lambda n: p.join(p.band(n, -32, 32), p.random(n, 32)), (4, 8)),
    Workload("random-1", Layout(1, 16, 64), 16_384, 2048, lambda n: p.random(n, min(n, 16_384) // 100), (1, 16)),
    Workload("random-10", Layout(2, 16, 64), 4096, 1024, lambda n: p.random(n, min(n, 4096) // 10), (2, 16)),
    Workload("topk-gqa", Layout(1, 32, 128, kv_heads=2), 32_768, 1024, lambda n: p.from_table(_selection(n)), (1, 2),
             table=_selection, flex_options={"BLOCK_M": 128, "BLOCK_N": 64, "num_stages": 2}),
    Workload("bigbird", Layout(4, 12, 64), 16_384, 1024, p.bigbird),
    Workload("dilated", Layout(1, 16, 64), 32_768, 2048, lambda n: p.band(n, -255, 0, 8),
             rule=lambda n: lambda i, j: (j <= i) & (i - j < 2048) & ((i - j) % 8 == 0)),
    Workload("image-13x13", Layout(2, 8, 64), 65_536, 2304, lambda n: p.image(n, 6), is_grid=True,
             rule=lambda n: p.image_rule(n, 6)),
    Workload("window", Layout(1, 16, 128), 32_768, 1024, lambda n: p.band(n, -1023, 0),
             rule=lambda n: p.band_rule(1023), left=1023),
    Workload("documents", Layout(1, 16, 128), 16_384, 2048, p.documents,
             rule=lambda n: p.documents_rule(p.document_lengths(n)), lengths=p.document_lengths),
)
# fmt: on

WORKLOADS = {workload.name: workload for workload in STANDARD}
ENTRIES = {name: Entry("workloads", w.case, w.others) for name, w in WORKLOADS.items()}
