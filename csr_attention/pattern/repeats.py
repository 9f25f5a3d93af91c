"""Whether a pattern lists a key twice in a row."""

from .base import PatternBase
from .scans import firsts
from .storage.ragged import from_csr


def has_repeats(pattern: PatternBase) -> bool:
    """Unchecked edges are taken to. Checked entries are sorted once, which waits for the device."""
    if pattern.is_compact or not pattern.is_measured:
        return pattern.may_repeat

    def by_sorting() -> bool:
        cells = from_csr(*pattern.indices(), pattern.shape[3], padded=pattern.may_be_padded).cells()
        return not ((cells[1:] > cells[:-1]).all() or firsts(cells.sort().values).all())

    return pattern.derived("repeats", by_sorting)
