"""Dropout from a counter-based hash, so that no mask is stored. kernels/common/dropout.cuh is the same in CUDA."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..runtime.private import apply, saved_primals

_WORD = 0xFFFFFFFF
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


def keeps(dropout: Dropout, head: Tensor, entry: Tensor) -> Tensor:
    """Whether these slots are kept. `head` counts through the batch; both are int64, and they broadcast."""
    seed = dropout.seed
    return _mix(_mix(entry ^ (seed & _WORD)) ^ _mix(head ^ (seed >> 32))) >= threshold(dropout)


def drop(weights: Tensor, dropout: Dropout) -> Tensor:
    """Applies dropout to `[B, H, E]` weights, differentiably."""
    return apply(_Drop, weights, dropout.seed, dropout.probability)


def _mix(x: Tensor) -> Tensor:
    """A 32-bit finaliser, with the constants of Chris Wellons's hash prospector. Products stay below 2**63."""
    x = ((x ^ x >> 16) * 0x21F0AAAD) & _WORD
    x = ((x ^ x >> 15) * 0x735A2D97) & _WORD
    return x ^ x >> 15


class _Drop(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(weights: Tensor, seed: Tensor, probability: float) -> Tensor:
        batch, heads, entries = weights.shape
        dropout = Dropout(probability, seed)
        head = torch.arange(batch * heads, device=weights.device).view(batch, heads, 1)
        entry = torch.arange(entries, device=weights.device)
        return weights * keeps(dropout, head, entry) * gain(dropout)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        _, seed, ctx.probability = inputs
        ctx.save_for_backward(seed)
        ctx.save_for_forward(seed)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return drop(grad, Dropout(ctx.probability, *ctx.saved_tensors)), None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        with saved_primals(ctx) as (seed,):
            return drop(tangent, Dropout(ctx.probability, seed))
