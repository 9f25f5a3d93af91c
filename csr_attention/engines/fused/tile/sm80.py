"""The tile engine's back end for compute capability 8.0 and up: `mma.sync`. See kernels/tile/sm80/consumer.cuh."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from ..variants import Pass, Variant
from . import builds
from .builds import WARP, WARPGROUP, WIDE_BYTES, Build, Layout, has_bias, is_narrow, key_roles, panel_bytes
from .plan import TILE

CYCLES = {64: (3000, 3500), 128: (4200, 7000), 256: (7000, 14_000), 512: (15_000, 28_000)}
"""By the bytes of a line, rounded up to a power of two."""
CHANNELS = 256
"""The most whose sums a consumer has registers for."""

REGISTERS, MOST_REGISTERS = 65_536, 256
"""Of a multiprocessor, and of a thread."""
USUAL_REGISTERS, FEWEST_REGISTERS, OPTION_REGISTERS = 64, 40, 24
"""What a thread takes beside its sums, cells and operands; what wide heads and the thinnest stages make do with; and
what options or scattering add."""
WIDE_SPILL = 8
"""Wide heads may have this many too few: a small spill is quicker than the thinnest rounds."""
THINNEST = TILE // 4
ROUNDS = 2
"""In shared memory at a time. A third gained nothing."""
BUSY_WARPS = 8
"""With fewer on a multiprocessor, nothing runs while a warp waits."""
RESERVED_BYTES = 1024
"""The shared memory that each block costs beside its own, which also comes in multiples of this."""


class Shape(NamedTuple):
    """How a block runs a pass."""

    stage_lines: int
    held_in_registers: int  # how many of a band's matrices
    roles: int = 1
    senders: int = 1  # the stages in a round


class Footprint(NamedTuple):
    """Of one block."""

    threads: int
    registers: int  # for each thread, about
    shared_bytes: int

    def blocks(self, shared_bytes: int) -> int:
        """How many fit a multiprocessor that can give one block `shared_bytes`."""
        by_registers = REGISTERS // (self.threads * min(self.registers, MOST_REGISTERS))
        return min(by_registers, (shared_bytes + RESERVED_BYTES) // (self.shared_bytes + RESERVED_BYTES))


class MmaSync(NamedTuple):
    shared_bytes: int  # the most that a block can have

    def serves(self, variant: Variant) -> bool:
        return variant.row_bytes <= WIDE_BYTES

    def most_bands(self, variant: Variant) -> tuple[int, int]:
        return _most_bands(variant, self.shared_bytes)

    def can_relay(self, variant: Variant) -> bool:
        return False

    def cycles(self, variant: Variant) -> tuple[float, float]:
        return CYCLES[max(64, 1 << (variant.row_bytes - 1).bit_length())]

    def build(self, which: Pass, variant: Variant, layout: Layout) -> Build:
        return _build(which, variant, layout, self.shared_bytes)  # type: ignore[arg-type]


@functools.cache
def _most_bands(variant: Variant, shared_bytes: int) -> tuple[int, int]:
    """Two only where one must make do with few warps or thin stages: separate blocks hide each other's waits best."""

    def merit(which: Pass, bands: int) -> tuple[int, ...]:
        layout = Layout(bands=bands)
        return _merit(which, variant, layout, shared_bytes, shape_of(which, variant, layout, shared_bytes))

    is_tall, key_is_tall = (merit(which, 2) > merit(which, 1) for which in (Pass.QUERY, Pass.KEY))
    return 2 if is_tall else 1, 2 if key_is_tall and key_roles(variant, CHANNELS) == 1 else 1


def shape_of(which: Pass, variant: Variant, layout: Layout, shared_bytes: int) -> Shape:
    return max(_shapes(which, variant, layout), key=functools.partial(_merit, which, variant, layout, shared_bytes))


def _merit(which: Pass, variant: Variant, layout: Layout, shared_bytes: int, shape: Shape) -> tuple[int, ...]:
    """A block must fit, should not spill, and then keep enough warps busy with rounds that are not the thinnest."""
    needs = footprint(which, variant, layout, shape)
    warps, spilled = needs.blocks(shared_bytes) * needs.threads // WARP, max(needs.registers - MOST_REGISTERS, 0)
    harm = max(spilled - (0 if is_narrow(variant) else WIDE_SPILL), 0)
    return warps > 0, -harm, min(warps, BUSY_WARPS), shape.stage_lines * shape.senders > THINNEST, -spilled


def _shapes(which: Pass, variant: Variant, layout: Layout) -> Iterator[Shape]:
    """Shared memory's bandwidth bounds the products, so those that read it least come first, and win ties."""
    roles = key_roles(variant, CHANNELS) if which == Pass.KEY else 1
    every = 0 if layout.scatter else 1 if which == Pass.FORWARD else 2
    heights = (TILE, TILE // 2) if layout.scatter else (TILE, TILE // 2, THINNEST)
    has_senders = variant.dtype.itemsize == 2 and which != Pass.FORWARD and not layout.scatter
    holding_less = itertools.product(heights, reversed(range(every)))
    for lines, held in [*itertools.product(heights, [every]), *holding_less]:
        rounds = [each for each in heights if each >= lines] if has_senders else [lines]
        yield from (Shape(lines, held, roles, round_lines // lines) for round_lines in rounds)


def footprint(which: Pass, variant: Variant, layout: Layout, shape: Shape) -> Footprint:
    dims, panel = (variant.key_dim, variant.value_dim), panel_bytes(variant)
    line_bytes = [_round_up(dim * variant.dtype.itemsize, panel) for dim in dims]
    held = line_bytes[:1] if which == Pass.FORWARD else line_bytes
    in_registers, in_shared = held[: shape.held_in_registers], held[shape.held_in_registers :]

    own = max if shape.roles > 1 else sum  # a role has one matrix of each pair
    sums = (dims[1], dims[0], own(dims))[which]
    passing = own([shape.stage_lines] * len(held)) + layout.scatter * max(dims)  # cells, and the sums to scatter
    registers = (sums + passing + own([0, *in_registers]) // 4) * TILE // WARPGROUP
    registers += USUAL_REGISTERS if is_narrow(variant) and shape.stage_lines > THINNEST else FEWEST_REGISTERS
    registers += OPTION_REGISTERS * bool(variant.features or layout.scatter)

    rows = TILE * layout.bands
    lines = rows if which == Pass.KEY else rows // layout.pack
    words = shape.stage_lines * (2 * (which == Pass.KEY) + ("dropout" in variant.features))
    metadata = (8 + 17 * has_bias(variant)) * lines + 4 * (TILE + words) + 16
    stash = 2 * TILE * TILE * (1 if which == Pass.KEY else 2) * layout.scatter
    stash += 4 * TILE * shape.stage_lines * (shape.roles > 1)
    task = 4 * lines + 64
    stages = ROUNDS * shape.senders * (shape.stage_lines * sum(line_bytes) + metadata)
    shared = stages + rows * sum(in_shared) + stash + task
    return Footprint(layout.bands * shape.roles * WARPGROUP, _round_up(registers, 8), _round_up(shared, RESERVED_BYTES))


@functools.cache
def _build(which: Pass, variant: Variant, layout: Layout, shared_bytes: int) -> Build:
    shape = shape_of(which, variant, layout, shared_bytes)
    needs = footprint(which, variant, layout, shape)
    blocks, lines_at_once = needs.blocks(shared_bytes), 16 * WARP // panel_bytes(variant)
    assert blocks > 0, "every variant that is served has a shape that fits 99 KB"
    if not is_narrow(variant):  # more would leave each thread no more than the fewest registers
        blocks = min(blocks, BUSY_WARPS * WARP // needs.threads)
    copy_warps = min(needs.threads // WARP // shape.senders, shape.stage_lines // lines_at_once)
    macros = {**shape._asdict(), "blocks": blocks, "copy_warps": copy_warps, "streams_outputs": False}
    kernel = builds.kernel(which, variant, layout, macros, back_end=80, shared_bytes=needs.shared_bytes)
    return Build(kernel, needs.threads, blocks)


def _round_up(size: int, step: int) -> int:
    return size + -size % step
