"""`ShardedPattern`: one rank's rows of a pattern, and who needs which keys."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..pattern import Pattern
from ..pattern.checks import check_count, check_layout
from ..pattern.scans import distinct
from ..runtime.private import unobserved
from . import parts
from .agreement import agreeing
from .channel import channel_of, from_every_rank
from .exchange import Route, all_to_all


class ShardedPattern:
    """This rank's share of a pattern whose rows and keys lie on the ranks of a group in consecutive runs.

    Every rank of the group builds one at the same time. Bad input on any of them raises on all.

    Args:
        local_pattern: This rank's rows, with columns numbered globally and `num_keys` the total over all ranks. It
            may be a pair `(offset, columns)`, so that a fault in the indices also raises on every rank.
        group: The process group; the default group if None.
        num_local_keys: How many keys this rank owns; as many as it has rows by default.

    Attributes:
        rows: The global numbers of this rank's rows, a `range`.
        keys: The global numbers of the keys that this rank owns, a `range`.
        shape: `(b, h, M, N)`, with the rows and keys of all ranks.
    """

    number = 0  # tells the patterns of a group apart, and is alike on its ranks

    def __init__(
        self,
        local_pattern: Pattern | tuple[Tensor, Tensor],
        group: dist.ProcessGroup | None = None,
        *,
        num_local_keys: int | None = None,
    ) -> None:
        self.group, rank = group, _rank_in(group)
        with agreeing(group), unobserved():
            num_rows = _count_rows(local_pattern)
            num_keys = num_rows if num_local_keys is None else check_count("num_local_keys", num_local_keys)
        row_runs, key_runs = map(runs, zip(*from_every_rank((num_rows, num_keys), group)))
        self.rows, self.keys = row_runs[rank], key_runs[rank]

        with agreeing(group) as facts, unobserved():
            pattern = _check_pattern(local_pattern, key_runs[-1].stop, group)
            self.outline = parts.outline(pattern, self.keys)
            self.own = parts.own_part(pattern, self.keys)
            self.halo = parts.halo(pattern, self.keys, self.rows.start)
            facts["the device type of local_pattern"] = pattern.device.type
        self.shape = (*pattern.shape[:2], row_runs[-1].stop, key_runs[-1].stop)
        self.device = pattern.device

        with unobserved():
            received = count_by_owner(self.halo.keys, key_runs)
            requests = from_every_rank(received, group)
            sent = [request[rank] for request in requests]
            requested = all_to_all(self.halo.keys, received, sent, group) - self.keys.start
            self.exported, rows = distinct(requested)  # the owned keys that any other rank lists
        self.route = Route(rows, sent, received, group)
        self.communicates = any(map(any, requests))
        self.number = channel_of(group).rounds

    @property
    def keys_sent(self) -> list[int]:
        """How many keys a call sends to each rank."""
        return list(self.route.sent)

    @property
    def keys_received(self) -> list[int]:
        """How many keys a call receives from each rank."""
        return list(self.route.received)

    def __repr__(self) -> str:
        return (
            f"ShardedPattern(shape={self.shape}, rows={self.rows}, keys={self.keys}, "
            f"sends={sum(self.route.sent)}, receives={sum(self.route.received)}, device='{self.device}')"
        )


def runs(counts: Sequence[int]) -> list[range]:
    """Consecutive ranges of these lengths, from 0."""
    return list(itertools.starmap(range, itertools.pairwise(itertools.accumulate(counts, initial=0))))


def count_by_owner(keys: Tensor, key_runs: Sequence[range]) -> list[int]:
    """How many of the ascending `keys` lie in each run."""
    bounds = keys.new_tensor([0, *(run.stop for run in key_runs)])
    return torch.searchsorted(keys, bounds).diff().tolist()


def _rank_in(group: dist.ProcessGroup | None) -> int:
    if not dist.is_initialized():
        raise RuntimeError(
            "ShardedPattern needs a process group: start the program with torchrun, "
            "and call torch.distributed.init_process_group() first"
        )
    if dist.get_rank(group) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not in group; only the group's members build its ShardedPattern")
    return dist.get_rank(group)


def _count_rows(local_pattern: Any) -> int:
    if isinstance(local_pattern, Pattern):
        return local_pattern.shape[2]
    if not isinstance(local_pattern, tuple | list) or len(local_pattern) != 2:
        raise TypeError(
            f"local_pattern must be this rank's Pattern or a pair (offset, columns), got {type(local_pattern).__name__}"
        )
    return check_layout(*local_pattern)[0].shape[2] - 1


def _check_pattern(local_pattern: Any, num_keys: int, group: dist.ProcessGroup | None) -> Pattern:
    pattern = local_pattern
    if not isinstance(pattern, Pattern):
        offset, columns = local_pattern
        pattern = Pattern(offset, columns, num_keys)
    if pattern.shape[3] != num_keys:
        raise ValueError(
            f"local_pattern is for {pattern.shape[3]} keys but the ranks own {num_keys} in all; give the Pattern the "
            "global num_keys, and pass num_local_keys unless each rank owns as many keys as it has rows"
        )
    backends = dist.get_backend_config(group)  # as in "cpu:gloo,cuda:nccl"
    if f"{pattern.device.type}:" not in backends:
        raise ValueError(
            f"local_pattern is on {pattern.device}, which group ({backends}) does not serve; "
            "move it to this rank's device with .to()"
        )
    return pattern
