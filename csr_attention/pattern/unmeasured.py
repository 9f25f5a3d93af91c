"""Patterns made with `check=False`, of which the host knows only what their shapes allow.

Their indices are as sound as any, since the makers here skip whatever is out of range. In a trace, one operator runs
the maker, and its ticket carries the pattern to the operators that use it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..runtime import tickets
from ..runtime.private import is_traced, unobserved
from ..runtime.tracers import readable
from .base import PatternBase
from .checks import Summary
from .origin import Origin, Table
from .storage import edges, few_edges, loops, tables
from .storage.entries import Entries
from .storage.runs import Runs

Made = TypeVar("Made", bound=PatternBase)


class Form(NamedTuple):
    """The sizes that a maker's tensors do not show."""

    rows: int
    keys: int
    longest_row: int  # a bound
    height: int = 1
    width: int = 1  # of a block
    edges: int = 0  # that an origin counts
    repeats: int = 0  # 1 if a row may list a key twice


_MAKERS: dict[str, Callable[..., list[Tensor]]] = {
    "keys": lambda form, table: tables.of_keys(table, form.keys),
    "blocks": lambda form, table: tables.of_blocks(table, form.keys, form.width),
    "ranges": lambda form, starts, stops: tables.of_ranges(starts, stops, form.keys),
    "edges": lambda form, edge_index: _of_edges(edge_index.as_subclass(Tensor), form.rows, form.keys),
    "with loops": lambda form, *tensors: loops.with_loops(*tensors),
    "without loops": lambda form, *tensors: loops.without_loops(*tensors),
}


def _of_edges(edge_index: Tensor, rows: int, keys: int) -> list[Tensor]:
    return (few_edges.of_edges if few_edges.suits(edge_index, rows, keys) else edges.of_edges)(edge_index, rows, keys)


def make(cls: type[Made], maker: str, tensors: Sequence[Tensor], form: Form) -> Made:
    """The pattern that one of `_MAKERS` makes of `tensors`."""
    pattern = cls.__new__(cls)
    pattern._store = None
    if is_traced(tensors[0]):
        ticket, *made = make_when_run(maker, list(tensors), list(form))
        storage, pattern._origin = _parts(maker, made, form)
        pattern._ticket = ticket
        pattern._hold(storage)
    else:
        tensors = [readable("edge_index" if maker == "edges" else "the table", tensor) for tensor in tensors]
        with unobserved():
            made = _MAKERS[maker](form, *tensors)
            storage, pattern._origin = _parts(maker, made, form)
            pattern._keep(storage)
    pattern._order = made[3] if maker == "edges" else None
    return pattern


def _parts(maker: str, made: Sequence[Tensor], form: Form) -> tuple[Entries | Runs, Origin | Table | None]:
    offset, first, *others = made
    b, h, slots = first.shape
    if maker in ("blocks", "ranges"):
        bounds = Summary(b * h * form.rows * form.longest_row, form.longest_row)
        width = form.width if maker == "blocks" else None
        return Runs(offset, first, others[0], form.height, form.rows, form.keys, known_width=width, bounds=bounds), None
    entries = Entries(
        offset, first, form.keys, bounds=Summary(b * h * slots, form.longest_row), may_repeat=form.repeats > 0
    )
    return entries, Table(others[0]) if maker == "keys" else Origin(others[0], form.edges) if others else None


@torch.library.custom_op("csr_attention::make_unmeasured", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def make_when_run(maker: str, tensors: list[Tensor], form: list[int]) -> list[Tensor]:
    """A ticket for the pattern, and its tensors."""
    from .core import Pattern  # which imports this module

    pattern = make(Pattern, maker, tensors, Form(*form))
    origin: Any = pattern._origin or ()
    order = [] if pattern._order is None else [pattern._order]
    held = *pattern._storage.tensors(), *origin[:1], *order
    return [tickets.issue(pattern), *(t.clone() if t.storage_offset() else t for t in held)]  # Inductor wants alignment


@make_when_run.register_fake
def _shapes(maker: str, tensors: list[Tensor], form: list[int]) -> list[Tensor]:
    first, *others = tensors
    if maker == "edges":
        indices = (first.new_empty(1, 1, size, dtype=torch.int32) for size in (form[0] + 1, *[first.shape[1]] * 2))
        return [tickets.blank(), *indices, first.new_empty(first.shape[1], dtype=torch.int64)]
    b, h, lines = first.shape[:3]
    if first.dim() == 4:
        slots = (b, h, lines * first.shape[3])
        shapes = [(b, h, lines + 1), slots, first.shape if maker == "keys" else slots]
    else:
        added = lines - 1 if maker == "with loops" else 0
        shapes = [first.shape, *((b, h, t.shape[2] + added) for t in others)]
    return [tickets.blank(), *(first.new_empty(shape, dtype=torch.int32) for shape in shapes)]
