"""Compiled FlexAttention, with an exact block mask and the cheapest element mask that the pattern allows."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from ..case import Contestant, NotApplicable, by_autograd
from ..problem import Problem
from ..reference import Rule

BLOCK, FINEST = 128, 16
LARGEST_MASK = 65_536**2
SMALL_BACKWARD = {"bwd_BLOCK_M1": 32, "bwd_BLOCK_N1": 128, "bwd_BLOCK_M2": 128, "bwd_BLOCK_N2": 32}
"""With a learnt tensor at dimension 128, the default asks for more shared memory than an H100 has."""


def flex(
    qkv: Sequence[Tensor], mask: BlockMask | Callable[[], BlockMask], *, learnt: Sequence[Tensor] = (), **options: Any
) -> Contestant:
    """A function as `mask` is called in every step."""
    compiled, is_grouped = torch.compile(flex_attention, dynamic=False), qkv[0].shape[1] != qkv[1].shape[1]

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Any:
        blocks = mask if isinstance(mask, BlockMask) else mask()
        return compiled(query, key, value, block_mask=blocks, enable_gqa=is_grouped, **options)

    return by_autograd(attend, qkv, learnt=learnt)


def with_small_blocks(qkv: Sequence[Tensor], mask: BlockMask) -> Contestant:
    """The backward refuses such blocks before it reads any option, so Inductor is patched while it compiles."""
    queries, keys = mask.BLOCK_SIZE
    warps = min(queries // 16, 4)
    forward = {"fwd_BLOCK_M": queries, "fwd_BLOCK_N": keys, "fwd_num_warps": warps, "fwd_num_stages": 3}
    backward = SimpleNamespace(
        block_m1=keys, block_n1=keys, block_m2=queries, block_n2=keys, num_stages=3, num_warps=min(warps, keys // 8)
    )
    with mock.patch("torch._inductor.choices.InductorChoices.get_flex_attention_bwd_configs", return_value=[backward]):
        contestant = flex(qkv, mask, kernel_options=forward)
        contestant.step()
    return contestant


def block_mask(problem: Problem, rule: Rule | None) -> BlockMask:
    if rule is None and problem.num_rows * problem.num_keys > LARGEST_MASK:
        raise NotApplicable("the dense mask is too large")
    b, h = problem.offset.shape[:2]
    down, across = -(-problem.num_rows // BLOCK), -(-problem.num_keys // BLOCK)
    blocks = (rows // BLOCK * across + columns // BLOCK for rows, columns in problem.pairs())
    counts = torch.stack([torch.bincount(block, minlength=down * across) for block in blocks]).view(b, h, down, across)
    if h > 1:
        counts = counts.repeat_interleave(problem.heads // h, 1)
    is_full = counts == BLOCK * BLOCK
    return BlockMask.from_kv_blocks(
        *_block_lists((counts > 0) & ~is_full),
        *_block_lists(is_full),
        BLOCK_SIZE=BLOCK,
        mask_mod=_mask_mod(problem, rule),
        seq_lengths=(problem.num_rows, problem.num_keys),
    )


def band_mask(n: int, left: int, right: int, device: str) -> BlockMask:
    """From the blocks alone, of which `n` holds a whole number."""
    starts = torch.arange(0, n, BLOCK, device=device)
    least, most = starts[:, None] - starts - (BLOCK - 1), starts[:, None] - starts + (BLOCK - 1)  # of i - j in a block
    is_full, is_used = (most <= left) & (least >= -right), (least <= left) & (most >= -right)
    return BlockMask.from_kv_blocks(
        *_block_lists((is_used & ~is_full)[None, None]),
        *_block_lists(is_full[None, None]),
        mask_mod=lambda b, h, i, j: (i - j <= left) & (j - i <= right),
    )


def layout_mask(layout: Tensor, block: int, flex_block: tuple[int, int]) -> BlockMask:
    """From a block layout. Every layout is looked up at one size, so that one compile serves all."""
    fine = layout.bool().repeat_interleave(block // FINEST, 0).repeat_interleave(block // FINEST, 1)
    tiles = fine.unflatten(1, (-1, flex_block[1] // FINEST)).unflatten(0, (-1, flex_block[0] // FINEST))[None, None]
    is_full = tiles.all((3, 5))
    return BlockMask.from_kv_blocks(
        *_block_lists(tiles.any((3, 5)) & ~is_full),
        *_block_lists(is_full),
        BLOCK_SIZE=flex_block,
        mask_mod=lambda b, h, i, j: fine[i // FINEST, j // FINEST],
    )


def _block_lists(chosen: Tensor) -> tuple[Tensor, Tensor]:
    return chosen.sum(-1).int(), chosen.int().argsort(dim=-1, descending=True, stable=True).int()


def _mask_mod(problem: Problem, rule: Rule | None) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    if rule is not None:
        return lambda b, h, i, j: rule(i, j)
    if problem.offset.shape[:2] == (1, 1):
        shared = problem.dense_mask()[0, 0]
        return lambda b, h, i, j: shared[i, j]
    group = problem.heads // problem.offset.shape[1]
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
