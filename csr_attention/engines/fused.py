"""What the two fused engines share: their kernels' variants, arguments and buffers. See kernels/problem.cuh."""

import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..backends.cuda.launch import (
    Kernel,
    broadcast_view_slots,
    float_slot,
    mask_slots,
    record,
    struct_view_slots,
    view_slots,
)
from . import dropout
from .call import Call, Forward, Gradients, Operands, empty_rows

ELEMENTS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
VECTOR_BYTES = 16
MERGE_THREADS = 64


class Pass(enum.IntEnum):
    FORWARD = 0
    QUERY = 1
    KEY = 2


class Variant(NamedTuple):
    """All that a kernel is compiled for. Lengths, head counts and entry counts are not among them."""

    dtype: torch.dtype
    key_dim: int
    value_dim: int
    masks: bool = False
    bias: bool = False
    dropout: bool = False
    edge_key: bool = False
    edge_value: bool = False
    groups: bool = False

    @property
    def lanes(self) -> int:
        """How many threads hold a row, 16 bytes each."""
        vectors = max(self.key_dim, self.value_dim) * self.dtype.itemsize // VECTOR_BYTES
        return min(32, 1 << (vectors - 1).bit_length())

    @property
    def needs_positions(self) -> bool:
        return self.bias or self.dropout or self.edge_key or self.edge_value

    def part_width(self, which: Pass) -> int:
        return (self.value_dim + 4, self.key_dim, self.key_dim + self.value_dim)[which]

    def defines(self, which: Pass) -> dict[str, int | str]:
        options = {f"HAS_{name.upper()}": value for name, value in zip(self._fields[3:], self[3:])}
        sizes = {"KEY_DIM": self.key_dim, "VALUE_DIM": self.value_dim, "LANES": self.lanes}
        return {"ELEMENT": ELEMENTS[self.dtype], "PASS": which, **sizes, **options}


class Schedule(NamedTuple):
    """The `Schedule` of kernels/schedule.cuh."""

    pattern_heads: int
    units_per_pattern: int
    sharers: int
    interleave: int = 1


class SplitLines(NamedTuple):
    """What kernels/merge.cu needs to join the parts of split lines."""

    lines: Tensor  # [lines, 4] int32: pattern, line, first part, part count
    parts: int
    part_stride: int = 1


class Job:
    """A call on its way to the kernels, with operands whose rows are whole, aligned vectors."""

    def __init__(self, call: Call) -> None:
        query, key, value, bias, edge_key, edge_value = call.operands
        self.call, self.pattern, self.device = call, call.pattern, query.device
        self.query, self.key, self.value = vectorised(query), vectorised(key), vectorised(value)
        self.edge_key = None if edge_key is None else vectorised(edge_key)
        self.edge_value = None if edge_value is None else vectorised(edge_value)
        self.batch, self.heads, _, key_dim = self.query.shape
        _, kv_heads, _, value_dim = self.value.shape
        self.heads_per_key = self.heads // kv_heads
        self.heads_per_unit = heads_per_unit(call)
        options = (bias is not None, call.dropout is not None, edge_key is not None, edge_value is not None)
        self.variant = Variant(query.dtype, key_dim, value_dim, call.masks.can_hide, *options)

    def key_pass_variant(self) -> Variant:
        return self.variant._replace(groups=True) if self.heads_per_unit > 1 else self.variant

    def schedule(self, heads_per_unit: int, interleave: int = 1) -> Schedule:
        b, h, _, _ = self.pattern.shape
        units = self.heads // h // heads_per_unit
        return Schedule(h, units, self.batch // b * units, interleave)

    def problem(self, result: Forward) -> np.ndarray:
        call = self.call
        slots = [*view_slots(self.query), *view_slots(self.key), *view_slots(self.value)]
        for per_entry in (call.operands.bias, self.edge_key, self.edge_value):
            slots += broadcast_view_slots(per_entry)
        slots += (*view_slots(result.out), *view_slots(result.residual), *struct_view_slots(result.stats))
        slots += mask_slots(call.masks)
        if call.dropout is None:
            slots += (0, 0, 0)
        else:
            gain = float_slot(dropout.gain(call.dropout))
            slots += (call.dropout.seed.data_ptr(), dropout.threshold(call.dropout), gain)
        return record((*slots, self.heads, self.heads_per_key, float_slot(call.scale)))

    def empty_parts(self, which: Pass, split: SplitLines | None) -> Tensor | None:
        if split is None:
            return None
        shape = (split.parts, self._merge_schedule(which).sharers, self.variant.part_width(which))
        return self.query.new_empty(shape, dtype=torch.float32)

    def merge(self, which: Pass, target: np.ndarray, split: SplitLines | None, parts: Tensor | None) -> None:
        """Joins parts into the results of `target`: the problem in the forward, the gradients in the backward."""
        if split is None or parts is None:
            return
        schedule, count = self._merge_schedule(which), split.lines.shape[0]
        merge = record((split.lines.data_ptr(), count, split.part_stride, parts.data_ptr(), *schedule))
        blocks = -(-count * schedule.sharers * self.variant.lanes // MERGE_THREADS)
        merge_kernel(which, *self.variant[:3])(self.device, blocks, MERGE_THREADS, target, merge)

    def _merge_schedule(self, which: Pass) -> Schedule:
        return self.schedule(self.heads_per_unit if which == Pass.KEY else 1)


class Backward(NamedTuple):
    """A backward's buffers, and the two structs that name them."""

    problem: np.ndarray
    grads: np.ndarray
    results: Operands  # `key` and `value` have a head for each unit
    inputs: tuple[Tensor | None, ...]  # kept alive until the kernels are launched


def run_forward(call: Call, launch: Callable[[Job, np.ndarray], None], *, with_residual: bool) -> Forward:
    job = Job(call)
    query, dim = call.operands.query, call.operands.value.shape[3]
    rows = query.shape[:3]
    shape = (*rows, job.variant.value_dim)
    out, stats = empty_rows(query, shape, query.dtype), empty_rows(query, (*rows, 2), torch.float32)
    residual = empty_rows(query, shape, torch.bfloat16) if with_residual else None
    result = Forward(out, stats, residual)
    launch(job, job.problem(result))
    if dim == shape[3]:
        return result
    return Forward(_trimmed(out, query, dim), stats, None if residual is None else _trimmed(residual, query, dim))


def start_backward(
    job: Job, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None, *, key_pass: bool = True
) -> Backward:
    """Without a key pass, the key and value gradients are float32 zeros to add to."""
    query, key, value, bias, edge_key, edge_value = job.call.operands
    dtype, key_dim, value_dim = job.variant[:3]
    saved = Forward(vectorised(saved.out), saved.stats, None if saved.residual is None else vectorised(saved.residual))
    grad_out = vectorised(grad_out)
    terms = empty_rows(query, (*query.shape[:3], 4), torch.float32)

    keys = (job.batch, job.heads // job.heads_per_unit, key.shape[2])
    if key_pass:
        key_grads = empty_rows(key, (*keys, key_dim), dtype), empty_rows(value, (*keys, value_dim), dtype)
    else:
        key_grads = _float_zeros(job.key), _float_zeros(job.value)
    results = Operands(
        empty_rows(query, job.query.shape, dtype),
        *key_grads,
        None if bias is None else bias.new_zeros(job.batch, job.heads, bias.shape[2]),
        None if edge_key is None else _edge_gradient(job, edge_key, key_dim),
        None if edge_value is None else _edge_gradient(job, edge_value, value_dim),
    )
    slots = [*view_slots(grad_out), *view_slots(grad_lse), *struct_view_slots(terms)]
    for result in results:
        slots += view_slots(result)
    return Backward(job.problem(saved), record((*slots, job.heads_per_unit)), results, (*saved, grad_out, terms))


def finish_backward(job: Job, backward: Backward) -> Gradients:
    """Each gradient in its operand's shape and dtype."""
    return tuple(
        grad if grad is None or (grad.shape == like.shape and grad.dtype == like.dtype) else _reduced(grad, like)
        for grad, like in zip(backward.results, job.call.operands)
    )


def heads_per_unit(call: Call) -> int:
    """How many consecutive heads share both their keys and their pattern."""
    heads = call.operands.query.shape[1]
    return math.gcd(heads // call.operands.key.shape[1], heads // call.pattern.shape[1])


@functools.cache
def merge_kernel(which: Pass, dtype: torch.dtype, key_dim: int, value_dim: int) -> Kernel:
    return Kernel("merge.cu", f"merge_{which.name.lower()}", Variant(dtype, key_dim, value_dim).defines(Pass.FORWARD))


def vectorised(tensor: Tensor) -> Tensor:
    """`tensor` if kernels can read its rows 16 bytes at a time; otherwise a copy, padded with zero channels."""
    size, dim = tensor.element_size(), tensor.shape[3]
    batch, head, row, channel = tensor.stride()
    aligned = (tensor.data_ptr() | (batch | head | row | dim) * size) % VECTOR_BYTES == 0
    if aligned and channel == 1 and row * size < 2**32:
        return tensor
    padding = -dim % (VECTOR_BYTES // size)
    copy = empty_rows(tensor, (*tensor.shape[:3], dim + padding), tensor.dtype)
    if padding:
        copy[..., dim:] = 0
    copy[..., :dim] = tensor
    return copy


def _float_zeros(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape, dtype=torch.float32)


def _edge_gradient(job: Job, like: Tensor, dim: int) -> Tensor:
    grad = empty_rows(like, (job.batch, job.heads, like.shape[2], dim), like.dtype)
    return grad.zero_() if job.variant.masks or job.variant.bias or job.pattern.is_padded else grad


def _trimmed(tensor: Tensor, layout: Tensor, dim: int) -> Tensor:
    return empty_rows(layout, (*tensor.shape[:3], dim), tensor.dtype).copy_(tensor[..., :dim])


def _reduced(grad: Tensor, like: Tensor) -> Tensor:
    """Drops padded channels, and sums over the batch elements and heads that shared the operand."""
    shape: Sequence[int] = like.shape
    grad = grad[..., : shape[-1]]
    if grad.shape != shape:
        grad = grad.unflatten(1, (shape[1], -1)).sum((2,) if grad.shape[0] == shape[0] else (0, 2)).reshape(shape)
    return grad if like.dim() == 3 else empty_rows(like, shape, like.dtype).copy_(grad)
