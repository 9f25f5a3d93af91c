"""One record for each generation of GPU: all that the fused engines, and their estimates, know of the hardware.

Rates are for one multiprocessor, whose number the device gives. Only Hopper's were measured. The others are the makers'
figures for a typical card, and an estimate needs no more than their ratios.
"""

from typing import NamedTuple

import torch

from ...runtime import gpus
from .tile.builds import BackEnd
from .tile.sm80 import MmaSync
from .tile.sm90 import Wgmma
from .variants import Variant

KB = 1024


class Architecture(NamedTuple):
    shared_bytes: int  # the most that a block can have
    clock_hz: float
    gather_bytes: float  # of the keys and values of entries, mostly from L2, in a cycle
    products: int = 0  # multiply-adds of 16-bit values into float32 on the tensor cores, in a cycle
    back_ends: tuple[BackEnd, ...] = ()  # the quickest first

    def serves(self, variant: Variant) -> bool:
        return any(each.serves(variant) for each in self.back_ends)

    def back_end(self, variant: Variant) -> BackEnd:
        return next(each for each in self.back_ends if each.serves(variant))


def _with_mma_sync(shared_bytes: int, clock_hz: float, gather_bytes: float, products: int) -> Architecture:
    return Architecture(shared_bytes, clock_hz, gather_bytes, products, (MmaSync(shared_bytes),))


ARCHITECTURES = {
    (7, 5): Architecture(64 * KB, clock_hz=1.4e9, gather_bytes=22),
    (8, 0): _with_mma_sync(163 * KB, clock_hz=1.41e9, gather_bytes=32, products=1024),
    (8, 6): _with_mma_sync(99 * KB, clock_hz=1.7e9, gather_bytes=20, products=256),
    (8, 9): _with_mma_sync(99 * KB, clock_hz=2.5e9, gather_bytes=20, products=256),
    (9, 0): Architecture(227 * KB, 1.755e9, gather_bytes=36.7, products=2048, back_ends=(Wgmma(), MmaSync(227 * KB))),
    (10, 0): _with_mma_sync(227 * KB, clock_hz=1.9e9, gather_bytes=36, products=1024),
    (12, 0): _with_mma_sync(99 * KB, clock_hz=2.4e9, gather_bytes=20, products=256),
}
"""By compute capability. Any other has the record of the one before it, and a later generation the last."""


def architecture_of(device: torch.device) -> Architecture:
    return of_capability(gpus.describe(device).capability)


def of_capability(capability: tuple[int, int]) -> Architecture:
    return ARCHITECTURES.get(capability) or ARCHITECTURES[max(known for known in ARCHITECTURES if known < capability)]


def seconds(device: torch.device, cycles: float) -> float:
    """For work that would keep one multiprocessor so long, spread over them all."""
    return cycles / (architecture_of(device).clock_hz * gpus.describe(device).multiprocessors)
