"""How the fused kernels see a compact pattern. See kernels/common/runs.cuh."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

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


NO_RUNS = Runs()


def runs_of(pattern: stored.Pattern, *, with_lengths: bool = True) -> Runs:
    """Of a compact pattern. Only `with_lengths` can kernels count a row's entries, or find their positions."""
    storage = pattern.storage
    assert isinstance(storage, stored.Runs)

    def before() -> Tensor:
        return prefix_sums((storage.stops - storage.starts).flatten(), torch.int32)

    return Runs(
        offset=storage.offset,
        starts=storage.starts,
        stops=storage.stops,
        before=pattern.derived("keys before each run", before) if with_lengths else None,
        slots=storage.starts.shape[2],
        lines=storage.num_lines,
        height=min(storage.height, storage.num_rows),
        rows=storage.num_rows,
        keys=storage.num_keys,
    )


def indices_of(pattern: stored.Pattern) -> Sequence[Any]:
    """Every tensor by which kernels read a pattern's rows."""
    storage = pattern.storage
    return runs_of(pattern)[:4] if isinstance(storage, stored.Runs) else storage.tensors()
