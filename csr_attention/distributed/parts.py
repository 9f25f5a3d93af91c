"""Splits one rank's pattern in two: the entries whose keys the rank owns, and those whose keys must be fetched."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..pattern import Pattern
from ..pattern.scans import prefix_sums
from ..pattern.storage.csr import per_head


class Part(NamedTuple):
    """Some of a rank's entries, as a pattern over just the keys at hand."""

    pattern: Pattern
    source: Tensor  # [b, h, E]: each slot's position in the rank's pattern; distinct within a head, padding included

    def pick(self, values: Tensor, batch: int, heads: int) -> Tensor:
        """This part's share of a per-entry tensor, `[B, H, E]` or `[B, H, E, D]`."""
        if self.source.shape[:2] == (1, 1):
            return values.index_select(2, self.source[0, 0])
        index = per_head(self.source.long(), heads)
        index = index[..., None] if values.dim() == 4 else index
        features = values.shape[3:]
        return values.expand(batch, heads, -1, *features).gather(2, index.expand(batch, heads, -1, *features))


class Halo(NamedTuple):
    """The entries that name other ranks' keys. Most rows of a well-cut pattern have none, and are left out."""

    part: Part
    rows: Tensor  # the rank's rows that `part` has, ascending
    keys: Tensor  # the global numbers of the keys that `part` has, ascending
    distance: Tensor  # [b, h, E]: each entry's global column minus its global row
    farthest: int  # no entry's distance is larger


def foreign_keys(pattern: Pattern, owned: range) -> Tensor:
    """The keys outside `owned` that any head lists, ascending."""
    return pattern.columns[_is_foreign(pattern, owned)].unique().long()


def outline(pattern: Pattern, owned: range) -> Pattern:
    """No entries, but the rank's numbers of rows, slots and owned keys: what a call's arguments have to fit."""
    return Pattern(torch.zeros_like(pattern.offset), pattern.columns, len(owned))


def own_part(pattern: Pattern, owned: range) -> Part:
    offset, columns, source = _select(pattern, pattern.listed & ~_is_foreign(pattern, owned))
    return Part(Pattern(offset, columns - owned.start, len(owned)), source)


def halo(pattern: Pattern, owned: range, first_row: int) -> Halo:
    offset, columns, source = _select(pattern, _is_foreign(pattern, owned))
    keys = foreign_keys(pattern, owned)
    rows = (offset.diff() > 0).flatten(0, 1).any(0).nonzero().flatten()
    offset = torch.cat([offset[..., rows], offset[..., -1:]], dim=2)
    compact = Pattern(offset, torch.searchsorted(keys, columns.long()), len(keys))
    distance = columns - (rows[compact.rows] + first_row).int()
    farthest = int(distance[compact.listed].max()) if compact.nnz else torch.iinfo(torch.int32).min
    return Halo(Part(compact, source), rows, keys, distance, farthest)


def _is_foreign(pattern: Pattern, owned: range) -> Tensor:
    return pattern.listed & ((pattern.columns < owned.start) | (pattern.columns >= owned.stop))


def _select(pattern: Pattern, keep: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The offsets, columns and source positions of the entries in `keep`, `[b, h, E]`, in their order."""
    kept_before = prefix_sums(keep, torch.int32)
    offset = kept_before.gather(2, pattern.offset.long())
    source = (~keep).byte().argsort(dim=2, stable=True)[..., : int(offset.max())]
    return offset, pattern.columns.gather(2, source), source.int()
