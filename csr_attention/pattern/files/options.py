"""What the caller of `Pattern.load` says about a file, and the limit on what a file may claim."""

from typing import NamedTuple

from ..checks import MAX_SIZE

_FREE_SIZE = 5_000_000
_SIZE_PER_ENTRY = 100


class Options(NamedTuple):
    num_queries: int | None
    num_keys: int | None
    first_index: int
    drop_zeros: bool
    source: str | int | None
    target: str | int | None
    symmetric: bool | None

    def allows(self, rows: int, keys: int, entries: int) -> bool:
        """Sizes out of all proportion to the entries pass only if the caller has named them."""
        limit, named = _FREE_SIZE + _SIZE_PER_ENTRY * entries, (self.num_queries, self.num_keys)
        return all(0 <= size < MAX_SIZE and (size <= limit or size in named) for size in (rows, keys))

    def check_claim(self, where: str, rows: int, keys: int, entries: int) -> None:
        if self.allows(rows, keys, entries):
            return
        claim = f"{where} implies {rows:,} rows and {keys:,} keys"
        if min(rows, keys) < 0 or max(rows, keys) >= MAX_SIZE:
            raise ValueError(f"{claim}, but a size must be at least 0 and below {MAX_SIZE:,}")
        raise ValueError(
            f"{claim} for only {entries:,} entries; if that is right, pass num_queries={rows}, num_keys={keys}"
        )
