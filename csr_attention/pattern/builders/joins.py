"""One pattern from several. Rows keep their order and their repeats."""

from collections.abc import Iterable

from .. import Pattern, algebra
from ..limits import check_total, index_work
from ..storage.entries import Entries


@index_work
def stack_batch(parts: Iterable[Pattern]) -> Pattern:
    """The parts' batch elements, one after another."""
    return Pattern._of(algebra.stacked(_entries_of(parts), 0))


@index_work
def stack_heads(parts: Iterable[Pattern]) -> Pattern:
    """The parts' heads, one after another."""
    return Pattern._of(algebra.stacked(_entries_of(parts), 1))


@index_work
def block_diagonal(parts: Iterable[Pattern]) -> Pattern:
    """Graphs of any sizes as one, with no entry between them: each part's rows and keys follow the last one's."""
    return Pattern._of(algebra.block_diagonal(_entries_of(parts)))


def _entries_of(parts: Iterable[Pattern]) -> list[Entries]:
    if isinstance(parts, Pattern):
        raise TypeError("parts must be a list of Patterns, got one Pattern")
    parts = list(parts)
    if not parts:
        raise ValueError("parts is empty; pass at least one Pattern")
    for part in parts:
        if not isinstance(part, Pattern):
            raise TypeError(f"parts must hold Patterns, got {type(part).__name__}")
    check_total("entries", sum(part.nnz for part in parts), parts[0].device)
    return [part._entries(with_origin=True) for part in parts]
