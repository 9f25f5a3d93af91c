"""Makes block masks, and remembers each one's pattern while the mask, and all that it captures, is unchanged."""

import copy
import weakref
from typing import Any, NamedTuple

import torch
import torch.nn.attention.flex_attention as original
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from ... import patterns
from ...call import checks
from ...pattern import Pattern
from ...pattern.checks import check_positive
from ...pattern.conversions import check_block_size
from ...pattern.dependence import depends_on
from ...pattern.rules import Rule
from ...runtime.cache import Cache
from ...runtime.private import forbids_graph_breaks, opaque, unobserved
from ..eager import eager
from .fingerprint import Fingerprint, trace_of

_TABLES = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")


class _Converted(NamedTuple):
    fingerprint: Fingerprint
    varies: tuple[bool, bool]  # whether the rule tells apart the batch elements, and the heads, that share its blocks
    patterns: Cache[Pattern]  # by the batch and the heads


_converted: weakref.WeakKeyDictionary[BlockMask, _Converted] = weakref.WeakKeyDictionary()
_full: Cache[Pattern] = Cache(16)


def create_block_mask(
    mask_mod: Rule,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
) -> BlockMask:
    """torch's `BlockMask`, made without holding `Q_LEN` by `KV_LEN` values, and converted already."""
    create: Any = original.create_block_mask if forbids_graph_breaks() else _create
    parts = {} if separate_full_blocks else {"separate_full_blocks": False}  # which older releases of torch lack
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    return create(mask_mod, B, H, Q_LEN, KV_LEN, device, BLOCK_SIZE, **parts)


@eager
def _create(
    mask_mod: Rule,
    B: Any,
    H: Any,
    Q_LEN: int,
    KV_LEN: int,
    device: Any,
    BLOCK_SIZE: Any,
    separate_full_blocks: bool = True,
) -> BlockMask:
    if not callable(mask_mod):
        raise TypeError(f"mask_mod must be a function of (batch, head, query, key), got {type(mask_mod).__name__}")
    b, h = (1 if size is None else check_positive(name, size) for name, size in (("B", B), ("H", H)))
    m, n = check_positive("Q_LEN", Q_LEN), check_positive("KV_LEN", KV_LEN)
    height, width = block = check_block_size(BLOCK_SIZE)
    with opaque(), torch.inference_mode(False):  # so that the tables count their changes
        pattern = patterns.from_rule(mask_mod, m, batch=b, heads=h, num_keys=n, device=device)
        is_listed = pattern.to_block_layout(block)
        tables = _table(is_listed)
        if separate_full_blocks:
            has_gaps = (patterns.full(m, num_keys=n, device=device) - pattern).to_block_layout(block)
            has_gaps[:, :, m // height :] = has_gaps[:, :, :, n // width :] = True  # those that are cut short
            tables = _table(is_listed & has_gaps) + _table(~has_gaps)
        given: dict[str, Any] = dict(zip(_TABLES, tables))
        mask = BlockMask.from_kv_blocks(**given, BLOCK_SIZE=block, mask_mod=mask_mod, seq_lengths=(m, n))
        _current(mask).patterns.put((b, h), pattern)
    return mask


def _table(blocks: Tensor) -> list[Tensor]:
    """How many blocks each row has, and a row of all block numbers in which those come first."""
    return [blocks.sum(3, dtype=torch.int32), blocks.int().argsort(dim=3, descending=True, stable=True).int()]


@eager
def pattern_of(mask: Any, shape: tuple[int, int, int, int], device: torch.device) -> Pattern:
    """For a call of this `(B, H, M, N)`. Without a mask, every key is listed."""
    batch, heads, rows, keys = shape
    if mask is None:
        return _full.get((rows, keys, device), lambda: patterns.full(rows, num_keys=keys, device=device))
    b, h = check_mask(mask, shape, device)
    converted = _current(mask)
    sizes = (batch if converted.varies[0] else b, heads if converted.varies[1] else h)
    with opaque():
        return converted.patterns.get(sizes, lambda: Pattern.from_block_mask(_expanded(mask, *sizes)))


def check_mask(mask: Any, shape: tuple[int, int, int, int], device: torch.device) -> tuple[int, int]:
    """Returns its own batch and heads."""
    if not isinstance(mask, BlockMask):
        raise TypeError(f"block_mask must be a BlockMask, a Pattern or None, got {type(mask).__name__}")
    checks.check_device("block_mask", mask.kv_indices.device, device)
    (batch, heads, rows, keys), (b, h) = shape, _sizes(mask)
    if tuple(mask.seq_lengths) != (rows, keys) or b not in (1, batch) or h not in (1, heads):
        raise ValueError(
            f"block_mask has shape {(b, h, *mask.seq_lengths)}, but the call has (B, H, Q_LEN, KV_LEN) = {shape}; "
            "create the mask with those sizes, or with None for B or H"
        )
    return b, h


def _current(mask: BlockMask) -> _Converted:
    with unobserved():
        steps, tensors = trace_of(rule := mask.mask_mod, mask.kv_indices.device)
        steps += mask.seq_lengths, mask.BLOCK_SIZE
        tensors += [table for name in _TABLES if (table := getattr(mask, name)) is not None]
        found = _converted.get(mask)
        if found is None or not found.fingerprint.matches(steps, tensors):
            point = [mask.kv_indices.new_zeros((), dtype=torch.int64)] * 4
            by_batch, by_head = (size == 1 and depends_on(dim, rule, point) for dim, size in enumerate(_sizes(mask)))
            found = _converted[mask] = _Converted(Fingerprint(steps, tensors), (by_batch, by_head), Cache(4))
    return found


def _sizes(mask: BlockMask) -> tuple[int, ...]:
    return (1, 1, *mask.kv_indices.shape)[-4:-2]


def _expanded(mask: BlockMask, batch: int, heads: int) -> BlockMask:
    """FlexAttention asks the rule about each batch element and head, even those that share their blocks."""
    mask = copy.copy(mask)
    for name in _TABLES:
        if (table := getattr(mask, name)) is not None:
            setattr(mask, name, table.expand(batch, heads, *table.shape[-2 if "indices" in name else -1 :]))
    return mask
