"""The public call: check, choose an engine, run."""

from typing import Any

from torch import Tensor

from . import compiled, dtensor, shortcut
from .arguments import check_call
from .checks import check_dense, check_probability
from .engines import autograd
from .engines.call import Dropout
from .engines.choice import Explanation, choose, explain_choice
from .functions import is_traced
from .pattern import Pattern


def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offset: Tensor | Pattern,
    columns: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    edge_key: Tensor | None = None,
    edge_value: Tensor | None = None,
    scale: float | None = None,
    is_causal: bool = False,
    query_start: int | Tensor | None = None,
    dropout_p: float = 0.0,
    return_lse: bool = False,
    engine: str = "auto",
) -> Any:
    """Attention in which row `i` attends to the keys `columns[offset[i]:offset[i + 1]]`.

    Dimensions of size 1 broadcast. A row with nothing visible gives zeros and zero gradients. Columns may be
    unsorted, and a repeated column counts each time it is listed. The operands may be DTensors.

    Args:
        query: `[B, H, M, D]`, in float16, bfloat16, float32 or float64, with any strides.
        key: `[B, Hkv, N, D]`, where `Hkv` divides `H` and consecutive query heads share a key head.
        value: `[B, Hkv, N, Dv]`.
        offset: A `Pattern`; or `[b, h, M + 1]` or `[M + 1]` integers, where `b` is 1 or `B` and `h` divides `H`.
        columns: `[b, h, E]` or `[E]` integers. Left out with a `Pattern`.
        key_padding_mask: `[B, N]`. **Zero or False hides** a key; anything else keeps it.
        attn_mask: `[M, N]` or `[B, H, M, N]`. **Zero or False hides** an entry.
        bias: `[E]` or `[B, H, E]`, added to each entry's scaled score; -inf hides the entry.
        edge_key: `[B, H, E, D]`, added to each entry's key.
        edge_value: `[B, H, E, Dv]`, added to each entry's value.
        scale: The factor on the scores; `D ** -0.5` by default.
        is_causal: Also hides entries with `column > row + query_start`.
        query_start: The first query's position among the keys, an int or `[B]`. Required if causal and `M != N`.
        dropout_p: The probability of dropping each weight. It always applies, so pass 0 when evaluating.
        return_lse: Whether to return each row's log-sum-exp too, `[B, H, M]`, which is -inf for an empty row.
        engine: "auto", "staged", "gather" or "tile". A named engine that cannot serve the call raises.

    Returns:
        The output, `[B, H, M, Dv]`; or `(output, lse)` with `return_lse`.
    """
    is_plain = key_padding_mask is attn_mask is bias is edge_key is edge_value is query_start is None
    if is_plain and is_causal is return_lse is False and type(dropout_p) in (float, int) and dropout_p == 0:
        out = shortcut.attend(query, key, value, offset, columns, scale, engine)
        if out is not None:
            return out

    block = dtensor.block_of(query, key, value)
    call = (check_call if block is None else block.check_call)(
        query, key, value, offset, columns, key_padding_mask, attn_mask,
        bias=bias, edge_key=edge_key, edge_value=edge_value,
        scale=scale, is_causal=is_causal, query_start=query_start, dropout_p=dropout_p,
    )  # fmt: skip
    lse: Tensor | None
    if block is not None and block.is_empty:
        out, lse = dtensor.empty_results(call)
    elif is_traced(call.operands.query):
        out, lse = compiled.attend(engine, call, with_lse=return_lse)
    else:
        out, lse = autograd.attend(choose(call, engine), call, with_lse=return_lse)
    if block is not None:
        out, lse = block.assemble(out, lse if return_lse else None)
    return (out, lse) if return_lse else out


def attention_weights(
    query: Tensor,
    key: Tensor,
    offset: Tensor | Pattern,
    columns: Tensor | None = None,
    key_padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    edge_key: Tensor | None = None,
    scale: float | None = None,
    is_causal: bool = False,
    query_start: int | Tensor | None = None,
) -> Tensor:
    """The probability that `sparse_attention` gives each entry: `[B, H, E]`, in the order of `columns`.

    The arguments are those of `sparse_attention`. Hidden entries and padding hold 0. The result is differentiable.
    """
    call = check_call(
        query, key, key, offset, columns, key_padding_mask, attn_mask,
        bias=bias, edge_key=edge_key, scale=scale, is_causal=is_causal, query_start=query_start,
    )  # fmt: skip
    query, key, _, bias, edge_key, _ = call.operands
    weights = compiled.run_stage("weights", (query, key, bias, edge_key), call.pattern, call.masks, call.scale)
    return weights.to(query.dtype)


def explain(
    *args: Any, dropout_p: float = 0.0, return_lse: bool = False, engine: str = "auto", **kwargs: Any
) -> Explanation:
    """Which engine `sparse_attention` would use for these arguments, and why, without running it."""
    query = check_dense("query", args[0] if args else kwargs.get("query"))
    if query.is_meta:
        raise ValueError("query is on the meta device, but the choice depends on the device and the pattern's values")
    check_probability("dropout_p", dropout_p)
    call = check_call(*args, **kwargs)
    if dropout_p > 0:  # with no seed, since drawing one would change the caller's later random numbers
        call = call._replace(dropout=Dropout(dropout_p, query.new_empty(0)))
    return explain_choice(call, engine)
