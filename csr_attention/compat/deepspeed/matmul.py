"""DeepSpeed's block-sparse product."""

from torch import Tensor

from ...call import checks
from .. import blocks


class MatMul:
    """`op(a) @ op(b)` with one block-sparse matrix, called as `(a, b)`.

    Args:
        layout: `[H, R, C]` or `[R, C]`, nonzero where the sparse matrix, as stored, has a block.
        block: The side of a block.
        mode: "sdd", "dsd" or "dds": whether the result, `a` and `b` are sparse or dense.
        trans_a, trans_b: Whether to transpose the operand.
        bench: Ignored.

    Dense operands are `[B, H, rows, columns]` and sparse ones `[B, nnz, block, block]`. Leading dimensions of size 1
    may be left out, and are then left out of the result.
    """

    def __init__(
        self, layout: Tensor, block: int, mode: str, trans_a: bool = False, trans_b: bool = False, bench: bool = False
    ) -> None:
        self.layout, self.block, self.mode = layout, block, blocks.check_mode(mode)
        self.trans_a, self.trans_b, self.bench = trans_a, trans_b, bench
        self._layout = blocks.BlockLayout(layout, block)

    def __call__(self, a: Tensor, b: Tensor) -> Tensor:
        rank = max(checks.check_tensor("a", a).dim(), checks.check_tensor("b", b).dim())
        if rank > 4:
            raise ValueError(f"a and b may have at most 4 dimensions, got {a.dim()} and {b.dim()}; flatten the batch")
        a, b = (t if t.dim() == 4 else t[(None,) * (4 - t.dim())] for t in (a, b))
        product = blocks.matmul(a, b, self._layout, self.mode, trans_a=self.trans_a, trans_b=self.trans_b)
        while product.dim() > rank and len(product) == 1:
            product = product[0]
        return product
