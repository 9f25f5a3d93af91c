"""Compiled FlexAttention, with an exact block mask and the cheapest element mask that the pattern allows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from .problem import Contestant, NotApplicable, Problem, by_autograd

BLOCK = 128
LARGEST_MASK = 65_536**2


def flex(problem: Problem) -> Contestant:
    if problem.device.type != "cuda":
        raise NotApplicable("it has no backward on the CPU")
    if problem.hints.rule is None and problem.num_rows * problem.num_keys > LARGEST_MASK:
        raise NotApplicable("the dense mask is too large")
    torch.compiler.reset()
    compiled = torch.compile(flex_attention, dynamic=False)
    mask, options = block_mask(problem), problem.hints.flex_options
    is_grouped = problem.qkv[0].shape[1] != problem.qkv[1].shape[1]

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Any:
        return compiled(query, key, value, block_mask=mask, enable_gqa=is_grouped, kernel_options=options)

    return by_autograd(attend, problem.qkv, problem.grad_out)


def block_mask(problem: Problem) -> BlockMask:
    b, h = problem.offset.shape[:2]
    down, across = -(-problem.num_rows // BLOCK), -(-problem.num_keys // BLOCK)
    blocks = (rows // BLOCK * across + columns // BLOCK for rows, columns in problem.pairs())
    counts = torch.stack([torch.bincount(block, minlength=down * across) for block in blocks]).view(b, h, down, across)
    if h > 1:
        counts = counts.repeat_interleave(problem.layout.heads // h, 1)
    is_full = counts == BLOCK * BLOCK
    return BlockMask.from_kv_blocks(
        *block_lists((counts > 0) & ~is_full),
        *block_lists(is_full),
        BLOCK_SIZE=BLOCK,
        mask_mod=_mask_mod(problem),
        seq_lengths=(problem.num_rows, problem.num_keys),
    )


def block_lists(chosen: Tensor) -> tuple[Tensor, Tensor]:
    return chosen.sum(-1).int(), chosen.int().argsort(dim=-1, descending=True, stable=True).int()


def _mask_mod(problem: Problem) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    if problem.hints.rule is not None:
        with problem.device:
            rule = problem.hints.rule(problem.num_rows)
        return lambda b, h, i, j: rule(i, j)
    if problem.offset.shape[:2] == (1, 1):
        shared = problem.dense_mask()[0, 0]
        return lambda b, h, i, j: shared[i, j]
    group = problem.layout.heads // problem.offset.shape[1]
    if problem.offset.shape[0] == 1:
        bits = _packed_mask(problem)
        return lambda b, h, i, j: (bits[h // group, i, j // 8].int() >> (j % 8)) & 1 == 1
    mask = problem.dense_mask()
    return (lambda b, h, i, j: mask[b, h, i, j]) if group == 1 else (lambda b, h, i, j: mask[b, h // group, i, j])


def _packed_mask(problem: Problem) -> Tensor:
    """`[h, M, N / 8]`. FlexAttention's 32-bit indexing overflows at 2^31 mask elements, so eight share a byte."""
    mask = problem.dense_mask()[0].view(torch.uint8)
    bits = mask[..., ::8].clone(memory_format=torch.contiguous_format)
    for bit in range(1, 8):
        plane = mask[..., bit::8]
        bits[..., : plane.shape[2]] |= plane << bit
    return bits
