"""How far a transformers mask function lets a query see, found without asking it about every pair."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from ...runtime.private import is_traced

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

_PLAIN = {masking_utils.causal_mask_function: CAUSAL, masking_utils.bidirectional_mask_function: BIDIRECTIONAL}

# transformers builds a mask from closures, and all that one factory makes have the same code.
_ALL_OF = masking_utils.and_masks().__code__
_ANY_OF = masking_utils.or_masks().__code__
_WINDOW = masking_utils.sliding_window_overlay(1).__code__
_TWO_SIDED_WINDOW = masking_utils.sliding_window_bidirectional_overlay(1).__code__
_CHUNKS = masking_utils.chunked_overlay(1, torch.empty(0)).__code__
_IMAGES = masking_utils.blockwise_overlay(torch.empty(0)).__code__
_DOCUMENTS = masking_utils.packed_sequence_mask_function(torch.empty(0)).__code__


def reach_of(function: MaskFunction, *, has_custom_parts: bool, may_wait: bool) -> Reach:
    """Unless it `may_wait` for the GPU, no tensor that the function holds is read."""
    # Dynamo cannot look into a closure. In torch 2.8 it cannot hash one either, and qualifies its name.
    if torch.compiler.is_dynamo_compiling() and not any(function is plain for plain in _PLAIN):
        return Reach(is_range=not has_custom_parts and function.__name__.split(".")[-1] == _ALL_OF.co_name)
    return _read(function, has_custom_parts, may_wait, widens=False)


def _read(function: MaskFunction, has_custom_parts: bool, may_wait: bool, *, widens: bool) -> Reach:
    """A function that only `widens` another need not let a query see its own key."""
    if function in _PLAIN:
        return _PLAIN[function]
    code = getattr(function, "__code__", None)
    if code is _ALL_OF or code is _ANY_OF:
        parts = [
            _read(part, has_custom_parts, may_wait, widens=code is _ANY_OF and index > 0)
            for index, part in enumerate(_captured(function))
        ]
        return _joined(parts, min if code is _ALL_OF else max)
    if code is _WINDOW and (size := _window_size(function)) > 0:
        return Reach(size - 1, ALL, True, True)
    if code is _TWO_SIDED_WINDOW and (size := _window_size(function)) > 0:
        return Reach(size, size, True, True)
    if code is _CHUNKS or (code is _DOCUMENTS and not has_custom_parts):
        return Reach(is_range=True)
    if (code is _DOCUMENTS or (code is _IMAGES and widens)) and may_wait and not is_traced(_captured(function)):
        groups = _captured(function).long()
        return _within_groups(groups if code is _IMAGES else groups - groups.min())
    return Reach()


def _joined(parts: list[Reach], pick: Callable[[Iterable[int]], int]) -> Reach:
    """Ranges that all hold a query's own key meet in a range, and add up to one."""
    if not parts:
        return Reach()
    backs, aheads, are_bands, are_ranges = zip(*parts)
    return Reach(pick(backs), pick(aheads), all(are_bands), all(are_ranges))


def _within_groups(groups: Tensor) -> Reach:
    """Of tokens that see those with their own number in `groups`, `[B, N]`. A negative one is in no group."""

    def stretches(numbers: Tensor) -> Tensor:
        return ((numbers >= 0) & (numbers.diff(prepend=numbers[:, :1] - 1) != 0)).sum()

    return Reach(is_range=bool(stretches(groups) == stretches(groups.sort().values)))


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
