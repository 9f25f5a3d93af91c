"""Query, key and value with a pattern in CSR, and the forms that the peers want it in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Problem:
    qkv: Sequence[Tensor]
    offset: Tensor  # [b, h, M + 1]
    columns: Tensor  # [b, h, E]

    def __post_init__(self) -> None:
        self.device = self.offset.device
        self.batch, self.heads, self.num_rows, self.dim = self.qkv[0].shape
        _, self.kv_heads, self.num_keys, _ = self.qkv[1].shape

    @property
    def longest_row(self) -> int:
        return int(self.offset.diff().argmax()) % self.num_rows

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

    def counts(self, rows: Tensor) -> Tensor:
        """`[b, h, R, N]`: how often each of `rows` lists each key."""
        starts, lengths = self.offset[..., rows].long(), self.offset.diff()[..., rows]
        is_entry = torch.arange(int(lengths.max()), device=self.device) < lengths[..., None]
        b, h, row, place = is_entry.nonzero(as_tuple=True)
        keys = self.columns[b, h, starts[b, h, row] + place].long()
        counts = torch.zeros(*lengths.shape, self.num_keys, device=self.device)
        return counts.index_put_((b, h, row, keys), counts.new_ones(()), accumulate=True)
