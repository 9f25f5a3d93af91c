"""Patterns from FlexAttention's `mask_mod` functions and block masks."""

import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from . import conversions
from .checks import check_below
from .dependence import depends_on
from .limits import check_total
from .operations import Built, ragged
from .scans import chunks_of
from .storage import intervals, rectangles
from .storage.intervals import Intervals, drained
from .storage.protocol import Storage
from .storage.ragged import Ragged
from .storage.runs import RUN_BYTES, Runs

Rule = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

_CALLER = 5
"""The user's frame, above the warning's, the builder's and the two of `index_work`."""


def everywhere(rule: Rule, b: int, h: int, position: Tensor, num_keys: int) -> Iterator[Runs]:
    """Asks `rule` about every key, for the queries at `position`, a few rows at a time."""
    keys = torch.arange(check_total("keys", num_keys, position.device, 16), device=position.device)
    for rows in position.split(max(conversions.CHUNK // num_keys, 1)):
        line, starts, stops = _runs_of(_evaluate(rule, b, h, rows[None], keys[None])[0])
        found = Intervals(line * (num_keys + 1) + starts, line * (num_keys + 1) + stops)
        yield Runs.of_lines(*found.to_lines((1, 1, len(rows), num_keys)), 1, len(rows))


def within(rule: Rule, b: int, h: int, position: Tensor, head: Storage) -> Iterator[Runs]:
    """Asks `rule` about the entries of `head`, whose rows ascend, a few rows at a time."""
    for first, stop in chunks_of(head.row_lengths().flatten(), max(conversions.CHUNK // 8, 1)):
        entries = ragged(head.entries(range(first, stop)))
        if len(entries.columns):
            rows = position[first:stop][entries.rows()]
            entries = entries.where(_evaluate(rule, b, h, rows[:, None], entries.columns.long()[:, None]).flatten())
        yield intervals.of_entries(entries, is_ascending=True)


def collected(pieces: Iterator[Runs], shape: tuple[int, int, int, int], device: torch.device) -> Built:
    """Joins pieces that hold consecutive rows. Each waits in its smaller form until that of the whole is known."""
    kept: list[Any] = []
    runs = entries = 0
    for piece in pieces:
        runs, entries = runs + piece.starts.numel(), entries + piece.summary.nnz
        check_total("runs" if 2 * runs < entries else "entries", runs if 2 * runs < entries else entries, device)
        kept.append(piece if piece.is_smaller else piece.entries())
    is_compact, empty = 2 * runs < entries, torch.zeros(0, dtype=torch.int32, device=device)
    lengths, *ends = ([empty] for _ in range(3 if is_compact else 2))
    for piece in (kept.pop(0) for _ in range(len(kept))):
        if not is_compact:
            piece = piece.entries()
        elif not isinstance(piece, Runs):
            piece = intervals.of_entries(ragged(piece), is_ascending=True)
        for parts, tensor in zip((lengths, *ends), (piece.offset.diff(), *piece.tensors()[1:])):
            parts.append(tensor.flatten())
    counts = drained(lengths).long().view(shape[:3])
    found = [Ragged(counts, drained(parts), shape[3]) for parts in ends]
    return Runs.of_lines(found[0], found[1], 1, shape[2]) if is_compact else found[0]


def from_block_mask(mask: Any) -> Runs:
    """Full blocks as they are, and what `mask_mod` keeps of the others."""
    from torch.nn.attention.flex_attention import BlockMask, noop_mask

    if not isinstance(mask, BlockMask):
        raise TypeError(f"block_mask must be a BlockMask, got {type(mask).__name__}; see Pattern.from_block_layout")
    (m, n), (height, width) = mask.seq_lengths, mask.BLOCK_SIZE
    partial = _listed_blocks(mask.kv_num_blocks, mask.kv_indices, -(-n // width))
    b, h = partial.shape[:2]
    whole, parts = [], []
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        whole.append(_listed_blocks(mask.full_kv_num_blocks, mask.full_kv_indices, -(-n // width)))
    if mask.mask_mod is noop_mask or len(partial.columns) == 0:
        whole.append(partial)
    else:
        parts.append(Runs.of_lines(*intervals.union(*_partial_runs(mask, partial)).to_lines((b, h, m, n)), 1, m))
        row, key = partial.rows()[0] % partial.shape[2] * height, partial.columns[0].long() * width
        unstated = {"B=": b == 1, "H=": h == 1}
        warn_of_unstated_sizes(mask.mask_mod, row.clamp(max=m - 1), key, unstated, "create the block mask with {}")
    for blocks in whole:
        parts.append(rectangles.enlarged(intervals.of_entries(blocks, is_ascending=False), (height, width), m, n))
    return intervals.combined(intervals.union, parts, b, h)


def warn_of_unstated_sizes(rule: Rule, query: Tensor, key: Tensor, unstated: dict[str, bool], remedy: str) -> None:
    """`unstated` names the arguments for the batch and the heads, and says which were left out."""
    point = torch.zeros_like(query), torch.zeros_like(query), query, key
    for place, (word, (name, is_unstated)) in enumerate(zip(("batch element", "head"), unstated.items())):
        if is_unstated and depends_on(place, rule, point):
            message = f"mask_mod depends on the {word}, but every {word} will get the first one's mask"
            warnings.warn(f"{message}; {remedy.format(name)}", stacklevel=_CALLER)


def _listed_blocks(counts: Tensor, table: Tensor, limit: int) -> Ragged:
    while table.dim() < 4:
        counts, table = counts[None], table[None]
    is_listed = torch.arange(table.shape[3], device=table.device) < counts[..., None]
    columns = table[is_listed]
    check_below("block_mask.kv_indices", columns, limit, "the number of key blocks")
    return Ragged(is_listed.sum(3), columns.int(), limit)


def _partial_runs(mask: Any, blocks: Ragged) -> Iterator[Intervals]:
    (m, n), (height, width) = mask.seq_lengths, mask.BLOCK_SIZE
    (_, heads, block_rows, _), device, total = blocks.shape, blocks.columns.device, 0
    down, across = (torch.arange(side, device=device) for side in (height, width))
    corners = torch.stack([blocks.rows() % max(block_rows, 1) * height, blocks.columns.long() * width], 1)
    for head, own in enumerate(corners.split(blocks.lengths.sum(2).flatten().tolist())):
        for chunk in own.split(max(conversions.CHUNK // (height * width), 1)) if len(own) else ():
            rows, keys = chunk[:, :1] + down, chunk[:, 1:] + across
            keep = _evaluate(mask.mask_mod, head // heads, head % heads, rows.clamp(max=m - 1), keys.clamp(max=n - 1))
            line, starts, stops = _runs_of((keep & (rows < m)[:, :, None] & (keys < n)[:, None]).flatten(0, 1))
            total = check_total("runs", total + len(line), device, 4 * RUN_BYTES)
            origins = ((head * m + rows) * (n + 1) + chunk[:, 1:]).flatten()[line]
            yield Intervals(origins + starts, origins + stops)


def _runs_of(mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The row, the start and the stop of each run of True in a 2-D mask."""
    padded = pad(mask, (1, 1))
    rows, edges = (padded[:, 1:] != padded[:, :-1]).nonzero(as_tuple=True)
    return rows[::2], edges[::2], edges[1::2]


def _evaluate(rule: Rule, b: int, h: int, rows: Tensor, keys: Tensor) -> Tensor:
    """`[blocks, R, C]` for `rows`, `[blocks, R]`, and `keys`, `[blocks, C]`. The rule sees scalars, as it expects."""
    from torch.nn.attention.flex_attention import create_mask

    def in_block(zero: Tensor, block: Tensor, i: Tensor, j: Tensor) -> Tensor:
        keep = rule(zero + b, zero + h, rows[block, i], keys[block, j])
        if not isinstance(keep, Tensor) or keep.dtype != torch.bool or keep.dim():
            got = f"{keep.dtype} of shape {list(keep.shape)}" if isinstance(keep, Tensor) else type(keep).__name__
            raise TypeError(f"mask_mod(batch, head, query, key) must return one boolean as a tensor, got {got}")
        return keep

    return create_mask(in_block, 1, len(rows), rows.shape[1], keys.shape[1], rows.device)[0]
