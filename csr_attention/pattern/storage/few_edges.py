"""Sorts a short list of edges in one launch, where `edges` takes some twenty. See kernels/pattern/edges.cu."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...runtime.gpus import runs_kernels
from ...runtime.launch import Kernel
from ...runtime.recipe import Recipe, routine_for
from ...runtime.structs import Pointer

THREADS, EDGE_BYTES, SURVEY_INTS = 1024, 8, 4
MOST_SLOTS, MOST_NODES = 1 << 16, (1 << 16) - 1
"""One block takes about as long over so many as the host does over torch's sort, and their cells fit 32 bits."""


class EdgeList(NamedTuple):
    ends: Pointer
    end_stride: int
    edge_stride: int
    count: int  # type: ignore[assignment]
    slots: int
    rows: int
    keys: int
    drops_loops: bool


SORT_EDGES = Kernel("pattern/edges.cu", "sort_edges", {}, (EdgeList,))


def suits(edge_index: Tensor, rows: int, keys: int, loops: int | None = None) -> bool:
    is_short = 0 < edge_index.shape[1] <= MOST_SLOTS - (loops or 0)
    return is_short and 0 < rows <= MOST_NODES and 0 < keys <= MOST_NODES and runs_kernels(edge_index.device)


def of_edges(edge_index: Tensor, rows: int, keys: int, loops: int | None = None, *, surveys: bool = False) -> list[Any]:
    """As `edges.of_edges`, with the `loops` of `from_edge_index`.

    A caller that `surveys` gets one more tensor: a `Report`, whose faults are edges that stray out of range, and the
    longest column. It must refuse strays, so only dropped loops are padding, and without `loops`, `places` is None.
    """
    ends, device, count = edge_index.long(), edge_index.device, edge_index.shape[1]

    def declare(edges: EdgeList, surveys: bool) -> Recipe:
        recipe, slots, has_places = Recipe(device), edges.slots, edges.drops_loops or not surveys
        offset, columns = (recipe.output((1, 1, size), torch.int32).address for size in (edges.rows + 1, slots))
        places = recipe.output((1, 1, slots), torch.int32).address if has_places else None
        recipe.skip_outputs(not has_places)
        order = recipe.output((slots,), torch.int64).address
        survey = recipe.output((SURVEY_INTS,), torch.int32).address if surveys else None
        room = recipe.scratch(max(2 * EDGE_BYTES * slots, torch.int32.itemsize * edges.keys))
        results = {"offset": offset, "columns": columns, "places": places, "order": order, "survey": survey}
        recipe.launch(SORT_EDGES, 1, THREADS, list=edges, room=room, **results)
        return recipe

    end_stride, edge_stride = ends.stride()
    edges = EdgeList(ends, end_stride, edge_stride, count, count + (loops or 0), rows, keys, loops is not None)
    return routine_for(SORT_EDGES, device, declare, edges, surveys).run([])
