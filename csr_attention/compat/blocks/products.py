"""Products with a block-sparse operand or result, as batched dense products of whole blocks.

Each backward is written with the same two products, so they differentiate any number of times.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...call import checks
from ...runtime.private import apply
from ..eager import eager
from .layout import BlockLayout
from .strips import Strips, strips_of
from .words import fill_rows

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
    if a.is_cpu and a.itemsize == 2:  # few CPUs multiply half precision at speed
        with torch.autocast("cpu", enabled=False):
            wide = matmul(a.float(), b.float(), layout, mode, trans_a=trans_a, trans_b=trans_b, trans_c=trans_c)
        return wide.to(a.dtype)

    _, rows, columns = layout.shape
    if mode == "sdd":
        a = _dense("a", a, layout, columns if trans_c else rows, flip=trans_a)
        b = _dense("b", b, layout, rows if trans_c else columns, flip=not trans_b)
        if a.shape[3] != b.shape[3]:
            raise ValueError(f"a and b must have the same inner size, got {a.shape[3]} and {b.shape[3]}")
        a, b = _same_batch(a, b)
        return apply(_Sampled, *((b, a) if trans_c else (a, b)), layout)
    if mode == "dsd":
        b = _dense("b", b, layout, rows if trans_a else columns, flip=trans_b)
        a, b = _same_batch(layout.check_values("a", a), b)
        product, flip = apply(_Product, a, b, layout, trans_a), trans_c
    else:
        a = _dense("a", a, layout, columns if trans_b else rows, flip=not trans_a)
        a, b = _same_batch(a, layout.check_values("b", b))
        product, flip = apply(_Product, b, a, layout, not trans_b), not trans_c
    return product.mT.contiguous() if flip else product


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
        a, b = a.contiguous().view(-1, block, inner), b.contiguous().view(-1, block, inner)
        step = max(max(SCRATCH, out.numel()) // (block * inner), 1)
        for row, column, blocks in zip(*(_pieces(t, step, 0) for t in (rows, columns, out.view(-1, block, block)))):
            torch.bmm(a.index_select(0, row), b.index_select(0, column).mT, out=blocks)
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
        shape = (batch, layout.heads, layout.shape[2 if transposed else 1])
        if values.numel() == 0 or dense.numel() == 0:
            return dense.new_zeros(*shape, dense.shape[3])
        strips, values = strips_of(layout, values.device, batch, transposed=transposed), values.contiguous()
        if transposed:  # blocks stacked on each other are the transposed strip already
            left = [stack.mT for stack in strips.stacked(values.view(-1, block, block).index_select(0, strips.blocks))]
        else:
            left = [group.gather(values) for group in strips.groups]
        step = max(SCRATCH // (strips.blocks.numel() * block * block), 1) * block
        pieces = [_multiply(left, piece, strips, shape) for piece in _pieces(dense, step, 3)]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces, 3)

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


def _multiply(left: list[Tensor], dense: Tensor, strips: Strips, shape: tuple[int, int, int]) -> Tensor:
    """Each group's strips times the blocks of `dense` that they meet, as `[*shape, K]`."""
    block, inner = left[0].shape[1], dense.shape[3]
    met = dense.contiguous().view(-1, block, inner).index_select(0, strips.columns)
    fill_rows(met, strips.padding, 0)
    right = strips.stacked(met)
    out = dense.new_empty(*shape, inner)  # no view, so callers may overwrite it
    block_rows = out.view(-1, block, inner)
    if strips.places is None:
        torch.bmm(left[0], right[0], out=block_rows)
    else:
        counts = [part.shape[0] for part in left]
        sums = dense.new_empty(sum(counts), block, inner)
        for part, stack, result in zip(left, right, sums.split_with_sizes(counts)):
            torch.bmm(part, stack, out=result)
        torch.index_select(sums, 0, strips.places, out=block_rows)
    fill_rows(block_rows, strips.empty, 0)
    return out


def _pieces(tensor: Tensor, size: int, dim: int) -> Sequence[Tensor]:
    return tensor.split(size, dim) if tensor.shape[dim] > size else [tensor]
