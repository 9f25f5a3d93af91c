"""One record for each generation of GPU: all that the fused engines, and their estimates, know of the hardware."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import torch

from ...runtime import gpus
from ..structs import Gradients, Problem
from .job import Job
from .tile import sm90
from .tile.plan import Plan, Positions
from .variants import Pass


class TileBackEnd(Protocol):
    """One generation's tensor-core kernels. The planner, and the format of its plans, are the same for all."""

    MAX_DIM: int
    SECONDS: Mapping[int, tuple[float, float]]
    """By padded head dimension: a band's tile, and a band's start and finish, over all three passes."""

    def most_bands(self, dim: int, *, needs_positions: bool) -> tuple[int, int]:
        """The tallest window: in the forward and the query pass, and in the key pass."""

    def add_pass(
        self,
        job: Job,
        which: Pass,
        plan: Plan,
        positions: Positions | None,
        problem: Problem,
        grads: Gradients | None = None,
        *,
        scatter: bool = False,
    ) -> None: ...


class Architecture(NamedTuple):
    gather_bytes_per_second: float  # how fast the keys and values of entries arrive, mostly from L2
    gather_cache_bytes: float  # how much of node-major rows may be in use at a time, to stay in L2
    tiles: TileBackEnd | None


SM90 = Architecture(gather_bytes_per_second=8.5e12, gather_cache_bytes=56e6, tiles=sm90)
"""Hopper, with `wgmma` and TMA. The rates are an H100's."""

SM80 = SM90._replace(tiles=None)
"""Any other GPU from compute capability 8.0 on. No rates were measured on one, so it has Hopper's."""


def architecture_of(device: torch.device) -> Architecture:
    return SM90 if gpus.describe(device).capability == (9, 0) else SM80
