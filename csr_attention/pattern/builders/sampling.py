"""Random patterns that depend on their arguments alone, and not on the device or torch's generator."""

import hashlib
import operator

import torch
from torch import Tensor

from .. import Pattern
from ..checks import check_count, check_positive
from ..limits import check_rows, check_total, index_work
from .positions import Device, Start, place
from .tables import TABLE_BYTES, table_pattern

_CHUNK = 1 << 20
_ROUNDS = 6


@index_work
def random(
    n: int,
    per_row: int,
    *,
    seed: int = 0,
    causal: bool = False,
    batch: int | None = None,
    heads: int = 1,
    num_keys: int | None = None,
    query_start: Start = None,
    device: Device = None,
) -> Pattern:
    """Each query attends to `per_row` distinct keys at random, or to all if it has fewer to choose from.

    With `causal`, it chooses among those up to its position, and makes the same choice when decoding.
    """
    if isinstance(seed, bool) or not hasattr(seed, "__index__"):
        raise TypeError(f"seed must be an integer, got {seed!r}")
    where = place(n, num_keys, 0 if query_start is None and not causal else query_start, device)
    batch, heads, num_keys = where.batch_size(batch), check_positive("heads", heads), where.num_keys
    k = min(check_count("per_row", per_row), num_keys)
    check_total("entries", batch * heads * where.n * k, where.device, TABLE_BYTES)
    check_rows(batch * heads * where.n, where.device)
    position = where.positions().expand(batch, -1, -1)

    row_seed = position.new_tensor(int.from_bytes(hashlib.sha256(b"%d" % operator.index(seed)).digest()[:4], "big"))
    batch_index, head_index = (torch.arange(size, device=position.device) for size in (len(position), heads))
    for index in (batch_index[:, None, None], head_index[:, None], position):
        row_seed = _mix(_mix(row_seed) + index)
    visible = (position + 1).clamp(0, num_keys) if causal else torch.full_like(position, num_keys)
    choices = visible.expand_as(row_seed)
    table = torch.empty(row_seed.numel(), k, dtype=torch.int32, device=position.device)
    step = max(_CHUNK // max(k, 1), 1)
    for rows, seeds, sizes in zip(*(t.split(step) for t in (table, row_seed.flatten(), choices.flatten()))):
        rows.copy_(_sample(seeds, sizes, k))
    return table_pattern(table.view(*row_seed.shape, k), num_keys)


def _sample(seeds: Tensor, sizes: Tensor, k: int) -> Tensor:
    """`[rows, k]`: the start of a random permutation of each row's `0 .. size - 1`, with -1 past its end.

    A Feistel network permutes the smallest square that holds them; what lands outside goes through it again.
    """
    slots = torch.arange(k, device=seeds.device).expand(len(seeds), k)
    sides = sizes.double().sqrt().ceil().long().clamp(min=1)
    is_used = slots < sizes[:, None]
    table = _permute(slots, seeds[:, None], sides[:, None]).where(is_used, -1)
    row, slot = (table >= sizes[:, None]).nonzero(as_tuple=True)
    while len(row):
        table[row, slot] = again = _permute(table[row, slot], seeds[row], sides[row])
        is_outside = again >= sizes[row]
        row, slot = row[is_outside], slot[is_outside]
    return table


def _permute(values: Tensor, seeds: Tensor, sides: Tensor) -> Tensor:
    high, low = values // sides, values % sides
    for _ in range(_ROUNDS):
        seeds = _mix(seeds + 1)
        high, low = low, (high + _mix(low + seeds)) % sides
    return high * sides + low


def _mix(x: Tensor) -> Tensor:
    """A 32-bit hash, in int64 arithmetic that never overflows."""
    x = x & 0xFFFFFFFF
    for _ in range(2):
        x = x.bitwise_xor_(x >> 16).mul_(0x45D9F3B).bitwise_and_(0xFFFFFFFF)
    return x.bitwise_xor_(x >> 16)
