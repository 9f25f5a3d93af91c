"""How the fused kernels see a compact pattern. See kernels/common/runs.cuh."""

from typing import NamedTuple

import torch

from ... import pattern as stored
from ...pattern.scans import prefix_sums
from ...runtime.structs import Pointer


class Runs(NamedTuple):
    offset: Pointer = None
    starts: Pointer = None
    stops: Pointer = None
    before: Pointer = None
    slots: int = 0
    lines: int = 0
    height: int = 0
    rows: int = 0
    keys: int = 0
    last_position: int = 0


NO_RUNS = Runs()


def runs_of(pattern: stored.Pattern) -> Runs | None:
    """None for a pattern of entries."""
    storage = pattern.storage
    if not isinstance(storage, stored.Runs):
        return None

    def build() -> Runs:
        return Runs(
            offset=storage.offset,
            starts=storage.starts,
            stops=storage.stops,
            before=prefix_sums((storage.stops - storage.starts).flatten(), torch.int32),
            slots=storage.starts.shape[2],
            lines=storage.num_lines,
            height=min(storage.height, storage.num_rows),
            rows=storage.num_rows,
            keys=storage.num_keys,
            last_position=pattern.num_slots - 1,
        )

    return pattern.derived("runs for kernels", build)
