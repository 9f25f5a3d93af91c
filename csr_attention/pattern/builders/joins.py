"""One pattern from several. Rows keep their order and their repeats."""

from collections.abc import Iterable

from ...runtime.private import register_collation
from .. import Pattern, operations
from ..limits import index_work


@index_work
def stack_batch(parts: Iterable[Pattern]) -> Pattern:
    """The parts' batch elements, one after another."""
    return _joined(parts, 0)


@index_work
def stack_heads(parts: Iterable[Pattern]) -> Pattern:
    """The parts' heads, one after another."""
    return _joined(parts, 1)


@index_work
def block_diagonal(parts: Iterable[Pattern]) -> Pattern:
    """Graphs of any sizes as one, with no entry between them: each part's rows and keys follow the last one's."""
    return _joined(parts, 2)


def _joined(parts: Iterable[Pattern], dim: int) -> Pattern:
    if isinstance(parts, Pattern):
        raise TypeError("parts must be a list of Patterns, got one Pattern")
    parts = list(parts)
    if not parts:
        raise ValueError("parts is empty; pass at least one Pattern")
    for part in parts:
        if not isinstance(part, Pattern):
            raise TypeError(f"parts must hold Patterns, got {type(part).__name__}")
    return Pattern._of(operations.joined([p.storage for p in parts], [p._find_origin() for p in parts], dim))


register_collation(Pattern, stack_batch)
