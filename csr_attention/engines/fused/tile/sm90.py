"""The tile engine's back end for Hopper: `wgmma`, fed by TMA and `cp.async`. See kernels/tile/sm90/pipeline.cuh."""

import functools
from typing import NamedTuple

from ..variants import Pass, Variant
from . import builds
from .builds import WARPGROUP, WARPS, WIDE_BYTES, Build, Layout, has_bias, is_latent, is_narrow, key_roles, panel_bytes
from .plan import TILE, MarkedPlan

SHARED_BYTES = 227 * 1024
PANEL, COURIERS = 64, 2
CYCLES = {32: (2300, 3200), 64: (2600, 6700), 128: (3700, 13_400), 256: (7600, 27_000), 1024: (32_000, 60_000)}
"""By the head dimension, rounded up to a power of two."""
CHANNELS = 320
"""The most whose sums a consumer has registers for."""
LIGHT = frozenset(["masks", "sinks"])
"""The features that take few registers."""


class Shape(NamedTuple):
    """How a pass is laid out on a multiprocessor."""

    pipelines: int = 1
    held_stages: int = 1
    stage_lines: int = TILE
    roles: int = 1
    takes_turns: bool = False


class Wgmma:
    def serves(self, variant: Variant) -> bool:
        return variant.dtype.itemsize == 2 and (variant.row_bytes <= WIDE_BYTES or is_latent(variant))

    def most_bands(self, variant: Variant) -> tuple[int, int]:
        """As many warpgroups as fit in a multiprocessor's registers."""
        if not is_narrow(variant):
            return (1, 1) if is_latent(variant) else (2, 2 // key_roles(variant, CHANNELS))
        return (3, 3) if variant.dim <= PANEL else (2, 2) if has_bias(variant) else (3, 2)

    def can_relay(self, variant: Variant) -> bool:
        return variant.key_dim == variant.value_dim == 2 * PANEL and not has_bias(variant)

    def cycles(self, variant: Variant) -> tuple[float, float]:
        return CYCLES[max(32, 1 << (variant.dim - 1).bit_length())]

    def build(self, which: Pass, variant: Variant, layout: Layout) -> Build:
        return _build(which, variant, layout)  # type: ignore[arg-type]


def shape_of(which: Pass, variant: Variant, layout: Layout) -> Shape:
    if is_latent(variant):
        return Shape(stage_lines=32 if layout.value_is_key else 16, roles=2 if which == Pass.FORWARD else 3)
    takes_turns = layout.bands > 1 and not has_bias(variant)  # a turn should not wait for global memory
    if not is_narrow(variant):
        roles = key_roles(variant, CHANNELS) if which == Pass.KEY else 1
        is_short = layout.bands == 1 or key_roles(variant, CHANNELS) == 1
        has_room = which == Pass.FORWARD or roles > 1 or (which == Pass.QUERY and is_short)
        return Shape(stage_lines=TILE if has_room else TILE // 2, roles=roles, takes_turns=takes_turns)

    # Lines of two panels leave shared memory for two pipelines, and one held stage in the backward.
    has_two_panels = variant.dim > PANEL
    if layout.bands > 1:
        return Shape(held_stages=1 if has_two_panels and which != Pass.FORWARD else 2, takes_turns=takes_turns)
    # A bias leaves registers to spare only if it is the one option, and needs no table.
    has_plain_bias = variant.features == {"bias"} and layout == Layout()
    if has_two_panels or layout.scatter or (which == Pass.KEY and has_bias(variant) and not has_plain_bias):
        return Shape(pipelines=2)
    is_light = has_plain_bias or variant.features <= LIGHT
    return Shape(pipelines=4 if which == Pass.FORWARD and is_light else 3)


def holds_in_registers(which: Pass, variant: Variant, layout: Layout) -> bool:
    """Where there is room for a band's own lines, and it pays: not for one band, nor for three of two panels."""
    has_room = which != Pass.KEY and is_narrow(variant) and variant.features <= LIGHT
    return has_room and (layout.bands == 2 or (layout.bands == 3 and variant.dim <= PANEL))


@functools.cache
def _build(which: Pass, variant: Variant, layout: Layout) -> Build:
    shape = shape_of(which, variant, layout)
    copy_warps, streams_outputs = WARPS // shape.pipelines, which == Pass.QUERY and shape.stage_lines == TILE
    copy_warps -= COURIERS * layout.relays
    macros = {**shape._asdict(), "copy_warps": copy_warps, "streams_outputs": streams_outputs}
    macros["holds_in_registers"] = holds_in_registers(which, variant, layout)
    kernel = builds.kernel(which, variant, layout, macros, back_end=90, shared_bytes=SHARED_BYTES)
    box = shape.stage_lines // copy_warps, panel_bytes(variant) // variant.dtype.itemsize
    uses_tma = (layout.bands > 1 or layout.format is MarkedPlan) and box[0] % 8 == 0  # whole periods of the swizzle
    threads = (1 + shape.pipelines * layout.bands * shape.roles) * WARPGROUP
    return Build(kernel, threads, shape.pipelines, is_persistent=True, box=box if uses_tma else None)
