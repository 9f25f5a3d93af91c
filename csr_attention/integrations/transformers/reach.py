"""How far a transformers mask function lets a query see, found without asking it about every pair."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

MaskFunction = Callable[..., Any]
"""`(batch, head, query, key) -> attends`."""

ALL = 1 << 40
"""Further than any key."""

PROBES = 16
"""Each round of a search divides what is left into this many parts."""


class Reach(NamedTuple):
    """A query sees at most `back` keys before its own and `ahead` after it."""

    back: int = ALL
    ahead: int = ALL
    is_band: bool = False  # it sees all of those
    is_range: bool = False  # it sees consecutive keys, around its own


CAUSAL, BIDIRECTIONAL = Reach(ALL, 0, True, True), Reach(ALL, ALL, True, True)

# transformers builds a mask from closures, and all that one factory makes have the same code.
_ALL_OF = masking_utils.and_masks().__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_CHUNKS = masking_utils.chunked_overlay(1, torch.empty(0)).__code__
_DOCUMENTS = masking_utils.packed_sequence_mask_function(torch.empty(0)).__code__


def reach_of(function: MaskFunction, *, has_custom_parts: bool) -> Reach:
    if function is masking_utils.causal_mask_function:
        return CAUSAL
    if function is masking_utils.bidirectional_mask_function:
        return BIDIRECTIONAL
    if torch.compiler.is_dynamo_compiling():  # which cannot look into a closure
        return Reach(is_range=not has_custom_parts and function.__name__ == _ALL_OF.co_name)

    back, ahead, is_band, is_range = ALL, ALL, True, True
    for part in _parts(function):
        code = getattr(part, "__code__", None)
        if part is masking_utils.causal_mask_function:
            ahead = 0
        elif code is _WINDOW and (size := _window_size(part)) > 0:
            back = min(back, size - 1)
        elif code is _TWO_SIDED_WINDOW and (size := _window_size(part)) > 0:
            back, ahead = min(back, size), min(ahead, size)
        elif part is not masking_utils.bidirectional_mask_function:
            is_band = False
            is_range &= code is _CHUNKS or (code is _DOCUMENTS and not has_custom_parts)
    return Reach(back, ahead, is_band, is_range)


def _parts(function: MaskFunction) -> Iterator[MaskFunction]:
    """The functions that must all allow a pair."""
    if getattr(function, "__code__", None) is not _ALL_OF:
        yield function
        return
    for part in _captured(function):
        yield from _parts(part)


def _window_size(function: MaskFunction) -> int:
    size = _captured(function)
    return size if isinstance(size, int) else 0


def _captured(function: Any) -> Any:
    (cell,) = function.__closure__
    return cell.cell_contents


def farthest(function: MaskFunction, batch: int, position: Tensor, room: Tensor, sign: int, most: int) -> Tensor:
    """`[B, M]`: how many keys each query sees in one direction, where it sees consecutive ones.

    `position` is `[M]`, and `room` the keys that lie in that direction, at `most`.
    """
    element = torch.arange(batch, device=position.device)[:, None, None]
    position, room = position[None, :, None], room.clamp(min=0)[None, :, None]
    steps, strides = torch.arange(1, PROBES, device=position.device), [1]
    while strides[-1] * PROBES <= most:
        strides.append(strides[-1] * PROBES)
    found = torch.zeros_like(element + position)
    for stride in strides[::-1]:
        probes = found + stride * steps
        is_seen = function(element, element[:1], position, position + sign * probes.minimum(room))
        found = found + stride * (is_seen & (probes <= room)).sum(2, keepdim=True)
    return found[..., 0]
