"""Patterns from an `edge_index`. Training on small graphs makes one in every step, so the host waits once at most."""

from typing import Any, TypeVar

import torch
from torch import Tensor

from ..runtime.private import assert_when_run, unseen
from . import origin as origins
from . import unmeasured
from .arguments import check_integers
from .base import PatternBase
from .checks import Summary, check_count, check_extremes
from .limits import check_rows, check_total, index_work
from .storage import edges, few_edges
from .storage.entries import Entries

Made = TypeVar("Made", bound=PatternBase)

EDGE_BYTES = 24
"""The least memory that sorting takes for each edge."""


@index_work
def from_edge_index(cls: type[Made], edge_index: Any, rows: int, keys: int | None, loops: int | None = None) -> Made:
    """The checked pattern. Given `loops`, the graph's own self loops become padding, and so many follow its edges."""
    return cls._of(*checked_entries(edge_index, rows, keys, loops))


def quickly(cls: type[Made], edge_index: Tensor, rows: int, keys: int, loops: int | None) -> Made:
    """The same, but not measured, so that it waits only to see that the ends exist. Call it `unobserved`.

    For a few edges that wait also brings the greatest degrees, and if those are low, `gather` needs no plan.
    """
    edge_index, rows, keys = check_edges(edge_index, rows, keys, loops or 0)
    if few_edges.suits(edge_index := edge_index.as_subclass(Tensor), rows, keys, loops):
        offset, columns, places, order, survey = few_edges.of_edges(edge_index, rows, keys, loops, surveys=True)
    else:
        (offset, columns, places, order), survey = _sorted(edge_index, rows, keys, loops), None
    pattern, count = cls.__new__(cls), order.shape[0]
    pattern._order, pattern._origin = order, _origin(places, order)
    longest_row, longest_column = _confirm_ends(edge_index, rows, keys, survey) or (count, count)
    bounds = Summary(count, longest_row)
    pattern._keep(Entries(offset, columns, keys, bounds=bounds, may_repeat=True, longest_column=longest_column))
    return pattern


def checked_entries(
    edge_index: Any, num_queries: int, num_keys: int | None, loops: int | None = None
) -> tuple[Entries, Tensor, origins.Origin]:
    edge_index, rows, keys = check_edges(edge_index, num_queries, num_keys, loops or 0)
    edge_index = edge_index.as_subclass(Tensor)
    offset, columns, places, order = _sorted(edge_index, rows, keys, loops)
    least, last_source, last_target, *summary = _facts(edge_index, offset)
    if least < 0 or last_source >= keys or last_target >= rows:
        check_ends(edge_index, rows, keys)
    return Entries(offset, columns, keys, Summary(*summary)), order, _origin(places, order)


def _origin(places: Tensor | None, order: Tensor) -> origins.Origin:
    return origins.of_order(order, order.shape[0]) if places is None else origins.Origin(places, order.shape[0])


def _sorted(edge_index: Tensor, rows: int, keys: int, loops: int | None) -> list[Any]:
    """As `few_edges.of_edges`, in plain torch."""
    if loops is not None:
        return edges.of_edges(_with_new_loops(edge_index, loops), rows, keys)
    offset, columns, order = edges.of_sound_edges(edge_index, rows, keys)
    return [offset, columns, None, order]


def _confirm_ends(edge_index: Tensor, rows: int, keys: int, survey: Tensor | None) -> list[int]:
    """Returns the `survey`'s greatest degrees, if it was read. A capture cannot wait, so its graph asserts the ends."""
    if edge_index.is_cuda and torch.cuda.is_current_stream_capturing():
        for ends, size in zip(edge_index, (keys, rows)):
            assert_when_run((ends.clamp(0, size - 1) == ends).all(), "edge_index names a node that does not exist")
        return []
    may_have_strays, *degrees = [True] if survey is None else survey.tolist()
    if may_have_strays:
        check_ends(edge_index, rows, keys)
    return degrees


def check_ends(edge_index: Tensor, rows: int, keys: int) -> None:
    """In one transfer."""
    if edge_index.numel():
        sources, targets = zip(*torch.stack(edge_index.aminmax(dim=1)).tolist())
        check_extremes("edge_index[0] (the sources)", sources, keys, "num_keys")
        check_extremes("edge_index[1] (the targets)", targets, rows, "num_queries")


def _facts(edge_index: Tensor, offset: Tensor) -> list[int]:
    """The least index, the last source and target, the number of entries and the longest row, in one transfer."""
    offset = offset.flatten()
    edge_index = edge_index if edge_index.numel() else edge_index.new_zeros(2, 1)
    longest = offset.diff().amax(0, keepdim=True) if len(offset) > 1 else offset
    return torch.cat([edge_index.min()[None], edge_index.amax(1), offset[-1:], longest]).tolist()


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
    return edge_index, rows, keys
