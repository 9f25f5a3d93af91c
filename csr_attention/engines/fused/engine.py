"""What the two fused engines share: a call finds its recipe by its tensors' layouts, and runs it."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...call import dropout
from ...call.core import DENSE, Call, Forward, Gradients
from ...call.layouts import VECTOR_BYTES, empty_rows
from ...call.options import EDGE_PAIRS, FUNCTIONS, PROJECTIONS
from ...runtime.captures import is_capturing
from ...runtime.gpus import kernel_refusal, runs_kernels
from ...runtime.private import stream_handle
from ...runtime.recipe import Recipe
from ...runtime.structs import float_bits
from . import copies, functions
from .job import Job
from .runs import indices_of
from .variants import ELEMENTS

_NO_OPTIONS: tuple[Mapping[str, Tensor], Sequence[int], Sequence[Hashable]] = ({}, (0, 0, 0), ())
_EDGE_TERMS = frozenset().union(*EDGE_PAIRS)


class _Prepared(NamedTuple):
    """A forward or a backward for one pattern, stream and layout of the tensors."""

    recipe: Recipe
    copied: dict[int, Tensor]  # by place, the inputs that kernels do not read where they lie: their copies' layouts
    fits: bool  # whether the gradients come in their operands' shapes and dtypes
    takes_indices: bool  # as its last inputs, and so serves every pattern that is alike


class FusedEngine:
    """An `Engine` but for its own refusals, its estimate, and the launches that it adds to a `Job`."""

    name: str
    options: Collection[str]
    composite = None

    def refusal(self, call: Call) -> str | None:
        query = call.query
        if not runs_kernels(query.device):
            return kernel_refusal(query.device)
        if query.dtype not in ELEMENTS:
            return f"it needs float32, float16 or bfloat16, not {query.dtype}"
        return self.own_refusal(call)

    def own_refusal(self, call: Call) -> str | None:
        raise NotImplementedError

    def extras(self, call: Call) -> Sequence[str]:
        """The fields of the `Problem` that a forward fills only for its backward."""
        return ("ungained",) if "dropout_p" in call.options and call.query.itemsize == 2 else ()

    def add_forward(self, job: Job, extras: Sequence[str]) -> None:
        raise NotImplementedError

    def add_backward(self, job: Job, deterministic: bool) -> None:
        raise NotImplementedError

    def needs_no_plan(self, call: Call) -> bool:
        """Whether the forward's launches read nothing of the pattern but its indices."""
        return False

    def plan_refusal(self, call: Call) -> str | None:
        return None

    def forward(self, call: Call, *, training: bool) -> Forward:
        prepared, values, inputs = self._find(call, (), training)
        out, stats, *extras = _run(prepared, values, inputs)
        if prepared.copied and out.shape[3] != (dim := call.value.shape[3]):
            out, *extras = (_without_padding(rows, call.query, dim) for rows in (out, *extras))
        if training and ("trained", self) not in call.pattern.store:
            self._prepare_backward(call, (out, stats, out, *extras))
        return Forward(out, stats, extras)

    def backward(self, call: Call, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        out, stats, extras = saved
        if not any(grad_out.stride()) and len(out) == 1:  # a sum's: this copy fits the recipe made in the forward
            grad_out = torch.empty_like(out).copy_(grad_out)
        more = (out, stats, grad_out, *extras) if grad_lse is None else (out, stats, grad_out, *extras, grad_lse)
        prepared, values, inputs = self._find(call, more, torch.are_deterministic_algorithms_enabled())
        gradients = _run(prepared, values, inputs)
        return gradients if prepared.fits else list(map(_fitted, gradients, call.operands.values()))

    def _prepare_backward(self, call: Call, more: Sequence[Tensor]) -> None:
        """For a new pattern, while its forward runs: autograd's own thread is several times slower at Python."""
        if not is_capturing(stream_handle(call.query.get_device())):
            self._find(call._replace(memo=None), more, torch.are_deterministic_algorithms_enabled())
            call.pattern.derived(("trained", self), tuple)

    def _find(self, call: Call, more: Sequence[Tensor], mode: bool) -> tuple[_Prepared, list[int], list[Tensor]]:
        """The forward, where `mode` is whether it trains; or, given `more` tensors, the backward. Also what it runs on.

        The recipe depends on the layout of every tensor. A call's memo already stands for those of the first three.
        """
        query, key, value, pattern, scale, options, memo = call
        tensors, numbers, structure = _of_options(call) if options else _NO_OPTIONS
        inputs = [query, key, value, *tensors.values(), *more]
        values = [float_bits(scale), *numbers]
        stream = stream_handle(query.get_device())
        key_address, value_address = key.data_ptr(), value.data_ptr()
        facts: list[Any] = [self, mode, stream, key_address == value_address, *options, *structure]
        in_memo = None if tensors or more else tuple(facts)
        if memo and (prepared := memo.get(in_memo)):
            values += query.data_ptr(), key_address, value_address
        else:
            facts += query.dtype, query.shape, key.shape, value.shape
            for name, tensor in tensors.items():
                facts += name, tensor.shape
            for tensor in inputs:
                values.append(address := tensor.data_ptr())
                facts += tensor.stride(), address % VECTOR_BYTES
            is_shared = not (more or pattern.is_measured) and self.needs_no_plan(call)
            keep = pattern.for_alike if is_shared else pattern.store.recent
            prepared = keep(tuple(facts), self._prepare, call, tensors, inputs, mode, is_shared)
            if memo is not None and in_memo and (is_shared or (pattern.is_measured and not is_capturing(stream))):
                memo[in_memo] = prepared
        if prepared.takes_indices:
            values += [tensor.data_ptr() for tensor in indices_of(pattern)]
        return prepared, values, inputs

    def _prepare(
        self, call: Call, names: Collection[str], tensors: Sequence[Tensor], mode: bool, takes_indices: bool
    ) -> _Prepared:
        """`names` are those of the options' tensors."""
        inputs = dict(zip((*DENSE, *names, "out", "stats", "grad_out", *self.extras(call), "grad_lse"), tensors))
        copied = copies.needed(call, inputs)
        read = [copied.get(place, tensor) for place, tensor in enumerate(tensors)]
        indices = {f"index {i}": tensor for i, tensor in enumerate(indices_of(call.pattern) if takes_indices else ())}
        job = Job(call, {**dict(zip(inputs, read)), **indices}, is_deterministic=mode and "grad_out" in inputs)
        if "grad_out" in inputs:
            self.add_backward(job, mode)
        else:
            self.add_forward(job, self.extras(call) if mode else ())
        return _Prepared(job.finished(), copied, job.recipe.makes_like(call.operands.values()), takes_indices)


def _run(prepared: _Prepared, values: list[int], inputs: list[Tensor]) -> list[Tensor]:
    for place, layout in prepared.copied.items():
        inputs[place] = copies.made(inputs[place], layout)
        values[len(prepared.recipe.numbers) + place] = inputs[place].data_ptr()
    return prepared.recipe.run(values)


def _of_options(call: Call) -> tuple[Mapping[str, Tensor], Sequence[int], Sequence[Hashable]]:
    """Their tensors, the job's numbers after the scale, and what else a recipe depends on."""
    options = call.options
    tensors = {name: value for name, value in options.items() if isinstance(value, Tensor)}
    numbers = [0 if "query_start" in tensors else options.get("query_start", 0), 0, 0]
    structure: list[Hashable] = ["bias" in tensors and tensors["bias"].requires_grad]
    if (drop := call.dropout) is not None:
        tensors["seed"], numbers[1:] = drop.seed, (dropout.threshold(drop), float_bits(dropout.gain(drop)))
    for name in FUNCTIONS:
        if name in options:
            functions.add_inputs(name, options[name], tensors, numbers, structure)
    if not _EDGE_TERMS.isdisjoint(options):
        _add_edges(call, tensors, structure)
    return tensors, numbers, structure


def _add_edges(call: Call, tensors: dict[str, Tensor], facts: list[Hashable]) -> None:
    """A term that is both the key's and the value's is given once."""
    facts.append(shares := call.shares_edges)
    if shares:
        tensors.pop("edge_value", None)
    for name in PROJECTIONS[:1] if shares else PROJECTIONS:
        if (projection := call.options.get(name)) is not None:
            for place, tensor in enumerate(projection.tensors):
                tensors[f"{name}.{place}"] = tensor
    facts += [tensor.requires_grad for name, tensor in tensors.items() if name.startswith("edge")]


def _without_padding(rows: Tensor, like: Tensor, dim: int) -> Tensor:
    return empty_rows(like, (*rows.shape[:3], dim), rows.dtype).copy_(rows[..., :dim])


def _fitted(grad: Tensor | None, like: Tensor) -> Tensor | None:
    """Drops padded channels, and sums over the batch elements and heads that shared the operand."""
    shape = like.shape
    if grad is None or (grad.shape == shape and grad.dtype == like.dtype):
        return grad
    grad = grad[..., : shape[-1]]
    if grad.shape != shape:
        grad = grad.unflatten(1, (shape[1], -1)).sum((2,) if grad.shape[0] == shape[0] else (0, 2)).reshape(shape)
    return grad if like.dim() == 3 else empty_rows(like, shape, like.dtype).copy_(grad)
