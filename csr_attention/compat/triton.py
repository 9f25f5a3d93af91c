"""Triton's `triton.ops.blocksparse`."""

from typing import Any

import torch
from torch import Tensor

from ..call import checks
from . import blocks

__all__ = ["matmul", "softmax"]


class matmul:
    """A product with one block-sparse matrix, called as `(a, b, out=None)` on 4-D tensors.

    Args:
        layout: `[H, R, C]`, nonzero where the sparse matrix, as stored, has a block.
        block: The side of a block.
        mode: "sdd", "dsd" or "dds": whether the result, `a` and `b` are sparse or dense.
        device: Ignored; the product runs where its operands are.
        trans_a, trans_b, trans_c: Whether to transpose `a`, `b` and the product.
    """

    def __init__(
        self,
        layout: Tensor,
        block: int,
        mode: str,
        device: Any = None,
        trans_a: bool = False,
        trans_b: bool = False,
        trans_c: bool = False,
    ) -> None:
        self.layout, self.block, self.mode = layout, block, blocks.check_mode(mode)
        self.trans_a, self.trans_b, self.trans_c = trans_a, trans_b, trans_c
        self._layout = blocks.BlockLayout(layout, block)

    def __call__(self, a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
        product = blocks.matmul(
            a, b, self._layout, self.mode, trans_a=self.trans_a, trans_b=self.trans_b, trans_c=self.trans_c
        )
        if out is None:
            return product
        if checks.check_float("out", out, product.device).shape != product.shape:
            raise ValueError(f"out must have the product's shape, {list(product.shape)}, got {list(out.shape)}")
        return out.copy_(product)


class softmax:
    """The softmax over each row's stored blocks. `device` and `is_dense` are hints that it does not need."""

    def __init__(self, layout: Tensor, block: int, device: Any = None, is_dense: bool = False) -> None:
        self.layout, self.block, self.is_dense = layout, block, is_dense
        self._layout = blocks.BlockLayout(layout, block)

    def __call__(
        self, a: Tensor, *, scale: float | Tensor = 1.0, rel_logits: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        """Returns a new tensor like `a`, `[B, nnz, block, block]`.

        Args:
            scale: The factor on `a`: a number, or a tensor of one element that needs no gradient.
            rel_logits: `[B, H, L, E]`. Entry `(i, j)` gains `rel_logits[..., i, E - 1 - i + j]`, where that exists.
            is_causal: Hides entries with `j > i`.
        """
        self._layout.check_values("a", checks.check_float("a", a))
        add = [] if rel_logits is None else [self._relative(rel_logits, a)]
        hide = [torch.lt(*self._layout.positions(a.device))] if is_causal else []
        return blocks.softmax(a, self._layout, scale=blocks.check_scale(scale), add=add, hide=hide)

    def _relative(self, rel_logits: Tensor, a: Tensor) -> Tensor:
        """The relative logits in the block format."""
        heads, rows, _ = self._layout.shape
        blocks.check_like("rel_logits", rel_logits, a)
        extent = rel_logits.shape[-1] if rel_logits.dim() else 1
        checks.check_broadcasts("rel_logits", rel_logits, (len(a), heads, rows, extent), "[batch, heads, rows, extent]")
        row, column = self._layout.positions(a.device)
        slot = extent - 1 - row + column
        slot = torch.where((slot >= 0) & (slot < extent), slot, extent)
        table = torch.nn.functional.pad(rel_logits, (0, 1)).expand(-1, heads, rows, -1)  # slot `extent` holds 0
        head = self._layout.coordinates(a.device).head[:, None, None]
        index = (head * rows + row) * (extent + 1) + slot
        return table.flatten(1).index_select(1, index.flatten()).unflatten(1, index.shape)
