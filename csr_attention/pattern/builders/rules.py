"""Patterns given by a function."""

from .. import Pattern, rules
from ..checks import check_positive
from .positions import Device, Start, per_batch, place


def from_rule(
    mask_mod: rules.Rule,
    n: int,
    *,
    batch: int | None = None,
    heads: int = 1,
    num_keys: int | None = None,
    query_start: Start = None,
    device: Device = None,
) -> Pattern:
    """The pairs for which `mask_mod(batch, head, query, key)`, as FlexAttention takes it, is True.

    `query` counts from `query_start`, which is 0 unless given. Memory follows the entries, but the rule is asked
    about every pair, so time does not.
    """
    if not callable(mask_mod):
        raise TypeError(f"mask_mod must be a function of (batch, head, query, key), got {type(mask_mod).__name__}")
    position, num_keys = place(n, num_keys, 0 if query_start is None else query_start, device)
    position = per_batch(position, batch)[:, 0]
    return Pattern._of(rules.from_rule(mask_mod, position, check_positive("heads", heads), num_keys))
