"""What the two fused engines share: a call finds its routine by its tensors' layouts, and runs it."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ...call import dropout
from ...call.core import DENSE, MEMO_KEYS, Call, Forward, Gradients
from ...call.layouts import VECTOR_BYTES, Layout, empty_rows
from ...call.options import EDGE_PAIRS, FUNCTIONS, tensors_of
from ...runtime.cache import Cache
from ...runtime.captures import is_capturing
from ...runtime.gpus import kernel_refusal, runs_kernels
from ...runtime.private import is_deterministic, stream_handle
from ...runtime.recipe import Recipe, routine_for
from ...runtime.structs import float_bits
from . import copies, functions
from .job import NUMBERS, Job, Sizes, form_of, form_of_pattern
from .prepared import Prepared, Shortcut
from .runs import indices_of
from .variants import ELEMENTS

_UNUSED = (0,) * (len(NUMBERS) - 1)
_PER_ENTRY = frozenset(["bias"]).union(*EDGE_PAIRS)
INPUTS_KEPT = 256


class _Inputs(NamedTuple):
    """What the layouts of a call's tensors decide, whatever its pattern. The next step's new pattern finds it again."""

    names: tuple[str, ...]
    copied: dict[int, Tensor]  # as in `Prepared`
    layouts: tuple[Layout, ...]  # as kernels read them
    form: Hashable


_inputs: Cache[_Inputs] = Cache(INPUTS_KEPT)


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

    def plans(self, call: Call, *, is_backward: bool) -> tuple[Any, ...] | None:
        """All that the launches read of the pattern, if their recipe is to be declared once for all patterns."""
        return None

    def add_forward(self, job: Job, extras: Sequence[str], *plans: Any) -> None:
        raise NotImplementedError

    def add_backward(self, job: Job, deterministic: bool, *plans: Any) -> None:
        raise NotImplementedError

    def needs_no_plan(self, call: Call) -> bool:
        """Whether the forward's launches read nothing of the pattern but its indices."""
        return False

    def plan_refusal(self, call: Call) -> str | None:
        return None

    def forward(self, call: Call, *, training: bool) -> Forward:
        prepared, numbers, values, inputs = self._find(call, (), training)
        looks_ahead = training and not prepared.backwards and not is_capturing(stream_handle(inputs[0].get_device()))
        if looks_ahead and not prepared.routine.is_loaded:  # the backward's kernels compile beside the forward's
            results = prepared.routine.meta_outputs()
            prepared.routine.load(self._find(call, (*results, results[0]), is_deterministic())[0].routine)
        out, stats, *extras = prepared.run(values, inputs)
        if prepared.copied and out.shape[3] != (dim := call.value.shape[3]):
            out, *extras = (_without_padding(rows, call.query, dim) for rows in (out, *extras))
        if not training:
            return Forward(out, stats, extras)
        sequel = Shortcut(prepared.backwards, numbers, call.pattern)
        if looks_ahead:  # while the forward runs
            backward, *_, inputs = self._find(call, (out, stats, *extras, out), is_deterministic())
            sequel.remember(backward, inputs)
        return Forward(out, stats, extras, sequel)

    def backward(self, call: Call, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients:
        out, stats, extras, sequel = saved
        more = (out, stats, *extras, grad_out) if grad_lse is None else (out, stats, *extras, grad_out, grad_lse)
        prepared, _, values, inputs = self._find(call, more, is_deterministic())
        if isinstance(sequel, Shortcut):
            sequel.remember(prepared, inputs)
        gradients = prepared.run(values, inputs)
        return gradients if prepared.fits else list(map(_fitted, gradients, call.operands.values()))

    def _find(
        self, call: Call, more: Sequence[Tensor], mode: bool
    ) -> tuple[Prepared, list[int], list[int], list[Tensor]]:
        """The forward, where `mode` is whether it trains; or, given `more` tensors, the backward.

        Also its numbers, all the values for a run, and its inputs. It depends on the layout of every tensor, and a
        call's memo already stands for those of the first three.
        """
        query, key, value, pattern, scale, options, memo = call
        numbers, tensors = [float_bits(scale), *_UNUSED], tensors_of(options) if options else {}
        structure = (self, mode, *_of_options(call, tensors, numbers)) if options else (self, mode)
        inputs, stream = [query, key, value, *tensors.values(), *more], stream_handle(query.get_device())
        values = [*numbers, query.data_ptr(), key.data_ptr(), value.data_ptr()]
        facts: list[Any] = [structure, stream, values[-1] == values[-2]]
        for tensor in inputs[3:]:
            values.append(address := tensor.data_ptr())
            facts += tensor.dtype, tensor.shape, tensor.stride(), address % VECTOR_BYTES
        if not (memo and (prepared := memo.get(tuple(facts)))):
            dense = [(t.dtype, t.shape, t.stride(), t.data_ptr() % VECTOR_BYTES) for t in (query, key, value)]
            takes_indices = not (mode or more or pattern.is_measured) and self.needs_no_plan(call)
            keep = pattern.for_alike if takes_indices else pattern.store.recent
            prepared = keep(known := (*facts, *dense), self._prepare, call, known, tensors, inputs, takes_indices)
            may_keep = takes_indices or (pattern.is_measured and not is_capturing(stream))
            if may_keep and memo is not None and len(memo) < MEMO_KEYS:
                memo[tuple(facts)] = prepared
        if prepared.indices:
            values += [tensor.data_ptr() for tensor in indices_of(pattern)]
        return prepared, numbers, values, inputs

    def _prepare(
        self, call: Call, facts: Any, names: Collection[str], tensors: Sequence[Tensor], takes_indices: bool
    ) -> Prepared:
        """`facts` are the call's structure and then its layouts. `names` are those of the options' tensors."""
        pattern, structure, mode = call.pattern, facts[0], facts[0][1]
        read = _inputs.find(facts) or _inputs.put(facts, self._inputs_of(call, names, tensors))
        sizes, is_backward = Sizes(read.layouts, pattern.num_slots), "grad_out" in read.names
        indices = len(indices_of(pattern)) if takes_indices else 0

        def declare(sizes: Sizes, *plans: Any) -> Recipe:
            inputs = _as_read(read.names, tensors, read.copied)
            job = Job(call, inputs, sizes, is_deterministic=mode and is_backward, indices=indices)
            if is_backward:
                self.add_backward(job, mode, *plans)
            else:
                self.add_forward(job, self.extras(call) if mode else (), *plans)
            return job.finished()

        if (plans := self.plans(call, is_backward=is_backward)) is None:
            routine = declare(sizes).routine()
        else:
            key = structure, indices, read.form, form_of_pattern(pattern)
            routine = routine_for(key, pattern.device, declare, sizes, *plans)
        if takes_indices:
            routine.held = None  # it outlives this pattern
        return Prepared(routine, read.copied, indices, is_backward and routine.makes_like(call.operands.values()), {})

    def _inputs_of(self, call: Call, options: Collection[str], tensors: Sequence[Tensor]) -> _Inputs:
        names = (*DENSE, *options, "out", "stats", *self.extras(call), "grad_out", "grad_lse")[: len(tensors)]
        inputs = _as_read(names, tensors, copied := copies.needed(call, dict(zip(names, tensors))))
        return _Inputs(names, copied, tuple([(t.shape, t.stride()) for t in inputs.values()]), form_of(call, inputs))


def _as_read(names: Sequence[str], tensors: Sequence[Tensor], copied: Mapping[int, Tensor]) -> dict[str, Tensor]:
    return {name: copied.get(place, tensor) for place, (name, tensor) in enumerate(zip(names, tensors))}


def _of_options(call: Call, tensors: Mapping[str, Tensor], numbers: list[int]) -> list[Hashable]:
    """Sets their `NUMBERS`, and returns what a recipe depends on besides the layouts of their `tensors`."""
    options = call.options
    structure: list[Hashable] = [*options, *tensors]
    if "query_start" in options and "query_start" not in tensors:
        numbers[1] = options["query_start"]
    if (drop := options.get("dropout_p")) is not None:
        numbers[2:] = drop.seed.data_ptr(), dropout.threshold(drop), float_bits(dropout.gain(drop))
    for name in FUNCTIONS:
        if name in options:
            functions.add_numbers(options[name], numbers, structure)
    if not _PER_ENTRY.isdisjoint(options):
        structure += [tensor.requires_grad for tensor in tensors.values()]
    return structure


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
