"""Cuts a rank's runs at the ends of the keys that it owns, without spelling them out."""

import torch
from torch import Tensor

from ..pattern import Runs
from ..pattern.storage.csr import rows_of
from ..pattern.storage.intervals import Intervals, union
from ..pattern.storage.stretches import stretches


def inside(runs: Runs, owned: range) -> Runs:
    """With the keys numbered from the first that is owned."""
    starts, stops = (ends.clamp(owned.start, owned.stop) - owned.start for ends in (runs.starts, runs.stops))
    return Runs(runs.offset, starts, stops, runs.height, runs.num_rows, len(owned)).without_empty()


def outside(runs: Runs, owned: range) -> Runs:
    """Each run leaves a piece below the owned keys and a piece above them."""
    starts, stops = (
        torch.stack([ends.clamp(max=owned.start), ends.clamp(min=owned.stop)], dim=3).flatten(2)
        for ends in (runs.starts, runs.stops)
    )
    return Runs(2 * runs.offset.long(), starts, stops, runs.height, runs.num_rows, runs.num_keys).without_empty()


def listed_keys(runs: Runs) -> Tensor:
    """Ascending."""
    starts, stops = union(Intervals(runs.starts.flatten().long(), runs.stops.flatten().long()))
    return stretches(starts, stops - starts).long()


def renumbered(runs: Runs, keys: Tensor) -> tuple[Tensor, Runs]:
    """The rows that have a run, and their runs among just `keys`, which are the listed ones."""
    has_runs = (runs.offset.diff() > 0).flatten(0, 1).any(0)
    rows = has_runs.repeat_interleave(runs.height)[: runs.num_rows].nonzero().flatten()
    offset = torch.cat([runs.offset[..., :-1][..., has_runs], runs.offset[..., -1:]], dim=2)
    starts, stops = (torch.searchsorted(keys, ends.long(), out_int32=True) for ends in (runs.starts, runs.stops))
    return rows, Runs(offset, starts, stops, runs.height, len(rows), len(keys))


def farthest(runs: Runs) -> int:
    """The most by which an entry's key exceeds its row. There must be an entry."""
    first_rows = rows_of(runs.offset, runs.starts.shape[2]).long() * runs.height
    return int((runs.stops - 1 - first_rows)[runs.stops > 0].max())
