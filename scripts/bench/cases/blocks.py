"""The compatibility layers for block layouts, beside what their users would otherwise run."""

import random
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from csr_attention.compat import deepspeed, triton

from ..case import Attend, Case, Contestant, Entry, Formula, Layout, Maker, NotApplicable, Setup, by_autograd
from ..peers import FLEX_BLOCKS, flex
from ..reference import by_rule

BLOCK, DENSITY = 64, 0.1
OPERATORS: dict[str, Any] = {
    "triton": (triton.matmul, triton.softmax),
    "deepspeed": (deepspeed.MatMul, deepspeed.Softmax),
}


def steps(library: str, batch: int, heads: int, dim: int, s: Setup) -> Case:
    """Product, softmax and product on a random tenth of the blocks, beside the same three over all of them."""
    n, scale, (matmul, softmax) = _tokens(s), dim**-0.5, OPERATORS[library]
    side = n // BLOCK
    layout = (torch.rand(heads, side * side).argsort(1) < max(round(DENSITY * side * side), 1)).view(heads, side, side)
    qkv = s.draw(Layout(batch, heads, dim, dtype=torch.float16), n)
    sdd, dsd, weigh = matmul(layout, BLOCK, "sdd", trans_b=True), matmul(layout, BLOCK, "dsd"), softmax(layout, BLOCK)

    def dense() -> Contestant:
        everywhere = _formula(qkv, torch.ones_like(layout), BLOCK)
        return by_autograd(lambda q, k, v: ((q * scale) @ k.mT).softmax(3) @ v, qkv, formula=everywhere)

    ours = partial(_on_auto, lambda q, k, v: dsd(weigh(sdd(q, k), scale=scale), v), qkv)
    return Case(qkv, _formula(qkv, layout, BLOCK), ours, {"dense": dense}, rounds=True)


def module(config: str, block: int, s: Setup) -> Case:
    """`SparseSelfAttention` with a config's defaults, beside FlexAttention at several block sizes."""
    random.seed(0)
    n, shape = _tokens(s), Layout(4, 16, 64, dtype=torch.float16) if s.device == "cuda" else Layout(1, 4, 64)
    sparsity = getattr(deepspeed, f"{config}SparsityConfig")(shape.heads, block)
    attention = deepspeed.SparseSelfAttention(sparsity, max_seq_length=n).to(s.device)
    qkv, layout = s.draw(shape, n), attention.master_layout[0]

    def with_small_blocks(size: tuple[int, int]) -> Contestant:
        return flex.with_small_blocks(qkv, flex.layout_mask(layout, block, size))

    others: dict[str, Maker] = {name: partial(with_small_blocks, size) for name, size in FLEX_BLOCKS.items()}
    others["flex"] = lambda: flex.flex(qkv, flex.layout_mask(layout, block, (flex.BLOCK, flex.BLOCK)))
    return Case(qkv, _formula(qkv, layout[None], block), partial(_on_auto, attention, qkv), others)


def _tokens(s: Setup) -> int:
    return s.tokens or max(s.rows(4096, 1024, 128), 384)  # BigBird's window spans three blocks


def _formula(qkv: Sequence[Tensor], layout: Tensor, block: int) -> Formula:
    layout = layout.bool().to(qkv[0].device)
    return by_rule(qkv, lambda i, j: layout[:, i // block, j // block][None])


def _on_auto(attend: Attend, qkv: Sequence[Tensor], engine: str) -> Contestant:
    if engine != "auto":
        raise NotApplicable("the compatibility layers choose their own engine")
    return by_autograd(attend, qkv)


ENTRIES = {
    f"{library}-{'x'.join(map(str, shape))}": Entry("blocks", partial(steps, library, *shape), ("dense",))
    for library in OPERATORS
    for shape in ((2, 16, 64), (2, 16, 128), (1, 8, 64))
} | {
    f"{config.lower()}-{block}": Entry("blocks", partial(module, config, block), ("flex", *FLEX_BLOCKS))
    for config in ("Fixed", "BigBird")
    for block in (16, 64, 128)
}
