"""Attention over a `ShardedPattern`: own keys while the others travel, then the others, merged by log-sum-exp."""

import contextlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..call import checks
from ..call.core import DENSE, Call
from ..call.dropout import forked
from ..call.layouts import working_dtype
from ..call.masks import Masks
from ..call.options import PER_ENTRY, Context, checked_options, in_use
from ..dispatch import autograd
from ..dispatch.prepared import check_call
from ..engines.choice import choose
from ..engines.interface import Engine
from ..functional import merge_attention
from ..pattern.checks import MAX_SIZE
from ..pattern.storage.csr import per_head
from .agreement import check_alike, failing_together
from .exchange import Transfer
from .parts import Part
from .sharded import ShardedPattern


@torch.compiler.disable
def sparse_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sharded: ShardedPattern,
    *,
    key_padding_mask: Tensor | None = None,
    attn_mask: Tensor | None = None,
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
    """This rank's rows of `csr_attention.sparse_attention` over the whole pattern.

    Every rank of the group calls it, and runs its backward, at the same time, even one whose shard is empty. Options
    not described here are those of the plain call.

    Args:
        query: `[B, H, len(sharded.rows), D]`.
        key: `[B, Hkv, len(sharded.keys), D]`. Its gradient includes what every other rank's rows contribute.
        value: `[B, Hkv, len(sharded.keys), Dv]`, likewise.
        key_padding_mask: `[B, len(sharded.keys)]`, on every rank or on none. It travels with the keys.
        attn_mask: `[len(sharded.rows), N]` or 4-D, with the keys of all ranks.
        bias: One value per entry of this rank's pattern, as are `edge_key` and `edge_value`.
        is_causal: Hides entries whose global column exceeds their global row plus `query_start`.
        dropout_p: Each rank draws a mask of its own, even if all share a seed.
    """
    if not isinstance(sharded, ShardedPattern):
        raise TypeError(f"sharded must be a ShardedPattern, got {type(sharded).__name__}; use ShardedPattern(pattern)")
    # Comparing notes costs a host sync, so only the first call does it.
    with contextlib.nullcontext() if sharded.has_run else failing_together(sharded.group):
        _check_lengths(query, key, sharded)
        options = in_use(
            key_padding_mask=key_padding_mask, bias=bias, edge_key=edge_key, edge_value=edge_value, dropout_p=dropout_p,
            is_causal=is_causal, query_start=_query_start(query_start, is_causal, sharded),
        )  # fmt: skip
        call = _with_attn_mask(check_call(query, key, value, sharded.outline, None, scale, options), attn_mask, sharded)
        own = _own_call(call, sharded)
        own_engine = choose(own, engine)
    if not sharded.has_run:
        check_alike(_shared_facts(call), sharded.group)
        sharded.has_run = True

    if not sharded.communicates:
        out, lse = autograd.attend(own_engine, own, with_lse=return_lse)
        return (out, lse) if return_lse else out

    # A rank with nothing to fetch takes every step too: that is what ties its backward to the others' gradients.
    transfers = _send(call, sharded)
    out, lse = _attend(own_engine, own)
    halo = _halo_call(call, sharded, *(transfer.wait() for transfer in transfers))
    halo_out, halo_lse = _attend(choose(halo, engine), halo)
    rows = sharded.halo.rows
    halo_out, halo_lse = merge_attention([out.index_select(2, rows), halo_out], [lse.index_select(2, rows), halo_lse])
    out = out.index_copy(2, rows, halo_out)
    return (out, lse.index_copy(2, rows, halo_lse)) if return_lse else out


def _check_lengths(query: Any, key: Any, sharded: ShardedPattern) -> None:
    for name, tensor, kind, run in (("query", query, "rows", sharded.rows), ("key", key, "keys", sharded.keys)):
        if checks.check_dense(name, tensor).shape[2] != len(run):
            raise ValueError(
                f"{name} has length {tensor.shape[2]} but this rank holds {len(run)} {kind}; pass only its share, "
                f"{name}[:, :, {run.start}:{run.stop}] of the whole"
            )
    if query.device != sharded.device:
        raise ValueError(f"query is on {query.device} but sharded is on {sharded.device}; build it on that device")


def _query_start(start: int | Tensor | None, is_causal: bool, sharded: ShardedPattern) -> int | Tensor | None:
    if start is not None or not is_causal:
        return start
    rows, keys = sharded.shape[2:]
    if rows != keys:
        raise ValueError(
            f"query_start is required with is_causal=True when the ranks hold {rows} queries and {keys} keys in all: "
            f"pass query_start={keys - rows} if the last query is at the last key, or 0 if the first is at the first"
        )
    return 0


def _with_attn_mask(call: Call, attn_mask: Any, sharded: ShardedPattern) -> Call:
    batch, heads, rows, _ = call.query.shape
    context = Context(batch, heads, rows, sharded.shape[3], 0, 0, call.pattern, call.query.dtype, sharded.device)
    return call.having(**checked_options(in_use(attn_mask=attn_mask), context))


def _shared_facts(call: Call) -> dict[str, Any]:
    """What decides the number and size of the messages."""
    key, value = call.key, call.value
    return {
        "the dtype of key": str(key.dtype),
        "the [batch, heads, dim] of key": [*key.shape[:2], key.shape[3]],
        "the dim of value": value.shape[3],
        "whether key_padding_mask is given": call.masks.key_padding is not None,
        "whether key or value needs a gradient": torch.is_grad_enabled() and (key.requires_grad or value.requires_grad),
    }


def _send(call: Call, sharded: ShardedPattern) -> list[Transfer]:
    """Starts keys and values on their way as one `[keys, B, Hkv, D + Dv]` message, and their padding as another."""
    exported = [t.permute(2, 0, 1, 3).index_select(0, sharded.exported) for t in (call.key, call.value)]
    messages = [torch.cat(exported, dim=3)]
    if call.masks.key_padding is not None:
        keep = call.masks.key_padding[:, 0, 0].expand(len(call.key), len(sharded.keys))
        messages.append(keep.T.index_select(0, sharded.exported).byte())
    return [Transfer(sharded.route, message) for message in messages]


def _own_call(call: Call, sharded: ShardedPattern) -> Call:
    padding, attention, start = call.masks
    if attention is not None and attention.shape[3] != 1:
        attention = attention[..., sharded.keys.start : sharded.keys.stop]
    if start is not None:
        start = start + (sharded.rows.start - sharded.keys.start)
        start = start if isinstance(start, Tensor) else max(-MAX_SIZE, min(start, MAX_SIZE))
    return _part_call(call, sharded.own, (call.query, call.key, call.value), Masks(padding, attention, start), stream=0)


def _halo_call(call: Call, sharded: ShardedPattern, fetched: Tensor, keep: Tensor | None = None) -> Call:
    halo, (_, attention, start) = sharded.halo, call.masks
    query = call.query.index_select(2, halo.rows)
    key, value = fetched.permute(1, 2, 0, 3).split([t.shape[3] for t in (call.key, call.value)], dim=3)
    for dim, kept in ((2, halo.rows), (3, halo.keys)):
        if attention is not None and attention.shape[dim] != 1:
            attention = attention.index_select(dim, kept)
    masks = Masks(None if keep is None else keep.T.bool().contiguous()[:, None, None], attention)
    part = _part_call(call, halo.part, (query, key, value), masks, stream=1)
    if start is None or (not isinstance(start, Tensor) and start >= halo.farthest):
        return part
    return _hiding(part, halo.distance > start)  # renumbered keys have no position, so causality becomes a bias


def _part_call(call: Call, part: Part, dense: tuple[Any, ...], masks: Masks, *, stream: int) -> Call:
    batch, heads = call.query.shape[:2]
    per_entry = {name: part.pick(call.options.get(name), batch, heads) for name in PER_ENTRY}
    dropout = forked(call.dropout, 2 * dist.get_rank() + stream)
    operands = dict(zip(DENSE, dense))
    return call.having(**operands, pattern=part.pattern, **per_entry, **masks.as_options(), dropout_p=dropout)


def _hiding(call: Call, hidden: Tensor) -> Call:
    query, bias = call.query, call.options.get("bias")
    if bias is None:
        bias = query.new_zeros((), dtype=working_dtype(query.dtype))
    bias = torch.where(per_head(hidden, query.shape[1]), -torch.inf, bias)
    return call.having(bias=bias)


def _attend(engine: Engine, call: Call) -> tuple[Tensor, Tensor]:
    out, lse = autograd.attend(engine, call, with_lse=True)
    assert lse is not None
    return out, lse
