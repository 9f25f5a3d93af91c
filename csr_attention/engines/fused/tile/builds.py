"""What a tile kernel is compiled for, and what a back end is. See kernels/tile/layout.cuh."""

from collections.abc import Mapping
from typing import Annotated, NamedTuple, Protocol

from ....runtime.launch import Kernel
from ....runtime.structs import Divisor, Pointer
from ....runtime.tensor_maps import TensorMap
from ...structs import Gradients, KeySums, Problem, Schedule, SplitBuffers
from ..marks import MarkedTiles
from ..runs import NO_RUNS, Runs
from ..variants import Pass, Variant
from .ends import QuerySums
from .plan import CondensedPlan, Plan, Positions

WARPGROUP, WARPS, WARP = 128, 4, 32
NARROW_BYTES, WIDE_BYTES = 256, 512
"""The longest lines that leave room for everything, and the longest that tiles take at all."""
LATENT = (576, 512)
"""But for these dimensions of a key and a value, on Hopper."""


class TilePlan(NamedTuple):
    streamed: Annotated[tuple[TensorMap, ...], 2]
    has_maps: bool
    pieces: Pointer
    piece_count: Divisor
    windows_per_pattern: Divisor
    task_count: int
    first_tail_task: int
    tail_splits: int
    split_count: int
    splits: SplitBuffers
    tasks_drawn: Pointer
    pace: Pointer
    schedule: Schedule
    sharing_batches: int
    bits: Pointer = None
    lines: Pointer = None
    columns: Pointer = None
    positions: Positions = Positions()
    runs: Runs = NO_RUNS
    marked: MarkedTiles = MarkedTiles()
    kept_bits: int = 0
    query_sums: QuerySums = QuerySums()
    squares: MarkedTiles = MarkedTiles()
    first_task: int = 0
    first_closing_task: int = 0
    closing_interleave: Divisor = Divisor.of(1)
    period: Divisor = Divisor.of(1)


class Layout(NamedTuple):
    """What a call's plan and tensors decide about a kernel, beside its variant."""

    format: type[Plan] = CondensedPlan
    bands: int = 1
    pack: int = 1
    scatter: bool = False
    value_is_key: bool = False
    indirect: bool = False  # whether a table of positions lies between a cell and its bias
    relays: bool = False
    slides: bool = False  # whether the relay has a period, whose code costs 2% of a step


class Build(NamedTuple):
    """A kernel, and how to launch it."""

    kernel: Kernel
    threads: int
    workers: int  # the tasks that a multiprocessor runs at a time
    is_persistent: bool = False  # whether each multiprocessor has one block, which draws tasks
    box: tuple[int, int] | None = None  # the lines and channels that TMA fetches at once, if it is to


class BackEnd(Protocol):
    """One way to load and multiply tiles. The planners, the masks, the softmax and the merging are the same for all."""

    def serves(self, variant: Variant) -> bool: ...

    def most_bands(self, variant: Variant) -> tuple[int, int]:
        """The tallest window: in the forward and the query pass, and in the key pass."""

    def can_relay(self, variant: Variant) -> bool:
        """Whether its key pass can find the query gradients too, in a fixed order."""

    def cycles(self, variant: Variant) -> tuple[float, float]:
        """Of one multiprocessor, over all three passes: for a band's tile, and for a band's start and finish."""

    def build(self, which: Pass, variant: Variant, layout: Layout) -> Build: ...


def is_latent(variant: Variant) -> bool:
    return (variant.key_dim, variant.value_dim) == LATENT


def is_narrow(variant: Variant) -> bool:
    return variant.row_bytes <= NARROW_BYTES


def has_bias(variant: Variant) -> bool:
    """The one option for which a cell must be traced to its entry."""
    return "bias" in variant.features


def key_roles(variant: Variant, room: int) -> int:
    """In the key pass a key's sums and its value's take a consumer each, unless one has `room` for all the channels."""
    return 1 if variant.key_dim + variant.value_dim <= room else 2


def panel_bytes(variant: Variant) -> int:
    """Lines are stored, and copied, this much at a time."""
    return 64 if variant.row_bytes <= 64 else 128


def kernel(
    which: Pass, variant: Variant, layout: Layout, shape: Mapping[str, int], *, back_end: int, shared_bytes: int
) -> Kernel:
    """`shape` has the back end's own macros."""
    named = {**layout._asdict(), **shape, "format": layout.format.__name__, "lanes": min(max(variant.vectors, 2), WARP)}
    defines = {name.upper(): value for name, value in named.items()}
    defines |= {**variant.defines(which), "BACK_END": back_end, "SHARED_BYTES": shared_bytes}
    name, structs = which.name.lower(), (Problem, Gradients, TilePlan, KeySums)
    return Kernel(f"tile/{name}.cu", f"tile_{name}", defines, structs, shared_bytes=shared_bytes)
