"""The patterns of published models, as unions of simpler ones."""

from typing import Any

from .. import Pattern, operations
from ..checks import check_count, check_positive
from ..limits import check_total, index_work
from . import sampling, sequences
from .positions import Device, Start, place
from .sequences import Tokens
from .tables import TABLE_BYTES


@index_work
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


@index_work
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
    at = place(n, num_keys, query_start, device)
    reach, random = check_count("reach", reach), check_count("random", random)
    check_total("entries", at.rows * check_positive("heads", heads) * min(random, at.num_keys), at.device, TABLE_BYTES)
    near = sequences.window(n, reach, 0 if causal else reach, device=device, **where)
    where |= {"causal": causal, "device": near.device}
    hubs = sequences.global_tokens(n, global_tokens, **where)
    far = sampling.random(n, random, seed=seed, heads=heads, **where)
    return Pattern._of(operations.combined("union", [near.storage, hubs.storage, far.storage]))
