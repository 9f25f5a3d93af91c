"""Patterns in which each query chooses some keys."""

from typing import Any

from torch import Tensor

from ...runtime.private import is_traced, unobserved, unseen
from ...runtime.tracers import readable
from .. import Pattern, unmeasured
from ..arguments import check_integers, with_batch_and_heads
from ..checks import MAX_SIZE, check_count, check_flag
from ..limits import check_total
from ..origin import Table, packed
from ..storage import tables
from ..storage.cuda import Check
from ..storage.ragged import Ragged
from ..storage.runs import check_shape

TABLE_BYTES = 16
"""The least memory that sorting a table takes for each index."""


def top_k(indices: Tensor, num_keys: int | None = None, *, check: bool = True) -> Pattern:
    """Each query attends to the keys in its row of `indices`, `[M, k]` or `[b, h, M, k]`.

    A negative index means none. Rows come out sorted and without repeats. `columns` keeps `M * k` slots a head,
    so no shape depends on a value and `torch.compile` can trace this. `num_keys=None` means `M`.
    `align` takes one value for each index, in the order of `indices.flatten(-2)`.
    With `check=False`, indices from `num_keys` on mean none too, and nothing waits for the GPU.
    """
    with unseen():
        table = with_batch_and_heads("indices", check_integers("indices", indices))
        b, h, m, k = table.shape
        keys = number_of_keys(num_keys, m, check)
        check_total("slots", b * h * m * (k + 1), table.device, TABLE_BYTES)
        if not check:
            check_shape(b, h, m, keys)
            return unmeasured.make(Pattern, "keys", [table], unmeasured.Form(m, keys, k))
        return _checked(table if is_traced(table) else readable("indices", table), keys)


def number_of_keys(num_keys: int | None, rows: int, check: Any) -> int:
    if not check_flag("check", check) and num_keys is None:
        raise ValueError("num_keys is required with check=False, since indices from there on are silently skipped")
    return rows if num_keys is None else check_count("num_keys", num_keys)


def _checked(indices: Tensor, num_keys: int) -> Pattern:
    if tables.has_kernels(indices):
        with unobserved():
            offset, columns, table, verdict = tables.by_kernels("keys", indices, num_keys, checks=True)
        if (pattern := Pattern._of_check(Check(offset, columns, num_keys, verdict))) is None:
            raise _too_large(indices, num_keys)
    else:
        table = indices.clamp(-1, MAX_SIZE).int().contiguous()  # a copy, in which what is too large stays so
        ordered = table.sort().values
        try:
            pattern = Pattern(*packed(ordered, ordered), num_keys)
        except ValueError:
            if int(indices.max()) < num_keys:
                raise
            raise _too_large(indices, num_keys) from None
    pattern._origin = Table(table)
    return pattern


def _too_large(indices: Tensor, num_keys: int) -> ValueError:
    return ValueError(f"indices holds {int(indices.max())}, but there are {num_keys} keys; pass num_keys")


def table_pattern(table: Tensor, num_keys: int) -> Pattern:
    """From `[b, h, M, k]` distinct keys, int32, with -1 for none. Unlike `top_k`, it spends no slot on those."""
    table = table.sort().values
    keep = table >= 0
    return Pattern._of(Ragged(keep.sum(3), table[keep], num_keys))
