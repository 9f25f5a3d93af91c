"""All of a call but its dense and per-entry operands, as the flat arguments that an operator can take."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...call.dropout import Dropout
from ...call.layouts import working_dtype
from ...call.masks import Masks
from ...pattern import Pattern
from ...pattern.leaves import arguments_of, of_runs
from ...pattern.owners import owner_of
from ...runtime import tickets
from ...runtime.private import differentiating, graph_break, transforms_active
from .packing import pack, unpacked

TAGS = (torch.Tag.cudagraph_unsafe, torch.Tag.needs_exact_strides)
"""Inductor's CUDA graphs refill fixed buffers, and would replay one pattern's plans on another's indices."""

SCHEMA = (
    "Tensor offset, Tensor columns, SymInt num_keys, Tensor? ticket, Tensor? key_padding, Tensor? attention, "
    "Tensor? query_starts, SymInt? query_start, float scale, float dropout_p, Tensor? seed, "
    "Tensor? stops=None, SymInt height=1, SymInt num_rows=0, SymInt num_slots=0, "
    "str? packed=None, Tensor[]? tensors=None, SymInt[]? integers=None, float[]? reals=None"
)
"""Exported programs hold these names and places, so a new argument goes at the end, with a default."""


class Setting(NamedTuple):
    """The arguments that `SCHEMA` declares. An operator is not given the last ones if they have their defaults."""

    offset: Tensor
    columns: Tensor
    num_keys: int
    ticket: Tensor | None  # for the checked pattern; None if a live one owns `offset` and `columns`
    key_padding: Tensor | None
    attention: Tensor | None
    query_starts: Tensor | None
    query_start: int | None
    scale: float
    dropout_p: float
    seed: Tensor | None
    stops: Tensor | None = None  # of a compact pattern, whose starts are `columns`
    height: int = 1
    num_rows: int = 0
    num_slots: int = 0
    packed: str | None = None  # and the rest: what `pack` returns
    tensors: Sequence[Tensor] | None = None
    integers: Sequence[int] | None = None
    reals: Sequence[float] | None = None

    @property
    def sizes(self) -> tuple[int, int]:
        """`M` and `E`."""
        if self.stops is None:
            return self.offset.shape[2] - 1, self.columns.shape[2]
        return self.num_rows, self.num_slots

    def pattern(self) -> Pattern:
        if self.ticket is not None and (found := tickets.redeem(self.ticket)) is not None:
            return found
        if self.stops is not None:
            return of_runs(
                self.offset, self.columns, self.stops, self.height, self.num_rows, self.num_keys, self.num_slots
            )
        indices = self.offset, self.columns, self.num_keys
        found = owner_of(*indices) if self.ticket is None else None
        return Pattern(*indices) if found is None else found

    def options(self, query: Tensor, per_entry: Mapping[str, Tensor | None]) -> dict[str, Any]:
        masks = Masks(
            self.key_padding, self.attention, self.query_start if self.query_starts is None else self.query_starts
        )
        options = {**masks.as_options(), "dropout_p": None if self.seed is None else Dropout(self.dropout_p, self.seed)}
        options = {name: value for name, value in {**options, **per_entry}.items() if value is not None}
        if self.packed is None:
            return options
        parts = self.tensors or (), self.integers or (), self.reals or ()
        return unpacked(options, self.packed, *parts, working_dtype(query.dtype), query.device)

    def with_own_tensors(self) -> "Setting":
        """A function tells its tensors apart by identity, and a graph may be given one tensor for two."""
        return self._replace(tensors=[tensor.detach() for tensor in self.tensors]) if self.tensors else self


def leaves_of(arguments: Sequence[Any], count: int) -> list[Any]:
    """What may get a gradient: `count` operands, and the tensors of the setting that follows them."""
    return [*arguments[:count], *(Setting(*arguments[count:]).tensors or ())]


def flatten(pattern: Pattern, scale: float, options: Mapping[str, Any]) -> tuple[Any, ...]:
    """The fields of a `Setting`."""
    if transforms_active():
        _leave_the_graph()
    offset, columns, keys, *runs = arguments_of(pattern)
    ticket = None if pattern.is_checked else pattern._ticket
    if ticket is None and not (runs or pattern.is_checked):
        ticket = check_pattern(offset, columns, keys)
    key_padding, attention, start = Masks.among(options)
    starts = (start, None) if isinstance(start, Tensor) else (None, start)
    dropout = options.get("dropout_p", (0.0, None))
    if packed := pack(options):
        runs = runs or [None, 1, 0, 0]
    return offset, columns, keys, ticket, key_padding, attention, *starts, scale, *dropout, *runs, *packed


def _leave_the_graph() -> None:
    """An operator has no rule for `torch.func`, and would give zeros for a tangent."""
    if torch.compiler.is_dynamo_compiling():
        graph_break("torch.func cannot differentiate csr_attention's operators, so this runs eagerly")
    elif differentiating():
        raise RuntimeError(
            "torch.func and forward-mode AD cannot differentiate csr_attention under make_fx or torch.export, or on "
            "fake or meta tensors; use torch.autograd.grad there"
        )


@torch.library.custom_op("csr_attention::check_pattern", mutates_args=(), tags=TAGS)
def check_pattern(offset: Tensor, columns: Tensor, num_keys: int) -> Tensor:
    """A ticket for the checked pattern, so that the forward and the backward share its plans.

    The cache of raw tensors is no use here, because Inductor refills a buffer without changing its version.
    """
    return tickets.issue(owner_of(offset, columns, num_keys) or Pattern(offset, columns, num_keys))


check_pattern.register_fake(lambda *_: tickets.blank())
