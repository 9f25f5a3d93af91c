"""Thirteen seeded workloads that people really attend over. Only `offset` and `columns` reach the library."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from . import patterns as p

SMALLEST = 256


@dataclass(frozen=True)
class Layout:
    """The shape of the dense tensors, but for their length."""

    batch: int
    heads: int
    dim: int
    kv_heads: int | None = None
    dtype: torch.dtype = torch.bfloat16
    node_major: bool = False  # q, k and v are views of [n, heads, dim], as graph code keeps them


@dataclass(frozen=True)
class Hints:
    """What the maker of a pattern knows about it, so that each contestant runs at its best."""

    rule: Callable[[int], p.Rule] | None = None  # an analytic mask for FlexAttention
    flex_options: Any = None  # its kernel_options
    causal_window: int | None = None  # for flash attention, as is the next
    causal_lengths: Callable[[int], Tensor] | None = None
    table: Callable[[int], Tensor] | None = None  # the index table from which a never-seen pattern starts


@dataclass(frozen=True)
class Workload:
    name: str
    layout: Layout
    n: int
    cpu_n: int
    pairs: Callable[[int], p.Pairs]
    patterns: tuple[int, int] = (1, 1)  # distinct patterns along batch and heads
    is_grid: bool = False
    hints: Hints = Hints()

    def sized(self, device: str, multiplier: float) -> "Workload":
        """With `multiplier` times the usual rows, each as long as usual. The CPU gets fewer, in float32."""
        n = max(round((self.cpu_n if device == "cpu" else self.n) * multiplier), SMALLEST)
        layout = replace(self.layout, dtype=torch.float32) if device == "cpu" else self.layout
        return replace(self, n=round(n**0.5) ** 2 if self.is_grid else n, layout=layout)

    def csr(self, device: str) -> tuple[Tensor, Tensor]:
        """`[b, h, n + 1]` and `[b, h, E]`."""
        torch.manual_seed(0)
        with torch.device(device):
            parts = [p.to_csr(self.pairs(self.n), self.n) for _ in range(self.patterns[0] * self.patterns[1])]
        offset = torch.stack([offset for offset, _ in parts])
        columns = torch.nn.utils.rnn.pad_sequence([columns for _, columns in parts], batch_first=True)
        return offset.view(*self.patterns, -1), columns.view(*self.patterns, -1)

    def table(self, device: str) -> Tensor | None:
        """The same pattern as a `[b, h, n, k]` index table, if that is how its users bring it."""
        if self.hints.table is None:
            return None
        torch.manual_seed(0)
        with torch.device(device):
            tables = [self.hints.table(self.n) for _ in range(self.patterns[0] * self.patterns[1])]
        return torch.stack(tables).unflatten(0, self.patterns)


def _causal_window(name: str, layout: Layout, n: int, cpu_n: int, width: int) -> Workload:
    hints = Hints(rule=lambda n: lambda i, j: (j <= i) & (i - j < width), causal_window=width)
    return Workload(name, layout, n, cpu_n, lambda n: p.band(n, 1 - width, 0), hints=hints)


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
             hints=Hints(table=_selection, flex_options={"BLOCK_M": 128, "BLOCK_N": 64, "num_stages": 2})),
    Workload("bigbird", Layout(4, 12, 64), 16_384, 1024, p.bigbird),
    Workload("dilated", Layout(1, 16, 64), 32_768, 2048, lambda n: p.band(n, -255, 0, 8),
             hints=Hints(rule=lambda n: lambda i, j: (j <= i) & (i - j < 2048) & ((i - j) % 8 == 0))),
    Workload("image-13x13", Layout(2, 8, 64), 65_536, 2304, lambda n: p.image(n, 6), is_grid=True,
             hints=Hints(rule=lambda n: p.image_rule(n, 6))),
    _causal_window("window", Layout(1, 16, 128), 32_768, 1024, width=1024),
    Workload("documents", Layout(1, 16, 128), 16_384, 2048, p.documents,
             hints=Hints(rule=p.documents_rule, causal_lengths=p.document_lengths)),
)
# fmt: on

ON_REQUEST = (_causal_window("window-256", Layout(1, 8, 64, dtype=torch.float32), 4096, 4096, width=256),)

WORKLOADS = {workload.name: workload for workload in STANDARD + ON_REQUEST}
