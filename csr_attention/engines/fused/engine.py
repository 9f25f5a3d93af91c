"""What the two fused engines share: a call finds its recipe by its tensors' layouts, and runs it."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import torch
from torch import Tensor

from ...call import dropout
from ...call.core import Call, Forward, Gradients
from ...call.layouts import ROW_BYTES_LIMIT, empty_rows
from ...runtime.gpus import stream_handle
from ...runtime.recipe import Recipe
from ...runtime.structs import float_bits
from .job import Job
from .variants import ELEMENTS, VECTOR_BYTES


class FusedEngine:
    """An `Engine` but for its refusals, its estimate, and the launches that it adds to a `Job`."""

    name: str
    options: Collection[str]
    composite = None

    def add_forward(self, job: Job, training: bool) -> None:
        raise NotImplementedError

    def add_backward(self, job: Job, deterministic: bool) -> None:
        raise NotImplementedError

    def plan_refusal(self, call: Call) -> str | None:
        return None

    def forward(self, call: Call, *, training: bool) -> Forward:
        results = _run(call, {}, self.add_forward, training)
        stats, dim = results.pop("stats"), call.value.shape[3]
        if results["out"].shape[3] != dim:
            results = {name: _without_padding(rows, call.query, dim) for name, rows in results.items()}
        return Forward(results.pop("out"), stats, results)

    def backward(self, call: Call, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        inputs = {"out": saved.out, "stats": saved.stats, "grad_out": grad_out, **saved.extras}
        if grad_lse is not None:
            inputs["grad_lse"] = grad_lse
        results = _run(call, inputs, self.add_backward, torch.are_deterministic_algorithms_enabled())
        return {name: _fitted(results[name], like) for name, like in call.operands.items()}


class _Found(NamedTuple):
    recipe: Recipe
    copied: list[str]  # the inputs that kernels cannot read where they lie


def _run(call: Call, inputs: dict[str, Tensor], add: Callable[[Job, bool], None], mode: bool) -> dict[str, Tensor]:
    """Runs what `add(job, mode)` launches, on the call's tensors and `inputs`. The recipe is kept on the pattern."""
    query, inputs["key"], inputs["value"], pattern, scale, options = call
    inputs["query"] = query
    numbers = (float_bits(scale), *(_add_options(call, inputs) if options else (0, 0, 0)))

    def build() -> _Found:
        copied = [name for name, tensor in inputs.items() if _holds_rows(name, tensor) and not _is_aligned(tensor)]
        job = Job(call, {**inputs, **{name: _aligned_like(inputs[name], "meta") for name in copied}})
        add(job, mode)
        return _Found(job.recipe, copied)

    stream = stream_handle(pattern.device)
    layouts = [(name, t.shape, t.stride(), t.data_ptr() % VECTOR_BYTES) for name, t in inputs.items()]
    recipe, copied = pattern.store.recent((add, mode, query.dtype, stream, *options, *layouts), build)
    for name in copied:
        inputs[name] = _aligned(inputs[name])
    return recipe.run(inputs.values(), numbers, stream)


def _add_options(call: Call, inputs: dict[str, Tensor]) -> tuple[int, int, int]:
    """Adds the options' tensors to `inputs`, and returns the rest of `job.NUMBERS`."""
    inputs.update({name: value for name, value in call.options.items() if isinstance(value, Tensor)})
    start = 0 if "query_start" in inputs else call.options.get("query_start", 0)
    if (drop := call.dropout) is None:
        return start, 0, 0
    inputs["seed"] = drop.seed
    return start, dropout.threshold(drop), float_bits(dropout.gain(drop))


def _holds_rows(name: str, tensor: Tensor) -> bool:
    return tensor.dim() == 4 and tensor.dtype in ELEMENTS and name != "stats"


def _is_aligned(tensor: Tensor) -> bool:
    """Whether kernels can read its rows 16 bytes at a time."""
    size, dim = tensor.itemsize, tensor.shape[3]
    batch, head, row, channel = tensor.stride()
    aligned = (tensor.data_ptr() | (batch | head | row | dim) * size) % VECTOR_BYTES == 0
    return aligned and channel == 1 and row * size < ROW_BYTES_LIMIT


def _aligned(tensor: Tensor) -> Tensor:
    """A copy that is, padded with zero channels."""
    copy, dim = _aligned_like(tensor, tensor.device), tensor.shape[3]
    if copy.shape[3] > dim:
        copy[..., dim:] = 0
    copy[..., :dim] = tensor
    return copy


def _aligned_like(tensor: Tensor, device: torch.device | str) -> Tensor:
    *lines, dim = tensor.shape
    return empty_rows(tensor, (*lines, dim + -dim % (VECTOR_BYTES // tensor.itemsize)), tensor.dtype, device)


def _without_padding(rows: Tensor, like: Tensor, dim: int) -> Tensor:
    return empty_rows(like, (*rows.shape[:3], dim), rows.dtype).copy_(rows[..., :dim])


def _fitted(grad: Tensor, like: Tensor) -> Tensor:
    """Drops padded channels, and sums over the batch elements and heads that shared the operand."""
    shape = like.shape
    if grad.shape == shape and grad.dtype == like.dtype:
        return grad
    grad = grad[..., : shape[-1]]
    if grad.shape != shape:
        grad = grad.unflatten(1, (shape[1], -1)).sum((2,) if grad.shape[0] == shape[0] else (0, 2)).reshape(shape)
    return grad if like.dim() == 3 else empty_rows(like, shape, like.dtype).copy_(grad)
