"""The patterns of published models, as unions of simpler ones."""

from typing import Any

from .. import Pattern, algebra
from ..checks import check_count
from . import sampling, sequences
from .positions import Device, Start
from .sequences import Tokens


def longformer(
    n: int,
    reach: int,
    *,
    global_tokens: Tokens = 1,
    dilation: int = 1,
    causal: bool = False,
    num_keys: int | None = None,
    query_start: Start = None,
    device: Device = None,
) -> Pattern:
    """A window of `reach` keys on each side, and global tokens: their positions, or a count of leading ones."""
    where: dict[str, Any] = {"num_keys": num_keys, "query_start": query_start}
    near = sequences.window(n, check_count("reach", reach), 0 if causal else reach, dilation, device=device, **where)
    return near | sequences.global_tokens(n, global_tokens, causal=causal, device=near.device, **where)


def bigbird(
    n: int,
    reach: int,
    *,
    global_tokens: Tokens = 2,
    random: int = 3,
    seed: int = 0,
    heads: int = 1,
    causal: bool = False,
    num_keys: int | None = None,
    query_start: Start = None,
    device: Device = None,
) -> Pattern:
    """`longformer`, and `random` keys a row that differ between `heads` and may fall on the others.

    For BigBird by blocks, count in blocks and pass the result to `Pattern.from_block_layout`.
    """
    where: dict[str, Any] = {"num_keys": num_keys, "query_start": query_start}
    near = sequences.window(n, check_count("reach", reach), 0 if causal else reach, device=device, **where)
    where |= {"causal": causal, "device": near.device}
    hubs = sequences.global_tokens(n, global_tokens, **where)
    far = sampling.random(n, check_count("random", random), seed=seed, heads=heads, **where)
    return Pattern._of(algebra.union(near._entries(), hubs._entries(), far._entries()))
