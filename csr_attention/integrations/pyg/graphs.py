"""Turns a graph into a `Pattern`, remembering it for as long as the graph's tensor lives unchanged."""

import threading
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary
from torch_geometric import EdgeIndex
from torch_geometric.utils import to_edge_index

from ...pattern import Pattern
from ...pattern.cache import CAPACITY
from ...runtime.private import unobserved


class _Entry(NamedTuple):
    pattern: Pattern
    state: Hashable
    copy: Tensor | None  # of the edges, where no version counter vouches for them


_entries = WeakIdKeyDictionary()  # graph -> whether its rows are the targets -> _Entry
_lock = threading.RLock()


@torch.compiler.disable
def pattern_of(graph: Tensor, targets: int, sources: int, *, flipped: bool, compare: bool = False) -> Pattern:
    """The pattern of an `edge_index`, in which row 0 holds the targets if `flipped`, or of a sparse `adj_t`.

    With `compare`, a remembered pattern is confirmed by the edges' contents even where they have a version counter.
    """
    graph = torch.func.debug_unwrap(graph)
    edges = _edges(graph)
    # On the CPU, NumPy can write behind the counter's back, and comparing costs little beside the layer.
    trusted = edges is graph and edges.is_cuda and not edges.is_inference() and not compare
    state = (targets, sources, edges.shape, (edges._version, edges.data_ptr(), edges.stride()) if trusted else None)
    with _lock:
        known = _entries.setdefault(graph, {})
        entry = known.get(flipped)
        if entry and entry.state == state and (trusted or torch.equal(entry.copy, edges)):
            return entry.pattern
        with unobserved():
            pattern = Pattern.from_edge_index(edges.flip(0) if flipped else edges, targets, sources)
            known[flipped] = _Entry(pattern, state, None if trusted else edges.clone())
        for oldest in list(_entries)[:-CAPACITY]:
            del _entries[oldest]
        return pattern


def _edges(graph: Tensor) -> Tensor:
    if graph.layout != torch.strided:
        return to_edge_index(graph)[0]
    return graph.as_tensor() if isinstance(graph, EdgeIndex) else graph
