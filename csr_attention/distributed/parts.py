"""Splits one rank's pattern in two: the entries whose keys the rank owns, and those whose keys must be fetched."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..pattern import Pattern, Runs
from ..pattern.scans import prefix_sums
from ..pattern.storage.csr import per_head
from . import compact

NO_DISTANCE = torch.iinfo(torch.int32).min


class Selection(NamedTuple):
    """A part's entries within a compact pattern. Only an option with a value for each entry needs their positions."""

    whole: Pattern
    owned: range
    is_foreign: bool

    def positions(self) -> Tensor:
        whole, owned, is_foreign = self
        return whole.derived(("part", owned, is_foreign), lambda: _select(whole, _among(whole, owned, is_foreign))[2])


class Part(NamedTuple):
    """Some of a rank's entries, as a pattern over just the keys at hand."""

    pattern: Pattern
    source: Tensor | Selection  # [b, h, E]: each slot's position in the rank's pattern; distinct within a head

    def pick(self, values: Tensor, batch: int, heads: int) -> Tensor:
        """This part's share of a per-entry tensor, `[B, H, E]` or `[B, H, E, D]`."""
        source = self.source if isinstance(self.source, Tensor) else self.source.positions()
        if source.shape[:2] == (1, 1):
            return values.index_select(2, source[0, 0])
        index = per_head(source.long(), heads)
        index = index[..., None] if values.dim() == 4 else index
        features = values.shape[3:]
        return values.expand(batch, heads, -1, *features).gather(2, index.expand(batch, heads, -1, *features))


class Halo(NamedTuple):
    """The entries that name other ranks' keys. Most rows of a well-cut pattern have none, and are left out."""

    part: Part
    rows: Tensor  # the rank's rows that `part` has, ascending
    keys: Tensor  # the global numbers of the keys that `part` has, ascending
    distance: Tensor | None  # [b, h, E]: each entry's global column minus its global row; None for a compact pattern
    farthest: int  # no entry's distance is larger


def foreign_keys(pattern: Pattern, owned: range) -> Tensor:
    """The keys outside `owned` that any head lists, ascending."""
    if isinstance(runs := pattern.storage, Runs):
        return compact.listed_keys(compact.outside(runs, owned))
    return pattern.columns[_among(pattern, owned, is_foreign=True)].unique().long()


def outline(pattern: Pattern, owned: range) -> Pattern:
    """A pattern with the heads and slots that per-entry options have to fit."""
    if pattern.is_compact:
        return pattern
    return Pattern(torch.zeros_like(pattern.offset), pattern.columns, len(owned))


def own_part(pattern: Pattern, owned: range) -> Part:
    if isinstance(runs := pattern.storage, Runs):
        return Part(Pattern._of(compact.inside(runs, owned)), Selection(pattern, owned, is_foreign=False))
    offset, columns, source = _select(pattern, _among(pattern, owned, is_foreign=False))
    return Part(Pattern(offset, columns - owned.start, len(owned)), source)


def halo(pattern: Pattern, owned: range, first_row: int) -> Halo:
    if isinstance(runs := pattern.storage, Runs):
        foreign = compact.outside(runs, owned)
        keys = compact.listed_keys(foreign)
        rows, renumbered = compact.renumbered(foreign, keys)
        part = Part(Pattern._of(renumbered), Selection(pattern, owned, is_foreign=True))
        return Halo(part, rows, keys, None, compact.farthest(foreign) - first_row if len(keys) else NO_DISTANCE)
    offset, columns, source = _select(pattern, _among(pattern, owned, is_foreign=True))
    keys = foreign_keys(pattern, owned)
    rows = (offset.diff() > 0).flatten(0, 1).any(0).nonzero().flatten()
    offset = torch.cat([offset[..., rows], offset[..., -1:]], dim=2)
    fetched = Pattern(offset, torch.searchsorted(keys, columns.long()), len(keys))
    distance = columns - (rows[fetched.rows] + first_row).int()
    farthest = int(distance[fetched.listed].max()) if fetched.nnz else NO_DISTANCE
    return Halo(Part(fetched, source), rows, keys, distance, farthest)


def _among(pattern: Pattern, owned: range, is_foreign: bool) -> Tensor:
    is_outside = (pattern.columns < owned.start) | (pattern.columns >= owned.stop)
    return pattern.listed & (is_outside == is_foreign)


def _select(pattern: Pattern, keep: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The offsets, columns and source positions of the entries in `keep`, `[b, h, E]`, in their order."""
    kept_before = prefix_sums(keep, torch.int32)
    offset = kept_before.gather(2, pattern.offset.long())
    source = (~keep).byte().argsort(dim=2, stable=True)[..., : int(offset.max())]
    return offset, pattern.columns.gather(2, source), source.int()
