"""Patterns given by a function."""

from .. import Pattern, rules
from ..checks import check_positive
from ..limits import check_rows, index_work
from .positions import Device, Start, place


class _Unstated(int):
    """A default that can be told from the same number passed on purpose."""


_ONE_HEAD = _Unstated(1)


@index_work
def from_rule(
    mask_mod: rules.Rule,
    n: int,
    *,
    batch: int | None = None,
    heads: int = _ONE_HEAD,
    num_keys: int | None = None,
    query_start: Start = None,
    device: Device = None,
) -> Pattern:
    """The pairs for which `mask_mod(batch, head, query, key)`, as FlexAttention takes it, is True.

    `query` counts from `query_start`, which is 0 unless given. Memory follows the entries, but the rule is asked
    about every pair, so time does not. A rule that reads the batch or the head needs `batch` or `heads`.
    """
    if not callable(mask_mod):
        raise TypeError(f"mask_mod must be a function of (batch, head, query, key), got {type(mask_mod).__name__}")
    where = place(n, num_keys, 0 if query_start is None else query_start, device)
    unstated = {"batch=": batch is None and len(where.starts) == 1, "heads=": heads is _ONE_HEAD}
    batch, heads = where.batch_size(batch), int(check_positive("heads", heads))
    check_rows(batch * heads * where.n, where.device)
    position = where.positions().expand(batch, -1, -1)[:, 0]
    pattern = Pattern._of(rules.from_rule(mask_mod, position, heads, where.num_keys))
    if where.n and where.num_keys:
        rules.warn_of_unstated_sizes(mask_mod, position[0, 0], position.new_zeros(()), unstated, "pass {}")
    return pattern
