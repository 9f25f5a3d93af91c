"""What the two fused engines share: their kernels' variants, arguments and buffers. See kernels/common/problem.cuh."""

import enum
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ...call import dropout
from ...call.core import ROW_BYTES_LIMIT, Call, Forward, Gradients, empty_rows, row_strides
from ...runtime.launch import broadcast_strides, float_slot, mask_slots, stream_handle
from ...runtime.recipe import Late, Recipe, Slots, Stub

ELEMENTS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
VECTOR_BYTES = 16
ABSENT = (0, 0, 0, 0)
NO_OPTIONS = (None,) * 7
"""What follows query, key and value among the inputs of a `Run`, in a call without options."""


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
    def vectors(self) -> int:
        """The 16-byte vectors in the wider kind of row, rounded up to a power of two."""
        return 1 << (max(self.key_dim, self.value_dim) * self.dtype.itemsize // VECTOR_BYTES - 1).bit_length()

    @property
    def needs_positions(self) -> bool:
        return self.bias or self.dropout or self.edge_key or self.edge_value

    def part_bytes(self, which: Pass) -> int:
        """The size of one line's sums, in one part of it."""
        return 4 * (self.value_dim + 4, self.key_dim, self.key_dim + self.value_dim)[which]

    def defines(self, which: Pass) -> dict[str, int | str]:
        options = {f"HAS_{name.upper()}": value for name, value in zip(self._fields[3:], self[3:])}
        sizes = {"KEY_DIM": self.key_dim, "VALUE_DIM": self.value_dim}
        return {"ELEMENT": ELEMENTS[self.dtype], "PASS": which, **sizes, **options}


class Sharing(NamedTuple):
    """The `Schedule` of kernels/common/schedule.cuh, but for its interleave."""

    pattern_heads: int
    units_per_pattern: int
    sharers: int


class Job:
    """A forward or a backward on its way to becoming a `Recipe`. An engine adds the launches."""

    def __init__(self, call: Call, inputs: Sequence[Tensor | None]) -> None:
        self.call, self.pattern = call, call.pattern
        self.recipe = Recipe(call.pattern.device, inputs, numbers=4)
        self._stubs = cast(list[Any], self.recipe.inputs)  # in the order of `prepare`'s
        self.query, self.key, self.value, *self._per_entry = self._stubs[:6]
        self.batch, self.heads, _, key_dim = self.query.shape
        self.heads_per_unit = heads_per_unit(call)
        bias, edge_key, edge_value = (stub is not None for stub in self._per_entry)
        options = (call.masks.can_hide, bias, call.dropout is not None, edge_key, edge_value)
        self._variant = Variant(call.operands.query.dtype, key_dim, self.value.shape[3], *options)

    def variant(self, which: Pass) -> Variant:
        return self._variant._replace(groups=True) if which == Pass.KEY and self.heads_per_unit > 1 else self._variant

    def sharing(self, heads_per_unit: int) -> Sharing:
        b, h, _, _ = self.pattern.shape
        units = self.heads // h // heads_per_unit
        return Sharing(h, units, self.batch // b * units)

    def start_forward(self, *, with_residual: bool) -> int:
        """Declares the outputs. Returns the `Problem`."""
        rows, dtype = self.query.shape[:3], self._variant.dtype
        out = self._rows(self.query, (*rows, self._variant.value_dim), dtype)
        stats = self._rows(self.query, (*rows, 2), torch.float32)
        return self._problem(out, stats, self._rows(self.query, out.shape, torch.bfloat16) if with_residual else None)

    def start_backward(self, *, key_pass: bool = True) -> tuple[int, int]:
        """Declares the gradients; without a key pass, those of key and value are float32 zeros to add to.

        Returns the `Problem` and the `Gradients`.
        """
        *saved, grad_out, grad_lse = self._stubs[10:]
        self.grad_out: Stub = grad_out
        dtype = self._variant.dtype
        grads: list[Stub | None] = [self._rows(self.query, self.query.shape, dtype)]
        for like in (self.key, self.value):
            if key_pass:
                grads.append(self._rows(like, (self.batch, self.heads // self.heads_per_unit, *like.shape[2:]), dtype))
            else:
                grads.append(self._rows(None, like.shape, torch.float32, zeroed=True))
        grads += [None if like is None else self._per_entry_gradient(like) for like in self._per_entry]
        self.key_sums = [*view(grads[1]), *view(grads[2])]

        rows = self.query.shape[:3]
        terms = (self.recipe.scratch(16 * math.prod(rows)), *row_strides(self.query[1:], (*rows, 1))[:3])
        slots = [*view(grad_out), *view(grad_lse), *terms, *[slot for grad in grads for slot in view(grad)]]
        return self._problem(*saved), self.recipe.struct([*slots, self.heads_per_unit])

    def _problem(self, out: Stub, stats: Stub, residual: Stub | None) -> int:
        scale, query_start, threshold, gain = self.recipe.numbers
        key_padding, attention, query_starts, seed = self._stubs[6:10]
        slots = [*view(self.query), *view(self.key), *view(self.value)]
        for stub in self._per_entry:
            slots += ABSENT if stub is None else (stub.address, *broadcast_strides(stub.shape, stub.strides)[:3])
        slots += (*view(out), *view(residual), stats.address, *[stride // 2 for stride in stats.strides[:3]])
        is_causal = self.call.masks.query_start is not None
        slots += mask_slots(key_padding, attention, query_starts, query_start, is_causal=is_causal)
        slots += (0 if seed is None else seed.address, threshold, gain)
        return self.recipe.struct([*slots, self.heads, self.heads // self.key.shape[1], scale])

    def _rows(self, like: Stub | None, shape: Sequence[int], dtype: torch.dtype, *, zeroed: bool = False) -> Stub:
        return self.recipe.output(shape, row_strides(like and like[1:], shape), dtype, zeroed=zeroed)

    def _per_entry_gradient(self, like: Stub) -> Stub:
        """Kernels write only the visible entries."""
        batch, heads, entries = self.batch, self.heads, like.shape[2]
        if len(like.shape) == 3:
            return self.recipe.output(
                (batch, heads, entries), (heads * entries, entries, 1), torch.float32, zeroed=True
            )
        zeroed = self._variant.masks or self._variant.bias or self.pattern.is_padded
        return self._rows(like, (batch, heads, *like.shape[2:]), self._variant.dtype, zeroed=zeroed)


AddLaunches = Callable[[Job], None]


class Run(NamedTuple):
    """A recipe and its arguments."""

    recipe: Recipe
    inputs: Sequence[Tensor | None]
    numbers: Sequence[int]
    stream: int

    def launch(self) -> list[Tensor]:
        return self.recipe.run(self.inputs, self.numbers, self.stream)


def run_forward(call: Call, add_launches: AddLaunches) -> Forward:
    results = prepare(call, (), add_launches).launch()
    query, _, value = call.operands[:3]
    dim = value.shape[3]
    if results[0].shape[3] != dim:
        results[::2] = [empty_rows(query, (*t.shape[:3], dim), t.dtype).copy_(t[..., :dim]) for t in results[::2]]
    return Forward(*results)


def run_backward(
    call: Call, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None, add_launches: AddLaunches
) -> Gradients:
    """Each gradient in its operand's shape and dtype."""
    more = (vectorised(saved.out), saved.stats, vectorised(saved.residual), vectorised(grad_out), grad_lse)
    results = iter(prepare(call, more, add_launches).launch())
    return tuple([None if like is None else fitted(next(results), like) for like in call.operands])


def heads_per_unit(call: Call) -> int:
    """How many consecutive heads share both their keys and their pattern."""
    heads = call.operands.query.shape[1]
    return math.gcd(heads // call.operands.key.shape[1], heads // call.pattern.shape[1])


def view(stub: Stub | None) -> Slots:
    """A `View` of a tensor that has the call's full shape."""
    return ABSENT if stub is None else (stub.address, *stub.strides[:3])


def part_buffers(job: Job, which: Pass, siblings: int, lines: int, counters: int) -> tuple[int | Late, ...]:
    """The `PartBuffers` for the parts of `lines` lines. The first counter is left to the caller."""
    if lines == 0:
        return 0, 0, 0
    sums = job.recipe.scratch(lines * job.variant(which).part_bytes(which))
    return siblings, sums, job.recipe.counters(1 + counters)._replace(offset=4)


def vectorised(tensor: Tensor | None) -> Tensor | None:
    """`tensor` if kernels can read its rows 16 bytes at a time; otherwise a copy, padded with zero channels."""
    if tensor is None:
        return None
    size, dim = tensor.itemsize, tensor.shape[3]
    batch, head, row, channel = tensor.stride()
    aligned = (tensor.data_ptr() | (batch | head | row | dim) * size) % VECTOR_BYTES == 0
    if aligned and channel == 1 and row * size < ROW_BYTES_LIMIT:
        return tensor
    padding = -dim % (VECTOR_BYTES // size)
    copy = empty_rows(tensor, (*tensor.shape[:3], dim + padding), tensor.dtype)
    if padding:
        copy[..., dim:] = 0
    copy[..., :dim] = tensor
    return copy


def prepare(call: Call, more: tuple[Tensor | None, ...], add_launches: AddLaunches) -> Run:
    """Finds the recipe for tensors of these shapes and strides, which is kept on the pattern."""
    query, key, value, bias, edge_key, edge_value = call.operands
    key_padding, attention, start = call.masks
    starts, first = (start, 0) if isinstance(start, Tensor) else (None, start or 0)
    seed, chances = None, (0, 0)
    if call.dropout is not None:
        seed, chances = call.dropout.seed, (dropout.threshold(call.dropout), float_slot(dropout.gain(call.dropout)))
    if edge_key is not None or edge_value is not None:
        edge_key, edge_value = vectorised(edge_key), vectorised(edge_value)
    operands = (vectorised(query), vectorised(key), vectorised(value), bias, edge_key, edge_value)
    inputs = (*operands, key_padding, attention, starts, seed, *more)

    def build() -> Recipe:
        job = Job(call, inputs)
        add_launches(job)
        return job.recipe

    layouts: list[Hashable] = [None if t is None else (t.shape, t.stride()) for t in inputs]
    stream = stream_handle(query.device)
    signature = (add_launches, query.dtype, start is None, stream, *layouts)
    return Run(call.pattern.store.recent(signature, build), inputs, (float_slot(call.scale), first, *chances), stream)


def fitted(grad: Tensor, like: Tensor) -> Tensor:
    """Drops padded channels, and sums over the batch elements and heads that shared the operand."""
    shape = like.shape
    if grad.shape == shape and grad.dtype == like.dtype:
        return grad
    grad = grad[..., : shape[-1]]
    if grad.shape != shape:
        grad = grad.unflatten(1, (shape[1], -1)).sum((2,) if grad.shape[0] == shape[0] else (0, 2)).reshape(shape)
    return grad if like.dim() == 3 else empty_rows(like, shape, like.dtype).copy_(grad)
