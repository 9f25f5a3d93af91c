"""Training steps at sizes that only a compact pattern reaches. Each builds its pattern anew, and reports its memory."""

import torch
from torch import Tensor

from csr_attention import Pattern, patterns

from ..case import Case, Entry, Layout, Setup
from ..ours import weighed
from ..reference import by_rule

WINDOW, SINKS, BLOCK = 4096, 4, 64


def million_window(s: Setup) -> Case:
    """1,048,576 tokens, with a causal window of 4,096 and four sink tokens."""
    n = s.rows(1 << 20, 1024)
    qkv = s.draw(Layout(1, 8, 128), n)

    def build() -> Pattern:
        sinks = patterns.global_tokens(n, SINKS, causal=True, device=s.device)
        return patterns.window(n, WINDOW - 1, device=s.device) | sinks

    def rule(i: Tensor, j: Tensor) -> Tensor:
        return (j <= i) & ((i - j < WINDOW) | (j < SINKS))

    return Case(qkv, by_rule(qkv, rule), lambda engine: weighed(qkv, build, engine), {})


def long_video(s: Setup) -> Case:
    """40 heads over 92,160 tokens, each of which picks a tenth of its 64 x 64 blocks."""
    n = s.rows(92_160, 640, BLOCK)
    qkv, side = s.draw(Layout(1, 40, 128), n), n // BLOCK
    table = torch.rand(1, 40, side, side, device=s.device).topk(max(side // 10, 1)).indices

    def build() -> Pattern:
        return patterns.blocks(table, BLOCK, num_keys=n, check=False)

    def rule(i: Tensor, j: Tensor) -> Tensor:
        picks = table[:, :, i.flatten() // BLOCK]
        return picks.new_zeros(*picks.shape[:3], side, dtype=torch.bool).scatter_(3, picks, True)[..., j // BLOCK]

    return Case(qkv, by_rule(qkv, rule), lambda engine: weighed(qkv, build, engine), {})


ENTRIES = {"million-window": Entry("largest", million_window, ()), "long-video": Entry("largest", long_video, ())}
