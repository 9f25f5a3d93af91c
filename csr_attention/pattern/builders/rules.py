"""Patterns given by a function."""

import itertools
from collections.abc import Iterator

import torch

from .. import Pattern, operations, rules
from ..checks import check_positive
from ..limits import check_rows, index_work
from ..storage.protocol import Storage
from ..storage.ragged import Ragged
from ..storage.runs import Runs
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
    within: Pattern | None = None,
) -> Pattern:
    """The pairs for which `mask_mod(batch, head, query, key)`, as FlexAttention takes it, is True.

    `query` counts from `query_start`, which is 0 unless given. A rule that reads the batch or the head needs `batch` or
    `heads`. Memory follows the result, but the rule is asked about every pair, or about every entry of `within`, whose
    sizes and device are then the defaults.
    """
    if not callable(mask_mod):
        raise TypeError(f"mask_mod must be a function of (batch, head, query, key), got {type(mask_mod).__name__}")
    if within is not None:
        if not isinstance(within, Pattern):
            raise TypeError(f"within must be a Pattern, got {type(within).__name__}")
        batch = within.shape[0] if batch is None and within.shape[0] > 1 else batch
        heads = within.shape[1] if heads is _ONE_HEAD and within.shape[1] > 1 else heads
        num_keys = within.shape[3] if num_keys is None else num_keys
        device = within.device if device is None else device
    where = place(n, num_keys, 0 if query_start is None else query_start, device)
    unstated = {"batch=": batch is None and len(where.starts) == 1, "heads=": heads is _ONE_HEAD}
    shape = b, h, m, keys = where.batch_size(batch), int(check_positive("heads", heads)), where.n, where.num_keys
    check_rows(b * h * m, where.device)
    position = where.positions().expand(b, -1, -1)[:, 0]
    asked = None if within is None else _asked(within.to(where.device), shape)
    if m * keys == 0:
        return Pattern._of(Ragged(position.new_zeros(b, h, m), position.new_zeros(0, dtype=torch.int32), keys))

    def pieces() -> Iterator[Runs]:
        for element, head in itertools.product(range(b), range(h)):
            if asked is None:
                yield from rules.everywhere(mask_mod, element, head, position[element], keys)
            else:
                own = operations.one_head(asked, element % asked.shape[0], head * asked.shape[1] // h)
                yield from rules.within(mask_mod, element, head, position[element], own)

    pattern = Pattern._of(rules.collected(pieces(), shape, where.device))
    if any(unstated.values()) and (pair := (0, 0) if asked is None else _first_pair(asked)):
        query, key = position[0, pair[0]], position.new_full((), pair[1])
        rules.warn_of_unstated_sizes(mask_mod, query, key, unstated, "pass {}")
    return pattern


def _asked(within: Pattern, shape: tuple[int, int, int, int]) -> Storage:
    b, h, m, n = within.shape
    if (m, n) != shape[2:] or b not in (1, shape[0]) or h == 0 or shape[1] % h:
        raise ValueError(f"within has shape {within.shape}, which does not broadcast to the pattern's, {shape}")
    return within.without_repeats().storage


def _first_pair(asked: Storage) -> tuple[int, int] | None:
    """A row and a key of the first head that the rule may be asked about."""
    head = operations.one_head(asked, 0, 0)
    row = int(head.line_lengths().argmax()) * head.height
    keys = head.entries(range(row, row + 1)).columns.flatten()
    return (row, int(keys[0])) if len(keys) else None
