"""Dropout from a counter-based hash, so that no mask is stored. kernels/common/dropout.cuh is the same in CUDA."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..pattern import Pattern
from ..pattern.repeats import has_repeats
from ..runtime.private import apply, saved_primals

_WORD, _HALF = 0xFFFFFFFF, 0x80000000
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # its multiples differ throughout both 32-bit halves, which the hash reads apart


class Dropout(NamedTuple):
    probability: float
    seed: Tensor  # one int64 on the call's device, so that a replayed CUDA graph draws a new one


def draw(probability: float, device: torch.device) -> Dropout:
    """A new seed from torch's generator for `device`."""
    return Dropout(probability, torch.randint(1 << 62, (1,), device=device))


def forked(dropout: Dropout | None, stream: int) -> Dropout | None:
    """A mask of its own for piece number `stream` of a call that is spread over processes, which drew one seed.

    It draws nothing, so the processes' generators stay in step.
    """
    if dropout is None:
        return None
    return Dropout(dropout.probability, dropout.seed ^ (stream * _GOLDEN_RATIO % (1 << 62)))


def threshold(dropout: Dropout) -> int:
    """Entries whose hash is below this are dropped."""
    return min(round(dropout.probability * 2**32), _WORD)


def gain(dropout: Dropout) -> float:
    """The factor on the entries that are kept."""
    return 1 / (1 - dropout.probability) if dropout.probability < 1 else 0.0


def row_words(dropout: Dropout, head: Tensor, row: Tensor) -> Tensor:
    """A random odd int32 for each row. `head` counts through the batch; both are int64, and they broadcast."""
    seed = dropout.seed
    return ((_mix(_mix(row ^ (seed & _WORD)) ^ _mix(head ^ (seed >> 32))) | 1) - _HALF).int()


def key_words(dropout: Dropout, key: Tensor) -> Tensor:
    """The same for each key. If the pattern `has_repeats`, an entry's slot stands for its key."""
    return (_mix((key + (dropout.seed >> 32)) & _WORD) | 1).int()


def keeps(dropout: Dropout, rows: Tensor, keys: Tensor) -> Tensor:
    """By the product of the words, which wraps. Half the range is off a row's, so that signed numbers compare right."""
    return rows * keys >= threshold(dropout) - _HALF


def drop(weights: Tensor, dropout: Dropout, pattern: Pattern) -> Tensor:
    """Applies dropout to `[B, H, E]` weights, differentiably."""
    if 0 in pattern.shape[:3]:
        return weights
    return apply(_Drop, weights, dropout.seed, dropout.probability, pattern)


def _mix(x: Tensor) -> Tensor:
    """A 32-bit finaliser, with the constants of Chris Wellons's hash prospector. Products stay below 2**63."""
    x = ((x ^ x >> 16) * 0x21F0AAAD) & _WORD
    x = ((x ^ x >> 15) * 0x735A2D97) & _WORD
    return x ^ x >> 15


class _Drop(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(weights: Tensor, seed: Tensor, probability: float, pattern: Pattern) -> Tensor:
        (batch, heads, entries), (_, h, rows, _) = weights.shape, pattern.shape
        dropout, arange = Dropout(probability, seed), partial(torch.arange, device=weights.device)
        of_rows = row_words(dropout, arange(batch * heads).view(batch, h, heads // h, 1), arange(rows))
        of_rows = of_rows.gather(3, pattern.rows.long()[:, :, None].expand(*of_rows.shape[:3], entries))
        of_keys = key_words(
            dropout, arange(entries) if has_repeats(pattern) else pattern.indices()[1][:, :, None].long()
        )
        return weights * keeps(dropout, of_rows, of_keys).flatten(1, 2) * gain(dropout)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _, seed, ctx.probability, ctx.pattern = inputs
        ctx.save_for_backward(seed)
        ctx.save_for_forward(seed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return drop(grad, Dropout(ctx.probability, *ctx.saved_tensors), ctx.pattern), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        with saved_primals(ctx) as (seed,):
            return drop(tangent, Dropout(ctx.probability, seed), ctx.pattern)
