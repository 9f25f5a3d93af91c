"""Turns a graph into a `Pattern`, remembered for as long as the graph's tensor lives unchanged, and back."""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.utils import to_edge_index

from ...call import checks
from ...pattern import Pattern
from ...runtime.cache import Cache
from ...runtime.private import same_for_all_examples, unobserved, version_of


class _Entry(NamedTuple):
    pattern: Pattern
    state: Hashable
    copy: Tensor | None  # of the edges, where no version counter vouches for them
    owner: weakref.ref[Tensor]  # its callback drops the entry


_entries: Cache[_Entry] = Cache(256)


def check_graph(graph: Any, source: Any, target: Any, flow: str) -> None:
    """Raises unless `graph` can join these nodes."""
    for nodes in (source, target):
        if not isinstance(nodes, Tensor) or nodes.dim() != 2:
            found = list(nodes.shape) if isinstance(nodes, Tensor) else nodes
            raise ValueError(f"x must be [nodes, channels], or a pair of such tensors, got {found}")
    if not isinstance(graph, (Tensor, Pattern)):
        raise TypeError(f"edge_index must be a tensor, a SparseTensor or a Pattern, got {type(graph).__name__}")
    checks.check_device("edge_index", graph.device, target.device)
    sizes = (target.shape[0], source.shape[0])
    if isinstance(graph, Pattern):
        if graph.shape != (1, 1, *sizes):
            raise ValueError(f"a Pattern passed as edge_index must have shape {(1, 1, *sizes)}, got {graph.shape}")
    elif graph.layout != torch.strided and (flow == "target_to_source" or graph.shape[:2] != sizes):
        raise ValueError(
            f"a sparse edge_index must be [targets, sources], here {list(sizes)}, with flow='source_to_target'; "
            f"got {list(graph.shape)} and {flow!r}"
        )


@torch.compiler.disable
def pattern_of(graph: Tensor, targets: int, sources: int, *, flipped: bool, compare: bool = False) -> Pattern:
    """The pattern of an `edge_index`, in which row 0 holds the targets if `flipped`, or of a sparse `adj_t`.

    With `compare`, a remembered pattern is confirmed by the edges' contents even where they have a version counter.
    """
    graph = same_for_all_examples("edge_index", graph)
    with unobserved():
        edges = _edges(graph)
        # On the CPU, NumPy can write behind the counter's back, and comparing costs little beside the layer.
        trusted = edges is graph and edges.is_cuda and not edges.is_inference() and not compare
        stamp = (version_of(edges), edges.data_ptr(), edges.stride()) if trusted else None
        key, state = (id(graph), flipped), (targets, sources, edges.shape, stamp)
        entry = _entries.find(key)
        if entry and entry.state == state and (trusted or torch.equal(entry.copy, edges)):
            return entry.pattern
        pattern = Pattern.from_edge_index(edges.flip(0) if flipped else edges, targets, sources)
        forget = _entries.discard  # bound now, since module globals may be gone when a tensor dies at exit
        owner = weakref.ref(graph, lambda _: forget(key))
        return _entries.put(key, _Entry(pattern, state, None if trusted else edges.clone(), owner)).pattern


def _edges(graph: Tensor) -> Tensor:
    if graph.layout != torch.strided:
        return to_edge_index(graph)[0]
    return graph.as_tensor() if isinstance(graph, EdgeIndex) else graph


@torch.compiler.disable
def edges_of(pattern: Pattern, *, flipped: bool) -> tuple[Tensor, Tensor | None]:
    """The `edge_index` in the order of `edge_attr`, and each edge's row of `edge_attr` if some rows are padding."""

    def build() -> tuple[Tensor, Tensor | None]:
        edges = pattern.to_edge_index()
        rows = torch.arange(pattern.nnz, device=pattern.device)
        if pattern.order is not None:
            rows, entries = pattern.order[: pattern.nnz].sort()
            edges = edges[:, entries]
        return edges.flip(0) if flipped else edges, rows if pattern.is_padded else None

    return pattern.derived(("edge_index", flipped), build)
