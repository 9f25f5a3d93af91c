"""A pattern as a tree of tensors, which is how `torch.export` and `torch.func` take an argument apart.

Each size that may vary is the last dimension of an empty tensor, so that `dynamic_shapes` can free it like any other.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..runtime.private import is_native_fake, is_recorded, is_recording, is_traced, register_tree
from . import origin as origins
from . import owners, traced
from .checks import Summary
from .core import Pattern, _restore, _restore_runs
from .origin import Origin, Table
from .storage.entries import Entries
from .storage.runs import Runs, Sizes

Leaves = dict[str, Tensor]


def flatten(pattern: Pattern) -> tuple[Leaves, list[Any]]:
    """The tensors by name, and what else a graph relies on. Nothing is copied or spelled out."""
    if pattern._tree is not None and not pattern.is_checked:
        return pattern._tree
    storage, origin = pattern._storage, pattern._origin
    leaves = dict(
        zip(("offset", "starts", "stops") if isinstance(storage, Runs) else ("offset", "columns"), storage.tensors())
    )
    leaves["num_keys"] = _size(pattern, "num_keys", pattern.shape[3])
    if isinstance(storage, Runs):
        leaves["num_queries"], leaves["num_slots"] = _size(pattern, "num_queries", pattern.shape[2]), pattern._slots
        return leaves, [storage.height, storage.is_transpose]
    if pattern._order is not None:
        leaves["order"] = pattern._order
    if isinstance(origin, Table):
        leaves["table"] = origin.keys
    elif origin is not None:
        leaves["num_edges"] = _size(pattern, "num_edges", origin.count)
        if not origin.is_order:
            leaves["places"] = origin.places
    return leaves, []


def _size(pattern: Pattern, name: str, size: int) -> Tensor:
    """The same tensor each time, since `torch.export` tells its inputs by identity."""
    if torch.compiler.is_dynamo_compiling() or not pattern.is_checked:
        return torch.empty(0, size, device="cpu")
    return pattern.derived(name, lambda: torch.empty(0, size, device="cpu"))


def unflatten(leaves: dict[str, Any], facts: list[Any]) -> Any:
    """The very pattern, with its plans, if these are its tensors. Other tensors are checked, now or when they run."""
    if all(leaf is None for leaf in leaves.values()):  # as in the `in_dims` of `vmap`
        return None
    are_tensors = all(isinstance(leaf, Tensor) for leaf in leaves.values())
    if not are_tensors or _are_symbols(leaves.values()):
        pattern = Pattern.__new__(Pattern)
        pattern._store, pattern._tree = None, (leaves, facts)
        if are_tensors:  # and otherwise a tracer's placeholders, which it will only take out again
            _hold(pattern, leaves, *facts)
        return pattern
    leaves = {name: torch.func.debug_unwrap(leaf) for name, leaf in leaves.items()}
    return _owner(leaves, facts) or _checked(leaves, *facts)


def _are_symbols(leaves: Iterable[Tensor]) -> bool:
    """A module's own pattern is a constant of a trace, and stays real in it."""
    if torch.compiler.is_dynamo_compiling():
        return True
    if is_recording():
        return any(map(is_recorded, leaves))
    return any(is_native_fake(leaf) if type(leaf) is Tensor else is_traced(leaf) for leaf in leaves)


def _owner(leaves: Leaves, facts: list[Any]) -> Pattern | None:
    offset, second, *_ = leaves.values()
    pattern = owners.owner_of(offset, second, leaves["num_keys"].shape[1])
    if pattern is None:
        return None
    own, own_facts = flatten(pattern)
    is_same = (own.keys(), own_facts) == (leaves.keys(), facts) and all(map(_is_same, own.values(), leaves.values()))
    return pattern if is_same else None


def _is_same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (a.numel() == 0 or owners.place(a) == owners.place(b))


def _hold(pattern: Pattern, leaves: Leaves, height: int = 1, is_transpose: bool = False) -> None:
    pattern._order, pattern._origin, keys = leaves.get("order"), _origin(leaves), leaves["num_keys"].shape[1]
    if "starts" in leaves:
        rows, sizes = leaves["num_queries"].shape[1], Sizes(Summary(0, 0), leaves["num_slots"].shape[1])
        runs = Runs(leaves["offset"], leaves["starts"], leaves["stops"], height, rows, keys, sizes, None, is_transpose)
        pattern._hold(runs, leaves["num_slots"])
    else:
        pattern._hold(Entries(leaves["offset"], leaves["columns"], keys))


def _checked(leaves: Leaves, height: int = 1, is_transpose: bool = False) -> Pattern:
    keys, origin = leaves["num_keys"].shape[1], _origin(leaves)
    if "starts" in leaves:
        rows, slots = leaves["num_queries"].shape[1], leaves["num_slots"].shape[1]
        return _restore_runs(
            leaves["offset"], leaves["starts"], leaves["stops"], height, rows, keys, slots, is_transpose
        )
    pattern = _restore(leaves["offset"], leaves["columns"], keys, leaves.get("order"), ())
    if isinstance(origin, Origin) and not origin.is_order:
        origin = origins.checked(origin.places, origin.count, pattern.listed)
    pattern._origin = origin
    return pattern


def _origin(leaves: Leaves) -> Origin | Table | None:
    if "table" in leaves:
        return Table(leaves["table"])
    if "num_edges" not in leaves:
        return None
    count = leaves["num_edges"].shape[1]
    return Origin(leaves["places"], count) if "places" in leaves else origins.of_order(leaves["order"], count)


def arguments_of(pattern: Pattern) -> tuple[Any, ...]:
    """For an operator: `offset`, `columns` or the starts, and `N`; then for runs, their stops, height, `M` and `E`."""
    storage, (_, _, rows, keys) = pattern._storage, pattern.shape
    if isinstance(storage, Entries):
        return storage.offset, storage.columns, keys
    return storage.offset, storage.starts, keys, storage.stops, storage.height, rows, pattern.num_slots


def of_runs(offset: Tensor, starts: Tensor, stops: Tensor, height: int, rows: int, keys: int, slots: int) -> Pattern:
    """Inside an operator: the live pattern that has these runs, or a new one."""
    pattern = owners.owner_of(offset, starts, keys) or _restore_runs(
        offset, starts, stops, height, rows, keys, slots, False
    )
    traced.check_sizes(pattern.shape[2], pattern.num_slots, rows, slots)
    return pattern


register_tree(Pattern, "csr_attention.Pattern", flatten, unflatten)
