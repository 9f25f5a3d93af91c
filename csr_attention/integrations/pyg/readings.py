"""Warns where the layer reads a `Pattern` otherwise than PyG would read the edges that it was built from."""

import warnings
import weakref

import torch
from torch import nn

from ...pattern import Pattern

FLOW = (
    "flow='target_to_source' does not turn a Pattern round: its rows are always the targets. Unless you allowed for "
    "that, build it from edge_index.flip(0)"
)
ORDER = (
    "edge_attr and the returned weights follow this Pattern's order (its entries, if .order is None), and not the "
    "edges that it was first built from. Unless you allowed for that, pass pattern.to_edge_index() with "
    "pattern.align(edge_attr)"
)

_warned: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


def warn_once(layer: nn.Module, pattern: Pattern, *, flipped: bool, per_edge: bool) -> None:
    """Each layer gives each warning once. `per_edge` says whether the call takes or returns a value for each edge."""
    if torch.compiler.is_compiling() or not pattern.is_checked:
        return
    if pattern.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return
    doubts = {FLOW: flipped, ORDER: per_edge}
    for message in [message for message in doubts if doubts[message] and message not in _warned.get(layer, ())]:
        if _flips_differently(pattern, per_edge) if message is FLOW else _aligns_differently(pattern):
            warnings.warn(message, stacklevel=4)
            _warned.setdefault(layer, set()).add(message)


def _flips_differently(pattern: Pattern, per_edge: bool) -> bool:
    def build() -> bool:
        keys, rows = pattern.to_edge_index()
        size = pattern.shape[2]
        if per_edge:  # each edge's values would go the other way
            return not torch.equal(keys, rows)
        return not torch.equal((rows * size + keys).sort().values, (keys * size + rows).sort().values)

    if pattern.shape[2] != pattern.shape[3] or not pattern.is_measured:  # whose values are not waited for
        return True
    return pattern.derived(("flips differently", per_edge), build)


def _aligns_differently(pattern: Pattern) -> bool:
    """Values for another number of edges than were given cannot be mistaken for those."""

    def build() -> bool:
        origin = pattern._find_origin()
        if origin is None or origin.is_order or origin.count != pattern.num_slots:
            return False
        if not pattern.is_measured:
            return pattern.order is None
        read = torch.arange(origin.count, device=pattern.device) if pattern.order is None else pattern.order
        return bool(((origin.places != read) & pattern.listed).any())

    return pattern.derived("aligns differently", build)
