"""Cuts a whole pattern into shards and counts the bytes that they would exchange. Neither needs a process group."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..pattern import Pattern
from ..pattern.checks import check_count, check_positive
from ..pattern.scans import prefix_sums
from .parts import foreign_keys
from .sharded import count_by_owner, runs


class Traffic(NamedTuple):
    """Bytes for each rank in one forward pass. The backward pass moves as many, in the other direction."""

    sent: list[int]
    received: list[int]
    all_gather: list[int]  # what the rank would send if every other rank got all its keys

    @property
    def fraction(self) -> float:
        """All ranks' bytes as a share of an all-gather's."""
        return sum(self.sent) / max(sum(self.all_gather), 1)


def split_pattern(pattern: Pattern, ranks: int) -> list[Pattern]:
    """One run of rows for each rank, cut at the row boundaries nearest to equal numbers of entries.

    Columns keep their global numbers, and entries their order. A shard may be empty if one row outweighs a share.
    """
    if not isinstance(pattern, Pattern):
        raise TypeError(f"pattern must be a Pattern, got {type(pattern).__name__}; use Pattern(offset, columns)")
    ranks = check_positive("ranks", ranks)
    # Loads are scaled by `ranks` to stay in integers. Without entries, rows are the only load.
    loads = pattern.storage.row_lengths().sum((0, 1)) if pattern.nnz else torch.ones(pattern.shape[2])
    entries_before = prefix_sums(loads.cpu())
    before, targets = entries_before * ranks, entries_before[-1] * torch.arange(1, ranks)
    above = torch.searchsorted(before, targets)
    below = (above - 1).clamp(min=0)
    cuts = torch.where(targets - before[below] < before[above] - targets, below, above).tolist()
    return [pattern[start:stop] for start, stop in zip([0, *cuts], [*cuts, pattern.shape[2]])]


def traffic(shards: Sequence[Pattern], bytes_per_key: int, *, num_local_keys: Sequence[int] | None = None) -> Traffic:
    """What each rank would send and receive, beside what it would send in an all-gather.

    Args:
        shards: Each rank's pattern, as from `split_pattern`.
        bytes_per_key: The size of one key and its value: `B * Hkv * (D + Dv) * dtype.itemsize`.
        num_local_keys: How many keys each rank owns; as many as it has rows by default.
    """
    if not isinstance(shards, Sequence) or not shards or not all(isinstance(shard, Pattern) for shard in shards):
        raise TypeError("shards must be a list with one Pattern for each rank; use split_pattern(pattern, ranks)")
    size = check_count("bytes_per_key", bytes_per_key)
    counts = [shard.shape[2] for shard in shards] if num_local_keys is None else num_local_keys
    key_runs = runs([check_count("each of num_local_keys", count) for count in counts])
    if len(key_runs) != len(shards) or any(shard.shape[3] != key_runs[-1].stop for shard in shards):
        raise ValueError(
            f"num_local_keys must have a count for each of the {len(shards)} shards, adding up to every shard's number "
            f"of keys, {sorted({shard.shape[3] for shard in shards})}; got {list(counts)}"
        )
    requests = [count_by_owner(foreign_keys(shard, owned), key_runs) for shard, owned in zip(shards, key_runs)]
    return Traffic(
        sent=[size * sum(column) for column in zip(*requests)],
        received=[size * sum(row) for row in requests],
        all_gather=[size * len(owned) * (len(shards) - 1) for owned in key_runs],
    )
