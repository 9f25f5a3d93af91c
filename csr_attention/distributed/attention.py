"""Attention over a `ShardedPattern`: own keys while the others travel, then the others, merged by log-sum-exp."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..call import checks
from ..call.core import Call
from ..call.dropout import forked
from ..call.functions import SCORE, renumbered, trace
from ..call.layouts import working_dtype
from ..call.options import PER_ENTRY, PROJECTIONS, in_use, mapped, with_obstacle
from ..call.projection import EdgeProjection
from ..dispatch import autograd
from ..dispatch.fallback import choose
from ..dispatch.prepared import check_call
from ..engines.interface import Engine
from ..functional import merge_attention
from ..pattern.checks import MAX_SIZE
from ..pattern.storage.csr import per_head
from ..runtime.private import unobserved
from .agreement import agreeing
from .channel import waiting_group
from .exchange import Transfer
from .options import PER_KEY, PER_PAIR, facts_of, with_options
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
    """This rank's rows of `csr_attention.sparse_attention` over the whole pattern.

    Every rank of the group calls it, and runs its backward, at the same time, even one whose shard is empty. Bad
    or differing arguments raise on all of them. Options not described here are those of the plain call.

    Args:
        query: `[B, H, len(sharded.rows), D]`.
        key: `[B, Hkv, len(sharded.keys), D]`. Its gradient includes what every other rank's rows contribute.
        value: `[B, Hkv, len(sharded.keys), Dv]`, likewise.
        key_padding_mask: `[B, len(sharded.keys)]`, on every rank or on none. It travels with the keys.
        attn_mask: `[len(sharded.rows), N]` or 4-D, with the keys of all ranks.
        bias: One value per entry of this rank's pattern, as are `edge_key` and `edge_value`.
        score_mod: Is given global rows and keys. Like `sink_logits` and the weights of an `EdgeProjection`, the
            tensors that a function captures get the gradient of this rank's rows, as a layer's weights do.
        is_causal: Hides entries whose global column exceeds their global row plus `query_start`.
        dropout_p: Each rank draws a mask of its own, even if all share a seed.
    """
    _check_sharded(sharded)
    with agreeing(sharded.group) as facts:
        _check_lengths(query, key, sharded)
        given = in_use(
            key_padding_mask=key_padding_mask, attn_mask=attn_mask, bias=bias, edge_key=edge_key, edge_value=edge_value,
            score_mod=score_mod, product_mod=product_mod, sink_logits=sink_logits,
            is_causal=is_causal, query_start=query_start, dropout_p=dropout_p,
        )  # fmt: skip
        call = with_options(check_call(query, key, value, sharded.own.pattern, None, scale, {}), given, sharded)
        own = _own_call(_with_function(call, _own_function(score_mod, sharded)), sharded)
        own_engine = choose(own, engine)
        facts.update(facts_of(call, given, sharded))
        if sharded.communicates:
            for_halo = _with_function(call, _halo_function(score_mod, call, sharded)).having(sink_logits=None)
            if engine != "auto":
                _check_halo_engine(for_halo, sharded, engine)

    if not sharded.communicates:
        out, lse = autograd.attend(own_engine, own, with_lse=return_lse)
        return (out, lse) if return_lse else out

    # A rank with nothing to fetch takes every step too: that is what ties its backward to the others' gradients.
    transfers = {name: Transfer(sharded.route, rows) for name, rows in _messages(call, sharded.exported).items()}
    out, lse = _attend(own_engine, own)
    halo = _halo_call(for_halo, sharded, {name: transfer.wait() for name, transfer in transfers.items()})
    (halo_out, halo_lse), rows = _attend(choose(halo, engine), halo), sharded.halo.rows
    halo_out, halo_lse = merge_attention([out.index_select(2, rows), halo_out], [lse.index_select(2, rows), halo_lse])
    out = out.index_copy(2, rows, halo_out)
    return (out, lse.index_copy(2, rows, halo_lse)) if return_lse else out


def _check_sharded(sharded: Any) -> None:
    if not isinstance(sharded, ShardedPattern):
        group = waiting_group()
        with contextlib.nullcontext() if group is None else agreeing(group):
            raise TypeError(
                f"sharded must be a ShardedPattern, got {type(sharded).__name__}; use ShardedPattern(pattern)"
            )


def _check_lengths(query: Any, key: Any, sharded: ShardedPattern) -> None:
    for name, tensor, kind, run in (("query", query, "rows", sharded.rows), ("key", key, "keys", sharded.keys)):
        if checks.check_dense(name, tensor).shape[2] != len(run):
            raise ValueError(
                f"{name} has length {tensor.shape[2]} but this rank holds {len(run)} {kind}; pass only its share, "
                f"{name}[:, :, {run.start}:{run.stop}] of the whole"
            )
    if query.device != sharded.device:
        raise ValueError(f"query is on {query.device} but sharded is on {sharded.device}; build it on that device")


def _check_halo_engine(call: Call, sharded: ShardedPattern, engine: str) -> None:
    """An engine may refuse one rank's halo alone, and that has to be known while the other ranks can be told."""

    def check() -> None:
        with unobserved(), torch.no_grad():
            nothing = _messages(call, sharded.exported[:0])
            blank = {name: rows.new_zeros(len(sharded.halo.keys), *rows.shape[1:]) for name, rows in nothing.items()}
            choose(_halo_call(call, sharded, blank), engine)

    signature = (engine, call.query.dtype, call.query.shape, call.key.shape, call.value.shape, *call.options)
    sharded.own.pattern.store.recent(signature, check)


def _messages(call: Call, keys: Tensor) -> dict[str, Tensor]:
    """A row for each of `keys`: keys and values as one `[keys, B, Hkv, D + Dv]` message, and each mask as another."""
    pair = [tensor.permute(2, 0, 1, 3).index_select(0, keys) for tensor in (call.key, call.value)]
    messages = {"pair": torch.cat(pair, dim=3)}
    for name, mask in _among(call, PER_KEY).items():
        whole = mask.expand(len(call.key), -1, -1, call.key.shape[2])
        messages[name] = whole.movedim(3, 0).index_select(0, keys).byte()
    return messages


def _own_function(score_mod: Any, sharded: ShardedPattern) -> Any:
    row, key = sharded.rows.start, sharded.keys.start
    return None if score_mod is None else renumbered(score_mod, SCORE, i=lambda i: i + row, j=lambda j: j + key)


def _halo_function(score_mod: Any, call: Call, sharded: ShardedPattern) -> Any:
    """Renumbered keys have no position, so for a compact pattern this also does the work of causality."""
    halo, first = sharded.halo, sharded.rows.start
    rows, keys, start = halo.rows, halo.keys, _start_that_hides(call, sharded)
    if score_mod is not None:
        score_mod = renumbered(score_mod, SCORE, i=lambda i: rows[i] + first, j=lambda j: keys[j])
    if start is None or halo.distance is not None:
        return score_mod
    stops = torch.searchsorted(keys, rows + first + start, right=True).view(-1, len(rows)).expand(len(call.query), -1)

    def causal(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        return torch.where(j < stops[b, i], score if score_mod is None else score_mod(score, b, h, i, j), -torch.inf)

    return causal


def _start_that_hides(call: Call, sharded: ShardedPattern) -> Tensor | int | None:
    """`query_start`, unless causality is sure to leave the halo whole."""
    start, halo = call.masks.query_start, sharded.halo
    is_whole = start is None or len(halo.keys) == 0 or (not isinstance(start, Tensor) and start >= halo.farthest)
    return None if is_whole else start


def _with_function(call: Call, score_mod: Any) -> Call:
    if score_mod is None:
        return call
    function = trace(score_mod, SCORE, working_dtype(call.query.dtype), call.query.device)
    return call._replace(options=with_obstacle({**call.options, "score_mod": function}), memo=None)


def _own_call(call: Call, sharded: ShardedPattern) -> Call:
    owned = slice(sharded.keys.start, sharded.keys.stop)
    changes: dict[str, Any] = {name: t[..., owned] for name, t in _among(call, PER_PAIR).items() if t.shape[3] != 1}
    if (start := call.masks.query_start) is not None:
        start = start + (sharded.rows.start - sharded.keys.start)
        changes["query_start"] = start if isinstance(start, Tensor) else max(-MAX_SIZE, min(start, MAX_SIZE))
    return _part_call(call, sharded.own, stream=0).having(**changes)


def _halo_call(call: Call, sharded: ShardedPattern, fetched: Mapping[str, Tensor]) -> Call:
    halo, start = sharded.halo, _start_that_hides(call, sharded)
    query = call.query.index_select(2, halo.rows)
    key, value = fetched["pair"].permute(1, 2, 0, 3).split([call.key.shape[3], call.value.shape[3]], dim=3)
    changes = {name: fetched[name].movedim(0, 3).bool().contiguous() for name in _among(call, PER_KEY)}
    for name, values in _among(call, PER_PAIR).items():
        for dim, kept in ((2, halo.rows), (3, halo.keys)):
            values = values if values.shape[dim] == 1 else values.index_select(dim, kept)
        changes[name] = values
    part = _part_call(call, halo.part, stream=1)
    part = part.having(query=query, key=key, value=value, is_causal=None, query_start=None, **changes)
    return part if start is None or halo.distance is None else _hiding(part, halo.distance > start)


def _part_call(call: Call, part: Part, *, stream: int) -> Call:
    batch, heads, _, _ = call.query.shape

    def pick(name: str, values: Any) -> Any:
        if isinstance(values, EdgeProjection):
            return replace(values, features=part.pick(values.features[:, None], batch, 1)[:, 0])
        return part.pick(values, batch, heads)

    picked = mapped(pick, _among(call, (*PER_ENTRY, *PROJECTIONS)))
    return call.having(pattern=part.pattern, dropout_p=forked(call.dropout, 2 * dist.get_rank() + stream), **picked)


def _among(call: Call, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: call.options[name] for name in names if name in call.options}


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
