"""Turns a graph into a `Pattern`, remembered for as long as the graph's tensor lives unchanged, and back."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch_geometric import EdgeIndex
from torch_geometric.utils import to_edge_index

from ...call import checks
from ...pattern import Pattern, edge_lists
from ...pattern.stamps import Stamp
from ...runtime import tickets
from ...runtime.cache import Cache
from ...runtime.gpus import runs_kernels
from ...runtime.private import is_traced, same_for_all_examples, unobserved

MANY_EDGES = 1 << 20
"""A graph with more is worth measuring, since only that shows whether tensor cores would pay."""


class Reading(NamedTuple):
    """How a layer reads a graph."""

    targets: int
    sources: int
    flipped: bool = False  # whether row 0 of an `edge_index` holds the targets
    loops: int | None = None  # if given, the graph's own self loops are dropped, and so many new ones follow its edges


class _Entry(NamedTuple):
    pattern: Pattern
    reading: Reading
    stamp: Stamp
    owner: weakref.ref[Tensor]  # its callback drops the entry


_entries: Cache[_Entry] = Cache(256)


def check_graph(graph: Any, reading: Reading, device: torch.device) -> None:
    """Raises unless `graph` can join these nodes."""
    if not isinstance(graph, (Tensor, Pattern)):
        raise TypeError(f"edge_index must be a tensor, a SparseTensor or a Pattern, got {type(graph).__name__}")
    checks.check_device("edge_index", graph.device, device)
    sizes = reading.targets, reading.sources
    if isinstance(graph, Pattern):
        if graph.shape != (1, 1, *sizes):
            raise ValueError(f"a Pattern passed as edge_index must have shape {(1, 1, *sizes)}, got {graph.shape}")
    elif graph.layout != torch.strided and (reading.flipped or graph.shape[:2] != sizes):
        raise ValueError(
            f"a sparse edge_index must be [targets, sources], here {list(sizes)}, with flow='source_to_target'; "
            f"got {list(graph.shape)} and {'target_to_source' if reading.flipped else 'source_to_target'!r}"
        )


def can_convert(graph: Any) -> bool:
    """Whether a graph can become a `Pattern`. What records no operator of ours would keep it for every later graph."""
    if not isinstance(graph, Tensor) or torch.jit.is_tracing():
        return False
    if not is_traced(graph):
        return True
    return not torch.onnx.is_in_onnx_export() and (
        graph.layout == torch.strided or torch.compiler.is_dynamo_compiling()
    )


def pattern_of(graph: Tensor, reading: Reading) -> Pattern:
    """The pattern of an `edge_index` or of a sparse `adj_t`. Its `order` counts the edges, and then any new loops."""
    if graph.layout != torch.strided:
        return _of_adjacency(graph, reading._replace(flipped=True), torch.compiler.is_compiling())
    if not is_traced(graph):
        return _remembered(graph, reading, False)
    ticket, offset, columns, order = _convert_when_run(plain_edges(graph), *reading)
    pattern = Pattern(offset, columns, reading.sources)
    pattern._ticket, pattern._order = ticket, order
    return pattern


def _remembered(graph: Tensor, reading: Reading, compare: bool) -> Pattern:
    """With `compare`, it is confirmed by the contents: compiled code may refill a tensor and not count the write."""
    graph = same_for_all_examples("edge_index", graph)
    with unobserved():
        edges = plain_edges(graph) if graph.layout == torch.strided else to_edge_index(graph)[0]
        key, compare = (id(graph), reading.flipped, reading.loops is None), compare or edges is not graph
        entry = _entries.find(key)
        if entry and entry.reading == reading and entry.stamp.matches(edges, compare=compare):
            return entry.pattern
        targets, sources, flipped, loops = reading
        measures = not runs_kernels(edges.device) or edges.numel() > 2 * MANY_EDGES
        convert = edge_lists.from_edge_index if measures else edge_lists.quickly
        pattern = convert(Pattern, edges.flip(0) if flipped else edges, targets, sources, loops)
        forget = _entries.discard  # bound now, since module globals may be gone when a tensor dies at exit
        owner = weakref.ref(graph, lambda _: forget(key))
        return _entries.put(key, _Entry(pattern, reading, Stamp(edges, compare=compare), owner)).pattern


_of_adjacency = torch.compiler.disable(_remembered)


@torch.library.custom_op("csr_attention::pattern_of_graph", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _convert_when_run(edges: Tensor, targets: int, sources: int, flipped: bool, loops: int | None) -> list[Tensor]:
    """A ticket for the pattern, with its plans; and copies of its tensors, since a graph may overwrite them."""
    pattern = _remembered(edges, Reading(targets, sources, flipped, loops), True)
    assert pattern.order is not None
    return [tickets.issue(pattern), *(tensor.clone() for tensor in (*pattern.indices(), pattern.order))]


@_convert_when_run.register_fake
def _shapes(edges: Tensor, targets: int, sources: int, flipped: bool, loops: int | None) -> list[Tensor]:
    slots = edges.shape[-1] + (0 if loops is None else loops)
    indices = (edges.new_empty(1, 1, size, dtype=torch.int32) for size in (targets + 1, slots))
    return [tickets.blank(), *indices, edges.new_empty(slots, dtype=torch.int64)]


def plain_edges(graph: Tensor) -> Tensor:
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
