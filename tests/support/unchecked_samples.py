"""Tables for the builders that take `check=False`, with whatever a fault in a model might put in them."""

from typing import NamedTuple

import torch

from csr_attention import patterns

WILD = [-(2**63), -(2**32) + 5, -(2**31), -2, 2**31 - 1, 2**31, 2**32 + 3, 2**62, 2**63 - 1]


class Sample(NamedTuple):
    """`width` is that of a block, or the most keys in a range."""

    builder: str
    heads: tuple[int, int]
    rows: int
    keys: int
    picks: int
    height: int = 1
    width: int = 1

    def table(self, device="cpu", *, hostile=True):
        """`[b, h, L, K]`; for ranges, the starts and the stops stacked."""
        shape = (*self.heads, -(-self.rows // self.height), self.picks)
        count = -(-self.keys // self.width) if self.builder == "blocks" else self.keys
        table = torch.randint(-2, count + 2, shape) if hostile else torch.randint(count, shape)
        if self.builder == "ranges":
            stops = table + torch.randint(-2, self.width + 1, shape)
            table = torch.stack([table, stops if hostile else stops.clamp(max=self.keys)])
        if hostile:
            wild = torch.tensor(WILD)[torch.randint(len(WILD), table.shape)]
            table = table.where(torch.rand(table.shape) > 0.03, wild)
        return table.to(device)

    def build(self, table, check=False):
        if self.builder == "top_k":
            return patterns.top_k(table, self.keys, check=check)
        if self.builder == "ranges":
            return patterns.ranges(*table, self.keys, height=self.height, num_queries=self.rows, check=check)
        size = (self.height, self.width)
        return patterns.blocks(table, size, num_queries=self.rows, num_keys=self.keys, check=check)

    def mask(self, table):
        """`[b, h, M, N]`, worked out by comparisons alone."""
        table, key = table.cpu()[..., None], torch.arange(self.keys)
        found = (table[0] <= key) & (key < table[1]) if self.builder == "ranges" else table == key // self.width
        return found.any(3).repeat_interleave(self.height, 2)[:, :, : self.rows]


SMALL = {
    "top_k": Sample("top_k", (2, 2), 37, 50, 9),
    "blocks": Sample("blocks", (2, 1), 37, 50, 3, height=4, width=8),
    "ranges": Sample("ranges", (1, 2), 37, 50, 3, height=2, width=12),
}
