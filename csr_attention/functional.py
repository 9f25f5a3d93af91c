"""The public functions. Attention is made of three of them: `spmm(softmax(sddmm(q, k, p), p), p, v)`."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .call import checks
from .call.dropout import Dropout
from .call.layouts import working_dtype
from .call.options import Context, checked_options, in_use
from .call.projection import EdgeProjection
from .dispatch.attend import attend
from .dispatch.compiled import SUMMED_WEIGHTS, WEIGHTS, run_stage
from .dispatch.fallback import explain_choice
from .dispatch.prepared import check_call
from .engines.choice import Explanation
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
    edge_key: Tensor | EdgeProjection | None = None,
    edge_value: Tensor | EdgeProjection | None = None,
    score_mod: Callable[..., Any] | None = None,
    product_mod: Callable[..., Any] | None = None,
    sink_logits: Tensor | None = None,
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
        edge_key: `[B, H, E, D]` or an `EdgeProjection`, added to each entry's key.
        edge_value: `[B, H, E, Dv]` or an `EdgeProjection`, added to each entry's value.
        score_mod: `(score, b, h, i, j) -> score`, on scalars, after `scale` and `bias`; -inf hides the entry.
        product_mod: `(q, k, edge, h, d) -> term`, one feature's term of the score, in place of `q * (k + edge)`.
            Both functions may index tensors that they capture, and those get gradients.
        sink_logits: `[H]`, one more score in each row, whose value is zero.
        scale: The factor on the scores; `D ** -0.5` by default.
        is_causal: Also hides entries with `column > row + query_start`.
        query_start: The first query's position among the keys, an int or `[B]`. Required if causal and `M != N`.
        dropout_p: The probability of dropping each weight. It always applies, so pass 0 when evaluating.
        return_lse: Whether to return each row's log-sum-exp too, `[B, H, M]`, which is -inf for an empty row.
        engine: "auto", "staged", "chunked", "gather" or "tile". A named one that cannot serve the call raises.

    Returns:
        The output, `[B, H, M, Dv]`; or `(output, lse)` with `return_lse`.
    """
    options = in_use(
        key_padding_mask=key_padding_mask, attn_mask=attn_mask, bias=bias, edge_key=edge_key, edge_value=edge_value,
        score_mod=score_mod, product_mod=product_mod, sink_logits=sink_logits,
        is_causal=is_causal, query_start=query_start, dropout_p=dropout_p,
    )  # fmt: skip
    out, lse = attend(query, key, value, offset, columns, scale, options, engine, return_lse)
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
    edge_key: Tensor | EdgeProjection | None = None,
    score_mod: Callable[..., Any] | None = None,
    product_mod: Callable[..., Any] | None = None,
    sink_logits: Tensor | None = None,
    scale: float | None = None,
    is_causal: bool = False,
    query_start: int | Tensor | None = None,
    sum_heads: bool = False,
) -> Tensor:
    """The probability that `sparse_attention` gives each entry: `[B, H, E]`, in the order of `columns`.

    The other arguments are those of `sparse_attention`. Hidden entries and padding hold 0, and a sink's share is
    missing from its row. The result is differentiable.

    Args:
        sum_heads: Gives `[B, h, E]`, summed over the query heads that share each of the pattern's `h` heads, and
            never holds `[B, H, E]`.
    """
    options = in_use(
        key_padding_mask=key_padding_mask, attn_mask=attn_mask, bias=bias, edge_key=edge_key,
        score_mod=score_mod, product_mod=product_mod, sink_logits=sink_logits,
        is_causal=is_causal, query_start=query_start,
    )  # fmt: skip
    call, stage = check_call(query, key, key, offset, columns, scale, options), SUMMED_WEIGHTS if sum_heads else WEIGHTS
    return run_stage(stage, call.query, call.key, call.pattern, call.scale, call.options).to(call.query.dtype)


def explain(
    *args: Any, dropout_p: float = 0.0, return_lse: bool = False, engine: str = "auto", **kwargs: Any
) -> Explanation:
    """Which engine `sparse_attention` would use for these arguments, and why, without running it."""
    given = inspect.signature(sparse_attention).bind(*args, **kwargs).arguments
    query, key, value, offset = (given.pop(name) for name in ("query", "key", "value", "offset"))
    columns, scale = given.pop("columns", None), given.pop("scale", None)
    if checks.check_dense("query", query).is_meta:
        raise ValueError("query is on the meta device, but the choice depends on the device and the pattern's values")
    checks.check_probability("dropout_p", dropout_p)
    call = check_call(query, key, value, offset, columns, scale, in_use(**given))
    if dropout_p > 0:  # with no seed, since drawing one would change the caller's later random numbers
        call = call.having(dropout_p=Dropout(dropout_p, query.new_empty(0)))
    return explain_choice(call, engine)


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The `(out, lse)` of attending over all the parts' keys at once, differentiably.

    Args:
        outs: Each part's output, `[B, H, M, Dv]`.
        lses: Each part's log-sum-exp, `[B, H, M]`, from `return_lse=True`.

    A row that is empty in every part gives zeros, an `lse` of -inf, and zero gradients.
    """
    _check_parts(outs, lses)
    stacked = torch.stack(list(lses))
    stacked = stacked.to(working_dtype(stacked.dtype))
    absent = stacked == -torch.inf
    empty = absent.all(0)
    stacked = torch.where(empty, 0, stacked)  # keeps -inf - -inf out of both directions
    peak = stacked.detach().amax(0)  # taken out by hand, or the gradient of `logsumexp` drowns in huge values
    shares = stacked.softmax(0)[..., None]
    out = torch.where(absent[0, ..., None], 0, outs[0]) * shares[0]
    for part in range(1, len(outs)):
        out = out + torch.where(absent[part, ..., None], 0, outs[part]) * shares[part]
    return out.to(outs[0].dtype), torch.where(empty, -torch.inf, peak + (stacked - peak).logsumexp(0))


def _check_parts(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(f"outs and lses need one tensor for each part, at least one; got {len(outs)} and {len(lses)}")
    first = checks.check_dense("outs[0]", outs[0])
    for part, (out, lse) in enumerate(zip(outs, lses)):
        for name, tensor, shape in ((f"outs[{part}]", out, first.shape), (f"lses[{part}]", lse, first.shape[:3])):
            if checks.check_float(name, tensor, first.device).shape != shape:
                raise ValueError(f"{name} must be {list(shape)} to match outs[0], got {list(tensor.shape)}")
        checks.check_same_dtype(**{"outs[0]": first, f"outs[{part}]": out})


def sddmm(a: Tensor, b: Tensor, pattern: Pattern) -> Tensor:
    """The dot product `a[row] . b[column]` of each entry, unscaled.

    Args:
        a: `[B, H, M, D]`.
        b: `[B, Hkv, N, D]`, where `Hkv` divides `H`.

    Returns:
        `[B, H, E]`, in the order of `pattern.columns`. Padding slots hold 0.
    """
    checks.check_dense("b", b, checks.check_dense("a", a).device)
    a, b = checks.autocast(a, b)
    checks.check_same_dtype(a=a, b=b)
    if a.shape[3] != b.shape[3]:
        raise ValueError(f"a and b must have the same last dimension, got {a.shape[3]} and {b.shape[3]}")
    batch = checks.common_size("batch sizes", a=a.shape[0], b=b.shape[0])
    checks.check_divides("b", b.shape[1], a.shape[1])
    checks.check_pattern(pattern, a.device)
    checks.check_pattern_fits("pattern", pattern.shape, batch, a.shape[1], a.shape[2], b.shape[2])
    operands = _widened(a, batch), _widened(b[:, :, : pattern.shape[3]], batch)
    return run_stage("sddmm", *operands, pattern, 1.0, {}).to(a.dtype)


def softmax(
    values: Tensor,
    pattern: Pattern,
    key_padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
    *,
    scale: float = 1.0,
) -> Tensor:
    """The softmax of `values * scale` over each row's entries.

    Args:
        values: `[B, H, E]`. A value of -inf hides its entry.
        key_padding_mask: `[B, N]`. Zero or False hides a key.
        attn_mask: `[M, N]` or `[B, H, M, N]`. Zero or False hides an entry.

    Returns:
        `[B, H, E]`. Hidden entries and padding slots hold 0, as does all of a row with nothing visible.
    """
    batch, heads = _check_values(values, pattern)
    rows, keys = pattern.shape[2:]
    for mask in (key_padding_mask, attn_mask):
        if isinstance(mask, Tensor) and mask.dim() > 0:
            keys = max(keys, mask.shape[-1])
    checks.check_pattern_fits("pattern", pattern.shape, batch, heads, rows, keys)
    context = Context(batch, heads, rows, keys, 0, 0, pattern, values.dtype, values.device)
    masks = checked_options(in_use(key_padding_mask=key_padding_mask, attn_mask=attn_mask), context)
    weights = run_stage("softmax", _widened(values, batch), None, pattern, checks.check_number("scale", scale), masks)
    return weights.to(values.dtype)


def spmm(values: Tensor, pattern: Pattern, dense: Tensor) -> Tensor:
    """Each row's sum of `values[entry] * dense[column]`. A value of exactly 0 adds nothing, even against NaN.

    Args:
        values: `[B, H, E]`. Padding slots are ignored.
        dense: `[B, Hkv, N, Dv]`, where `Hkv` divides `H`.

    Returns:
        `[B, H, M, Dv]`.
    """
    _check_values(values, pattern)
    values, dense = checks.autocast(values, checks.check_dense("dense", dense, values.device))
    checks.check_same_dtype(values=values, dense=dense)
    batch = checks.common_size("batch sizes", values=values.shape[0], dense=dense.shape[0])
    heads = dense.shape[1] if values.shape[1] == 1 else values.shape[1]
    checks.check_divides("dense", dense.shape[1], heads)
    checks.check_pattern_fits("pattern", pattern.shape, batch, heads, pattern.shape[2], dense.shape[2])
    operands = _widened(values, batch).expand(-1, heads, -1), _widened(dense[:, :, : pattern.shape[3]], batch)
    return run_stage("spmm", *operands, pattern, 1.0, {}).to(dense.dtype)


def _check_values(values: Any, pattern: Any) -> tuple[int, int]:
    checks.check_pattern(pattern, checks.check_float("values", values).device)
    entries = pattern.num_slots
    if values.dim() != 3 or values.shape[2] != entries:
        raise ValueError(
            f"values must be [batch, heads, {entries}], one for each slot of pattern.columns, got "
            f"{list(values.shape)}; pass values[None, None] for a single head"
        )
    return values.shape[0], values.shape[1]


def _widened(tensor: Tensor, batch: int) -> Tensor:
    """At least float32, and broadcast to the batch."""
    return tensor.to(working_dtype(tensor.dtype)).expand(batch, *tensor.shape[1:])
