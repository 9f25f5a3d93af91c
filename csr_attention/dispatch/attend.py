"""The one route from the arguments of `sparse_attention` to its results."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..runtime.private import is_traced
from . import autograd, compiled, dtensor
from .fallback import choose
from .prepared import check_call, check_with_memo


def attend(
    query: Any,
    key: Any,
    value: Any,
    offset: Any,
    columns: Any,
    scale: Any,
    options: Mapping[str, Any],
    engine: str,
    with_lse: bool,
) -> tuple[Tensor, Tensor | None]:
    """The output and, if asked for, each row's log-sum-exp."""
    if call := check_with_memo(query, key, value, offset, columns, scale, options):
        return autograd.attend(choose(call, engine), call, with_lse=with_lse)
    block = dtensor.block_of(query, key, value)
    call = (check_call if block is None else block.check_call)(query, key, value, offset, columns, scale, options)
    lse: Tensor | None
    if block is not None and block.is_empty:
        out, lse = dtensor.empty_results(call)
    elif is_traced(call.query):
        out, lse = compiled.attend(engine, call, with_lse=with_lse)
    else:
        out, lse = autograd.attend(choose(call, engine), call, with_lse=with_lse)
    return (out, lse) if block is None else block.assemble(out, lse if with_lse else None)
