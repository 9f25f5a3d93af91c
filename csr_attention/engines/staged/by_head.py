"""The three stages on the CPU for one head at a time, which keeps its scores in the cache.

It reads the pattern's own indices, so it holds nothing for each entry of each head but the weight.
"""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...call.core import Call, Gradients
from ...call.layouts import empty_rows, working_dtype
from ...pattern import Pattern
from . import cpu
from .matrix import Matrix

FEWEST_ENTRIES = 20_000
"""Smaller heads are quicker all at once."""
LANES = 64


def suits(call: Call) -> bool:
    if not call.query.is_cpu or call.options:
        return False
    b, h, _, keys = call.pattern.shape
    return call.pattern.nnz >= FEWEST_ENTRIES * b * h and call.pattern.longest_row <= keys


def forward(call: Call) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the log-sum-exp and the weights."""
    query, key, value, pattern, scale, *_ = call
    out = query.new_empty(*query.shape[:3], value.shape[3])
    lse = query.new_empty(query.shape[:3], dtype=working_dtype(query.dtype))
    weights = lse.new_empty(*query.shape[:2], pattern.num_slots)
    for source, heads in _heads(call):
        matrix = _matrix(pattern, source)
        rows = torch.repeat_interleave(matrix.offset.diff().long())
        scratch = weights.new_empty(len(rows))
        for head, kv_head in heads:
            scores = weights[head][: len(rows)]
            cpu.sddmm(scores, matrix, _widened(query[head]), _widened(key[kv_head]))
            peak = lse[head].fill_(torch.finfo(lse.dtype).min).scatter_reduce_(0, rows, scores.mul_(scale), "amax")
            total = cpu.row_sums(matrix, scores.sub_(_taken(peak, rows, scratch)).exp_(), pattern.shape[3])
            scores.div_(_taken(total.clamp(min=1), rows, scratch))  # the peak adds 1, unless all scores are -inf
            peak.add_(total.log_())
            out[head] = cpu.product(matrix, scores, _widened(value[kv_head]))
    return out, lse, weights


def gradients(call: Call, all_weights: Tensor, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
    query, key, value, pattern, scale, *_ = call
    grad_query, grad_key, grad_value = (empty_rows(t, t.shape, all_weights.dtype).zero_() for t in (query, key, value))
    transpose = pattern.private_transpose(with_order=True)
    assert transpose.order is not None
    for source, heads in _heads(call):
        by_row, by_key = _matrix(pattern, source), _matrix(transpose, source)
        rows = torch.repeat_interleave(by_row.offset.diff().long())
        order = transpose.order.view(*pattern.shape[:2], -1)[source][: len(rows)]
        grad_scores, scratch = (all_weights.new_empty(len(rows)) for _ in range(2))
        for head, kv_head in heads:
            weights, grad = all_weights[head][: len(rows)], _widened(grad_out[head])
            cpu.sddmm(grad_scores, by_row, grad, _widened(value[kv_head]))
            delta = cpu.row_sums(by_row, torch.mul(weights, grad_scores, out=scratch), pattern.shape[3])
            if grad_lse is not None:
                delta -= grad_lse[head]
            grad_scores.sub_(_taken(delta, rows, scratch)).mul_(weights).mul_(scale)
            grad_query[head] = cpu.product(by_row, grad_scores, _widened(key[kv_head]))
            grad_key[kv_head].add_(cpu.product(by_key, _taken(grad_scores, order, scratch), _widened(query[head])))
            grad_value[kv_head].add_(cpu.product(by_key, _taken(weights, order, scratch), grad))
    return grad_query, grad_key, grad_value


_Head = tuple[int, int]


def _heads(call: Call) -> Iterator[tuple[_Head, list[tuple[_Head, _Head]]]]:
    """Each head of the pattern, and the query heads that it serves, each with its key head."""
    (batch, heads, _, _), (b, h, _, _) = call.query.shape, call.pattern.shape
    group = heads // call.key.shape[1]
    for source in itertools.product(range(b), range(h)):
        served = (range(n * size, (n + 1) * size) for n, size in zip(source, (batch // b, heads // h)))
        yield source, [((element, head), (element, head // group)) for element, head in itertools.product(*served)]


def _matrix(pattern: Pattern, head: _Head) -> Matrix:
    offset, columns = (tensor[head] for tensor in pattern.indices())
    return Matrix(offset, columns[: int(offset[-1])], None, 0)


def _taken(values: Tensor, index: Tensor, out: Tensor) -> Tensor:
    """`values[index]`, looked up as the rows of a matrix, since torch gives a vector to one thread."""
    shape = LANES, len(index) // LANES
    most = math.prod(shape)
    torch.gather(values.expand(LANES, -1), 1, index[:most].view(shape), out=out[:most].view(shape))
    torch.index_select(values, 0, index[most:], out=out[most:])
    return out


def _widened(rows: Tensor) -> Tensor:
    return rows.to(working_dtype(rows.dtype)).contiguous()
