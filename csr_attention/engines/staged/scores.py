"""All that `staged` does for each entry beside its three stages: edge terms, the bias and the functions."""

import torch
from torch import Tensor

from ...call.core import Call
from ...call.masks import NO_MASKS
from ...call.projection import EdgeProjection, matrices_of, with_ones
from ...pattern.storage.csr import per_head
from . import stages
from .products import widened, widened_keys

_PER_FEATURE = ("edge_key", "edge_key_projection", "product_mod")


def weigh(call: Call, numbers: range | None = None) -> tuple[Tensor, Tensor]:
    """Each entry's probability and each row's log-sum-exp, without dropout and sinks, in the working dtype.

    `numbers` are those that the functions are given for the call's heads.
    """
    bias, function = call.options.get("bias"), call.options.get("score_mod")
    numbers = numbers or range(call.query.shape[1])
    is_per_feature = any(name in call.options for name in _PER_FEATURE)
    visible = _visible(call) if is_per_feature or function is not None else None
    products = _products(call, visible, numbers)
    if function is None or visible is None:
        if bias is None:
            return stages.softmax(products, call.pattern, call.masks, call.scale)
        scores = torch.where(bias == -torch.inf, -torch.inf, products * call.scale + bias)
        return stages.softmax(scores, call.pattern, call.masks, 1.0)

    (batch, heads, _), pattern = products.shape, call.pattern
    indices = [_count(call, range(batch))[:, None, None], _count(call, numbers)[:, None]]
    indices += [per_head(index.long(), heads) for index in (pattern.rows, pattern.columns)]

    def modified(products: Tensor, visible: Tensor) -> Tensor:
        scores = products * call.scale if bias is None else products * call.scale + bias
        return torch.where(visible, function.evaluate([scores, *indices], visible), -torch.inf)

    if function.program.can_hide and torch.is_grad_enabled():  # what it hides must send no gradient either
        with torch.no_grad():
            visible = modified(products, visible) != -torch.inf
        products = _products(call, visible, numbers) if is_per_feature else products
    return stages.softmax(modified(products, visible), pattern, NO_MASKS, 1.0)


def with_edge_values(out: Tensor, weights: Tensor, call: Call) -> Tensor:
    projection = call.options.get("edge_value_projection")
    if projection is None and "edge_value" not in call.options:
        return out
    visible = (weights != 0 if "score_mod" in call.options else _visible(call))[..., None]
    terms = call.options["edge_value"] if projection is None else _features(projection, out.dtype)
    messages = torch.where(visible, weights[..., None] * torch.where(visible, terms, 0), 0)
    if projection is None:
        return _added_to_rows(out, messages, call)
    sums = _added_to_rows(out.new_zeros(*out.shape[:3], messages.shape[3]), messages, call)
    return out + _times(sums, matrices_of(projection, out.shape[1], out.dtype).mT)


def row_of_each_entry(per_row: Tensor, call: Call) -> Tensor:
    return _taken(per_row, call.pattern.rows)


def _products(call: Call, visible: Tensor | None, numbers: range) -> Tensor:
    """Unscaled. `visible` keeps the features of hidden entries and of padding out of every product."""
    query, key = widened(call.query), widened_keys(call.key)
    (_, heads, _, dim), seen = query.shape, None if visible is None else visible[..., None]
    plain, projection = call.options.get("edge_key"), call.options.get("edge_key_projection")
    edges = plain if projection is None else _features(projection, query.dtype)
    if edges is not None and seen is not None:
        edges = torch.where(seen, edges, 0).to(query.dtype)
    matrices = None if projection is None else matrices_of(projection, heads, query.dtype)

    if (function := call.options.get("product_mod")) is not None:
        edges = query.new_zeros(()) if edges is None else edges if matrices is None else _times(edges, matrices.mT)
        columns = torch.where(call.pattern.listed, call.pattern.columns, 0)
        keys = _taken(per_head(key, heads).expand(-1, heads, -1, -1), columns)
        indices = _count(call, numbers)[:, None, None], _count(call, range(dim))
        return function.evaluate([row_of_each_entry(query, call), keys, edges, *indices], seen).sum(3)
    products = stages.sddmm(query, key, call.pattern, skip_zeros=call.can_hide)
    if edges is None or seen is None:
        return products
    queries = row_of_each_entry(query if matrices is None else _times(query, matrices), call)
    return products + (torch.where(seen, queries, 0) * edges).sum(3)


def _visible(call: Call) -> Tensor:
    visible = call.masks.visible(call.pattern, call.query.shape[1])
    bias = call.options.get("bias")
    return visible if bias is None else visible & (bias != -torch.inf)


def _count(call: Call, numbers: range) -> Tensor:
    return torch.arange(numbers.start, numbers.stop, numbers.step, device=call.query.device)


def _features(projection: EdgeProjection, dtype: torch.dtype) -> Tensor:
    return with_ones(projection, projection.features.to(dtype))[:, None]


def _times(rows: Tensor, matrices: Tensor) -> Tensor:
    with torch.autocast(rows.device.type, enabled=False):
        return rows @ matrices


def _taken(lines: Tensor, index: Tensor) -> Tensor:
    """`[B, H, E, D]` from `[B, H, L, D]` and `[b, h, E]`. Padding counts as line 0, which must exist."""
    if lines.shape[2] == 0:
        lines = torch.nn.functional.pad(lines, (0, 0, 0, 1))
    if index.shape[:2] == (1, 1):
        return lines.index_select(2, index[0, 0])
    return lines.gather(2, _spread(index, lines))


def _added_to_rows(per_row: Tensor, per_entry: Tensor, call: Call) -> Tensor:
    if per_row.shape[2] == 0:
        return per_row + per_entry[:, :, :0]
    return per_row.scatter_add(2, _spread(call.pattern.rows, per_row), per_entry)


def _spread(index: Tensor, lines: Tensor) -> Tensor:
    batch, heads, _, dim = lines.shape
    return per_head(index.long(), heads)[..., None].expand(batch, heads, -1, dim)
