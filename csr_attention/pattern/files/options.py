"""What the caller of `Pattern.load` says about a file, and the limit on what a file may claim."""

import re
from dataclasses import dataclass, field

from ..checks import MAX_SIZE, check_count
from .room import check_room

READABLE = (
    "Readable are edge lists with one edge a line, Matrix Market, an npy or npz of edges, an npz of offset and "
    "columns, and what pattern.save or scipy.sparse.save_npz wrote, each gzipped or not"
)
_FREE_SIZE = 5_000_000
_SIZE_PER_ENTRY = 100
_BYTES_PER_ROW, BYTES_PER_ENTRY = 24, 64
"""About what building a pattern takes at its peak."""
_ROLES = ("source|src|from|key|sender", "target|tgt|dst|dest|destination|to|query|receiver")
_SHORT_ROLES = ("k|kv", "q")


@dataclass
class Options:
    num_queries: int | None
    num_keys: int | None
    first_index: int
    drop_zeros: bool
    source: str | int | None
    target: str | int | None
    symmetric: bool | None
    doubts: list[str] = field(default_factory=list)
    """What the file and the options left open. Each becomes a warning if the file loads."""

    def __post_init__(self) -> None:
        for name in ("num_queries", "num_keys", "first_index", "source", "target"):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, str) and name in ("source", "target")):
                setattr(self, name, check_count(name, value))
        if self.symmetric not in (None, False, True):
            raise TypeError(f"symmetric must be True, False or None, got {self.symmetric!r}")
        self.symmetric = None if self.symmetric is None else bool(self.symmetric)

    @property
    def ends(self) -> tuple[str | int | None, str | int | None]:
        return self.source, self.target

    def pick(self, names: list[str], usual: tuple[int, int] | None) -> tuple[int, int]:
        """The positions of `source` and `target`. One that is not given is the other of the `usual` two."""
        found = {}
        for option, end in zip(("source", "target"), self.ends):
            if end is not None:
                alike = [i for i, name in enumerate(names) if isinstance(end, str) and words(name) == words(end)]
                matches = [i for i, name in enumerate(names) if end in (i, name)] or alike
                if len(matches) != 1:
                    known = f"named {names[:20]}" if any(names) else "without names"
                    raise ValueError(f"{option}={end!r} must pick one of the {len(names)} columns, from 0, {known}")
                found[option] = matches[0]
        others = set(usual or ()) - set(found.values())
        if len(found) == 1 and len(others) == 1:
            found = dict.fromkeys(("source", "target"), others.pop()) | found
        if len(set(found.values())) != 2:
            raise ValueError("pass both source= and target=, and let them pick different columns")
        return found["source"], found["target"]

    def allows(self, rows: int, keys: int, entries: int) -> bool:
        """Sizes out of all proportion to the entries pass only if the caller has named them."""
        named = (self.num_queries, self.num_keys)
        return all(size <= _FREE_SIZE + _SIZE_PER_ENTRY * entries or size in named for size in (rows, keys))

    def check_claim(self, where: str, rows: int, keys: int, entries: int) -> None:
        claim, limit = f"{where} implies {rows:,} rows and {keys:,} keys", _FREE_SIZE + _SIZE_PER_ENTRY * entries
        if min(rows, keys) < 0 or max(rows, keys) >= MAX_SIZE:
            raise ValueError(f"{claim}, but a size must be at least 0 and below {MAX_SIZE:,}")
        if not self.allows(rows, keys, entries):
            raise ValueError(
                f"{claim} for only {entries:,} entries, and the limit for so few is {limit:,}; if the ids are "
                f"sparse, renumber them, and if the sizes are right, pass num_queries={rows}, num_keys={keys}"
            )
        what = f"{entries:,} entries" + f" in {rows:,} rows" * (rows > 0)
        check_room(what, _BYTES_PER_ROW * rows + BYTES_PER_ENTRY * entries)


def named_ends(names: list[str], exact: bool = False) -> tuple[int, int] | None:
    """The columns whose names say source and target, if there is one of each. The strictest rule comes first."""
    spelled = [words(name) for name in names]
    joined = [name.replace("_", "") for name in spelled]
    rules = [(joined, "(node)?({0})(node)?(id|index)?"), (joined, "({0})(node)?(ids?|idx|s)?|({1})(ids?|idx|index)")]
    if len(names) <= 3:  # among more columns, `from_year` or `k` may well be no node
        rules.append((spelled[:2], "({0}|{1})(_.*)?"))
    for candidates, form in rules[: 1 if exact else None]:
        sources, targets = (
            [i for i, name in enumerate(candidates) if re.fullmatch(form.format(*role), name)]
            for role in zip(_ROLES, _SHORT_ROLES)
        )
        if len(sources) == len(targets) == 1:
            return sources[0], targets[0]
    return None


def words(name: str) -> str:
    """`FromNodeId` and `from node-id` as `from_node_id`."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()
