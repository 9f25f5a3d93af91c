"""Patterns from an `edge_index`. Training on small graphs makes one in every step, so the host waits once at most."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from ..runtime.gpus import runs_kernels
from ..runtime.private import assert_when_run, is_traced, unobserved, unseen
from ..runtime.tracers import readable
from . import origin as origins
from . import unmeasured
from .arguments import check_integers
from .base import PatternBase
from .checks import Summary, check_count, check_extremes
from .limits import check_rows, check_total, index_work
from .storage import edges, few_edges
from .storage.cuda import Check, verdict_of, verdict_on_edges
from .storage.entries import Entries

Made = TypeVar("Made", bound=PatternBase)

EDGE_BYTES = 24
"""The least memory that sorting takes for each edge."""


@index_work
def from_edge_index(cls: type[Made], edge_index: Any, rows: int, keys: int | None, loops: int | None = None) -> Made:
    """The checked pattern. Given `loops`, the graph's own self loops become padding, and so many follow its edges."""
    edge_index, rows, keys = check_edges(edge_index, rows, keys, loops or 0)
    if not is_traced(edge_index) and runs_kernels(edge_index.device):
        with unobserved():
            edge_index = readable("edge_index", edge_index).as_subclass(Tensor)
            offset, columns, places, order, survey = _sorted(edge_index, rows, keys, loops)
            verdict = verdict_on_edges(edge_index, offset, keys) if survey is None else verdict_of(survey, offset)
            if pattern := cls._of_check(Check(offset, columns, keys, verdict), order, _origin(places, order)):
                return pattern
    check_ends(edge_index, rows, keys)  # on CUDA, only to name the fault
    offset, columns, places, order, _ = _sorted(edge_index.as_subclass(Tensor), rows, keys, loops)
    return cls._of(Entries(offset, columns, keys), order, _origin(places, order))


def quickly(cls: type[Made], edge_index: Tensor, rows: int, keys: int, loops: int | None) -> Made:
    """The same, but not measured, so that it waits only to see that the ends exist. Call it `unobserved`.

    For a few edges that wait also brings the greatest degrees, and if those are low, `gather` cuts no line.
    """
    edge_index, rows, keys = check_edges(edge_index, rows, keys, loops or 0)
    offset, columns, places, order, survey = _sorted(edge_index := edge_index.as_subclass(Tensor), rows, keys, loops)
    pattern, count = cls.__new__(cls), order.shape[0]
    pattern._order, pattern._origin = order, _origin(places, order)
    longest_row, longest_column = _confirm_ends(edge_index, rows, keys, survey) or (count, count)
    bounds = Summary(count, longest_row)
    pattern._keep(Entries(offset, columns, keys, bounds=bounds, may_repeat=True, longest_column=longest_column))
    return pattern


def _origin(places: Tensor | None, order: Tensor) -> origins.Origin:
    return origins.of_order(order, order.shape[0]) if places is None else origins.Origin(places, order.shape[0])


def _sorted(edge_index: Tensor, rows: int, keys: int, loops: int | None) -> list[Any]:
    """As `few_edges.of_edges`. Where torch does the sorting, the survey is None."""
    if few_edges.suits(edge_index, rows, keys, loops):
        return few_edges.of_edges(edge_index, rows, keys, loops, surveys=True)
    if loops is not None:
        return [*edges.of_edges(_with_new_loops(edge_index, loops), rows, keys), None]
    offset, columns, order = edges.of_sound_edges(edge_index, rows, keys)
    return [offset, columns, None, order, None]


def _confirm_ends(edge_index: Tensor, rows: int, keys: int, survey: Tensor | None) -> tuple[int, int] | None:
    """Returns the `survey`'s greatest degrees, if it was read. A capture cannot wait, so its graph asserts the ends."""
    if edge_index.is_cuda and torch.cuda.is_current_stream_capturing():
        for ends, size in zip(edge_index, (keys, rows)):
            assert_when_run((ends.clamp(0, size - 1) == ends).all(), "edge_index names a node that does not exist")
        return None
    if survey is not None:
        longest_row, _, has_strays, longest_column = survey.tolist()
        if not has_strays:
            return longest_row, longest_column
    check_ends(edge_index, rows, keys)
    return None


def check_ends(edge_index: Tensor, rows: int, keys: int) -> None:
    """In one transfer."""
    if edge_index.numel():
        sources, targets = zip(*torch.stack(edge_index.aminmax(dim=1)).tolist())
        check_extremes("edge_index[0] (the sources)", sources, keys, "num_keys")
        check_extremes("edge_index[1] (the targets)", targets, rows, "num_queries")


def unchecked(cls: type[Made], edge_index: Any, num_queries: int, num_keys: int | None) -> Made:
    with unseen():
        edge_index, rows, keys = check_edges(edge_index, num_queries, num_keys)
        count = edge_index.shape[1]
        return unmeasured.make(cls, "edges", [edge_index], unmeasured.Form(rows, keys, count, edges=count, repeats=1))


def _with_new_loops(edge_index: Tensor, count: int) -> Tensor:
    """Loops for the first `count` nodes follow the edges. Those that were there keep their places, as -1."""
    loops = torch.arange(count, dtype=edge_index.dtype, device=edge_index.device).expand(2, -1)
    return torch.cat([edge_index.where(edge_index[0] != edge_index[1], -1), loops], 1)


def check_edges(edge_index: Any, num_queries: int, num_keys: int | None, added: int = 0) -> tuple[Tensor, int, int]:
    """All that can be seen without reading a value."""
    edge_index = check_integers("edge_index", edge_index)
    if edge_index.dim() != 2 or edge_index.shape[0] != 2:
        raise ValueError(
            f"edge_index must be [2, edges], sources above targets, got {list(edge_index.shape)}; "
            "for a list of pairs pass its transpose"
        )
    rows = check_count("num_queries", num_queries)
    keys = rows if num_keys is None else check_count("num_keys", num_keys)
    check_rows(rows, edge_index.device)
    check_total("entries", edge_index.shape[1] + added, edge_index.device, EDGE_BYTES)
    return edge_index.expand(2, -1), rows, keys  # which unwraps PyG's `EdgeIndex`
