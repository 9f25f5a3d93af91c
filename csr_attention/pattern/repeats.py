"""Whether a pattern lists a key twice in a row."""

from collections.abc import Callable

from .base import PatternBase
from .scans import firsts
from .storage.ragged import from_csr


def has_repeats(pattern: PatternBase, find_out: Callable[[], bool] | None = None) -> bool:
    """Unchecked edges are taken to. Checked entries are sorted once, unless the caller has a quicker way."""
    if pattern.is_compact or not pattern.is_measured:
        return pattern.may_repeat

    def by_sorting() -> bool:
        cells = from_csr(*pattern.indices(), pattern.shape[3], padded=pattern.may_be_padded).cells()
        return not ((cells[1:] > cells[:-1]).all() or firsts(cells.sort().values).all())

    return pattern.derived("repeats", find_out or by_sorting)
