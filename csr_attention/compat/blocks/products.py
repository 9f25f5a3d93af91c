"""Products with a block-sparse operand or result, as batched dense products of whole blocks.

Each backward is written with the same two products, so they differentiate any number of times.
"""

from typing import Any

import torch
from torch import Tensor

from ... import checks
from ...functions import apply
from ..eager import eager
from .layout import BlockLayout
from .strips import Strips, strips_of

SCRATCH = 1 << 28
"""A product gathers its dense operands in pieces of about this many elements, or the size of the values if larger."""


def check_mode(mode: Any) -> str:
    if mode not in ("sdd", "dsd", "dds"):
        raise NotImplementedError(f"mode must be 'sdd', 'dsd' or 'dds', got {mode!r}")
    return mode


@eager
def matmul(
    a: Tensor,
    b: Tensor,
    layout: BlockLayout,
    mode: str,
    *,
    trans_a: bool = False,
    trans_b: bool = False,
    trans_c: bool = False,
) -> Tensor:
    """`op(op(a) @ op(b))` for 4-D operands. The letters of `mode` say which of the result, `a` and `b` is sparse."""
    checks.check_float("b", b, checks.check_float("a", a).device)
    a, b = checks.autocast(a, b)
    if a.dtype != b.dtype:
        raise ValueError(f"a is {a.dtype} but b is {b.dtype}; cast them to one dtype, or call under torch.autocast")
    dtype = a.dtype
    if a.is_cpu and dtype.itemsize == 2:  # few CPUs multiply half precision at speed
        a, b = a.float(), b.float()

    _, rows, columns = layout.shape
    if mode == "sdd":
        a = _dense("a", a, layout, columns if trans_c else rows, flip=trans_a)
        b = _dense("b", b, layout, rows if trans_c else columns, flip=not trans_b)
        if a.shape[3] != b.shape[3]:
            raise ValueError(f"a and b must have the same inner size, got {a.shape[3]} and {b.shape[3]}")
        a, b = _same_batch(a, b)
        return apply(_Sampled, *((b, a) if trans_c else (a, b)), layout).to(dtype)
    if mode == "dsd":
        b = _dense("b", b, layout, rows if trans_a else columns, flip=trans_b)
        a, b = _same_batch(layout.check_values("a", a), b)
        product, flip = apply(_Product, a, b, layout, trans_a), trans_c
    else:
        a = _dense("a", a, layout, columns if trans_b else rows, flip=not trans_a)
        a, b = _same_batch(a, layout.check_values("b", b))
        product, flip = apply(_Product, b, a, layout, not trans_b), not trans_c
    return (product.mT.contiguous() if flip else product).to(dtype)


def _dense(name: str, dense: Tensor, layout: BlockLayout, length: int, *, flip: bool) -> Tensor:
    """`[B, H, length, K]`, from that or, with `flip`, from its transpose."""
    if dense.dim() != 4 or dense.shape[1] not in (1, layout.heads) or dense.shape[3 if flip else 2] != length:
        matrix = f"any, {length}" if flip else f"{length}, any"
        raise ValueError(
            f"{name} must be [batch, {layout.heads}, {matrix}] to fit a layout of {list(layout.stored.shape)} blocks "
            f"of {layout.block}, got {list(dense.shape)}"
        )
    dense = dense.mT if flip else dense
    return dense if dense.shape[1] == layout.heads else dense.expand(-1, layout.heads, -1, -1)


def _same_batch(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if a.shape[0] == b.shape[0]:
        return a, b
    batch = checks.common_size("batch sizes", a=a.shape[0], b=b.shape[0])
    return a.expand(batch, -1, -1, -1), b.expand(batch, -1, -1, -1)


class _Sampled(torch.autograd.Function):
    """The stored blocks of `a @ b.mT`, for `a` `[B, H, M, K]` and `b` `[B, H, N, K]`."""

    @staticmethod
    def forward(a: Tensor, b: Tensor, layout: BlockLayout) -> Tensor:
        batch, block, inner = a.shape[0], layout.block, a.shape[3]
        out = a.new_empty(batch, layout.nnz, block, block)
        if out.numel() == 0 or inner == 0:
            return out.zero_()
        rows, columns = layout.lines(a.device, batch)
        a, b = (t.contiguous().view(-1, block * inner) for t in (a, b))
        blocks = out.view(-1, block, block)
        step = max(max(SCRATCH, out.numel()) // (block * inner), 1)
        for start in range(0, len(blocks), step):
            piece = slice(start, start + step)
            left = a.index_select(0, rows[piece]).view(-1, block, inner)
            right = b.index_select(0, columns[piece]).view(-1, block, inner)
            torch.bmm(left, right.mT, out=blocks[piece])
        return out

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        a, b, ctx.layout = inputs
        ctx.save_for_backward(a, b)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        a, b = ctx.saved_tensors
        needs_a, needs_b, _ = ctx.needs_input_grad
        grad_a = apply(_Product, grad, b, ctx.layout, False) if needs_a else None
        grad_b = apply(_Product, grad, a, ctx.layout, True) if needs_b else None
        return grad_a, grad_b, None


class _Product(torch.autograd.Function):
    """`sparse @ dense`, or `sparse.mT @ dense`. A block row is one product, so its sum is rounded once."""

    @staticmethod
    def forward(values: Tensor, dense: Tensor, layout: BlockLayout, transposed: bool) -> Tensor:
        batch, block = values.shape[0], layout.block
        shape = (batch, layout.heads, layout.shape[2 if transposed else 1], -1)
        if values.numel() == 0 or dense.numel() == 0:
            return dense.new_zeros(*shape[:3], dense.shape[3])
        strips = strips_of(layout, values.device, batch, transposed=transposed)
        values = values.contiguous().view(-1, block, block)
        if transposed:  # blocks stacked on each other are the transposed strip already
            flat = values.flatten(1)
            left = [flat.index_select(0, g.blocks.view(-1)).view(len(g.blocks), -1, block).mT for g in strips.groups]
        else:
            left = [group.gather(values) for group in strips.groups]
        step = max(SCRATCH // (len(strips.columns) * block * block), 1) * block
        pieces = [_multiply(left, piece, strips, block).view(shape) for piece in dense.split(step, 3)]
        return pieces[0].detach() if len(pieces) == 1 else torch.cat(pieces, 3)  # no view, so callers may overwrite it

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        values, dense, ctx.layout, ctx.transposed = inputs
        ctx.save_for_backward(values, dense)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        values, dense = ctx.saved_tensors
        needs_values, needs_dense, _, _ = ctx.needs_input_grad
        factors = (dense, grad) if ctx.transposed else (grad, dense)
        grad_values = apply(_Sampled, *factors, ctx.layout) if needs_values else None
        grad_dense = apply(_Product, values, grad, ctx.layout, not ctx.transposed) if needs_dense else None
        return grad_values, grad_dense, None, None


def _multiply(left: list[Tensor], dense: Tensor, strips: Strips, block: int) -> Tensor:
    """Each group's strips times the blocks of `dense` that they meet, as `[block rows, block * K]`."""
    inner = dense.shape[3]
    dense = dense.reshape(-1, block * inner)
    zeros = dense.new_zeros(1, block * inner)  # what padding is multiplied by, and what an empty row gives
    right = torch.cat([dense, zeros]).index_select(0, strips.columns)
    sums = dense.new_empty(strips.total + 1, block, inner)
    *outs, spare = sums.split_with_sizes([*(part.shape[0] for part in left), 1])
    spare.zero_()
    for part, met, out in zip(left, right.split_with_sizes([g.blocks.numel() for g in strips.groups]), outs):
        torch.bmm(part, met.view(part.shape[0], -1, inner), out=out)
    return sums.flatten(1).index_select(0, strips.places)
