"""A forward or a backward of a fused engine, as it is declared in a `Recipe`."""

import math
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...call.core import Call
from ...call.layouts import VECTOR_BYTES, Layout, row_strides
from ...call.options import PER_ENTRY, PROJECTIONS
from ...pattern import Pattern
from ...runtime.recipe import Recipe, TensorSpec
from ...runtime.structs import Divisor, View
from .. import structs
from ..structs import broadcast_view, view
from . import functions
from .projections import Projection
from .totals import Totals, cleared_scratch
from .variants import Pass, Variant, variant_of

NUMBERS = ("scale", "query_start", "seed", "threshold", "gain")
"""What may change from one run to the next, besides the inputs' addresses and the numbers of functions."""

ROW_TERMS_BYTES, RECORD_BYTES, ENDS_BYTES = 16, 8, 8


class Sizes(NamedTuple):
    layouts: tuple[Layout, ...]  # of the inputs
    slots: int  # of the pattern


def form_of(call: Call, inputs: Mapping[str, Tensor]) -> Hashable:
    """All that a job reads of the call besides its `Sizes`, its mode, and the options' names and structure."""
    query, key, value, *_ = call
    return (
        (*inputs,), variant_of(call, learns="grad_out" in inputs), _is_prefix(inputs["value"], inputs["key"]),
        query.shape[1::2], key.shape[1], value.shape[3],
    )  # fmt: skip


def form_of_pattern(pattern: Pattern) -> Hashable:
    """The same, of its pattern."""
    return pattern.shape[:2], pattern.may_be_padded, pattern.may_repeat


class Job:
    """Declares the outputs and the structs that both engines' kernels take. An engine adds the launches.

    It reads lengths and strides from `sizes` alone, so that its recipe can serve every call of its form. Each run is
    given the numbers, the inputs' addresses, and so many more `indices`.
    """

    def __init__(
        self, call: Call, inputs: Mapping[str, Tensor], sizes: Sizes, *, is_deterministic: bool, indices: int = 0
    ) -> None:
        self.call, self.pattern, self._slots = call, call.pattern, sizes.slots
        numbers = (*NUMBERS, *functions.number_names(call))
        self.recipe = Recipe(call.pattern.device, len(numbers) + len(inputs) + indices)
        given = iter(self.recipe.given)
        self._numbers = {name: next(given) for name in numbers}
        self.inputs = {
            name: TensorSpec(next(given), *layout, tensor.dtype)
            for (name, tensor), layout in zip(inputs.items(), sizes.layouts)
        }
        self.indices = [*given]
        self.query, self.key, self.value = self.inputs["query"], self.inputs["key"], self.inputs["value"]
        self.batch, self.heads, _, _ = self.query.shape
        self.dtype, self.heads_per_unit = call.query.dtype, heads_per_unit(call)
        self._variant = variant_of(call, learns="grad_out" in inputs)
        if is_deterministic and any(function.learnt for _, function, _ in functions.functions_of(call)):
            self._variant = self._variant._replace(sums_exactly=True)
        self._totals = Totals(self.recipe)
        self.value_is_key = _is_prefix(inputs["value"], inputs["key"])
        self.projections = {
            name: Projection(name, call, self.inputs, self.recipe, self._variant)
            for name in PROJECTIONS
            if f"{name}.0" in inputs
        }

    def variant(self, which: Pass) -> Variant:
        return self._variant._replace(groups=True) if which == Pass.KEY and self.heads_per_unit > 1 else self._variant

    def schedule(self, heads_per_unit: int) -> structs.Schedule:
        b, h, _, _ = self.pattern.shape
        units = self.heads // h // heads_per_unit
        return structs.Schedule(Divisor.of(h), Divisor.of(units), batch_heads=self.batch // b * units)

    def start_forward(self, extras: Sequence[str]) -> structs.Problem:
        """Declares the output, the statistics and the `extras`."""
        rows = self.query.shape[:3]
        shape = (*rows, self.value.shape[3])
        results = {
            "out": self._rows(self.query, shape, self.dtype),
            "stats": self._rows(self.query, (*rows, 2), torch.float32),
        }
        for name in extras:
            results[name] = self._rows(self.query, shape, torch.bfloat16 if name == "residual" else self.dtype)
        return self._problem(results)

    def start_backward(
        self, *, by_atomics: bool = False, writes_hidden: bool = False
    ) -> tuple[structs.Problem, structs.Gradients]:
        """Declares the operands' gradients. `by_atomics`, those of key and value are float32 sums.

        Those of hidden entries are zeroed beforehand, unless the engine `writes_hidden` ones too.
        """
        grads = {"query": self._rows(self.query, self.query.shape, self.dtype)}
        for name, like in (("key", self.key), ("value", self.value)):
            if by_atomics:
                grads[name] = self._rows(None, like.shape, torch.float32, zeroed=True)
            else:
                shape = (self.batch, self.heads // self.heads_per_unit, *like.shape[2:])
                grads[name] = self._rows(like, shape, self.dtype)
        per_entry = {name: view(self._per_entry_gradient(name, writes_hidden)) for name in PER_ENTRY}
        for name in PROJECTIONS:
            if name in self.projections:
                self.projections[name].declare_gradients(self._totals)
            elif name in self.call.options:
                self.recipe.skip_outputs(len(self.call.options[name].tensors))

        rows = self.query.shape[:3]
        terms = self._scratch(
            self.inputs["grad_out" if self._variant.key_dim == 1 else "query"], rows[2], ROW_TERMS_BYTES
        )
        if (sinks := self.inputs.get("sink_logits")) is not None:
            self._totals.of_sinks(self.recipe.output(sinks.shape, sinks.dtype), sinks, terms, self.batch, rows[2])
        return self._problem(self.inputs), structs.Gradients(
            out=view(self.inputs["grad_out"]),
            lse=view(self.inputs.get("grad_lse")),
            terms=terms,
            notes=self._notes() if self._variant.has_edges else structs.EdgeNotes(),
            heads_per_unit=self.heads_per_unit,
            totals=(*self._learnt_totals(), structs.Total()),
            **{name: view(grad) for name, grad in grads.items()},
            **per_entry,
        )

    def finished(self) -> Recipe:
        self._totals.finish()
        return self.recipe

    def split_buffers(self, which: Pass, siblings: Tensor | None, lines: int, counters: int) -> structs.SplitBuffers:
        """For the splits of `lines` lines. The first counter is left to the caller."""
        if lines == 0:
            return structs.SplitBuffers()
        sums = self.recipe.scratch(lines * self.variant(which).split_bytes(which))
        return structs.SplitBuffers(siblings, sums, self.recipe.counters(counters, first=1))

    def _problem(self, results: Mapping[str, TensorSpec]) -> structs.Problem:
        numbers, stats, sinks = self._numbers, results["stats"], self.inputs.get("sink_logits")
        of_key, of_value = (
            self.projections[name].lay_out() if name in self.projections else structs.Projected()
            for name in PROJECTIONS
        )
        return structs.Problem(
            query=view(self.query),
            key=view(self.key),
            value=view(self.value),
            projected_key=of_key,
            projected_value=of_key if self._variant.shares_edges else of_value,
            out=view(results["out"]),
            ungained=view(results.get("ungained")),
            residual=view(results.get("residual")),
            stats=View(stats.address, *[stride // 2 for stride in stats.strides[:3]]),  # of pairs
            masks=structs.masks(self.inputs, numbers["query_start"], is_causal="is_causal" in self.call.options),
            dropout=structs.Dropout(numbers["seed"], numbers["threshold"], numbers["gain"], self.pattern.may_repeat),
            heads=self.heads,
            heads_per_key=Divisor.of(self.heads // self.key.shape[1]),
            scale=numbers["scale"],
            sink_logits=sinks.address if sinks else None,
            sink_stride=sinks.strides[0] if sinks else 0,
            arguments=functions.slots(self.call, self.inputs, numbers),
            **{name: broadcast_view(self.inputs.get(name)) for name in PER_ENTRY},
        )

    def _notes(self) -> structs.EdgeNotes:
        """Only a projection's kernels that go through every slot need its ends, and a record of padding."""
        projections, entries = self.projections.values(), self._slots
        learns = any(each.learns_features for each in projections)
        by_slots = learns or any(each.is_spelled for each in projections)
        records = self._scratch(self.query, entries, RECORD_BYTES, zeroed=by_slots and self.pattern.may_be_padded)
        pairs = (self.query, self.query.shape[2], 4, self._variant.feature_floats)
        b, h, _, _ = self.pattern.shape
        slots = entries if h == 1 else self.heads * entries
        ends = View(self.recipe.scratch(ENDS_BYTES * b * slots * by_slots), slots * (b > 1), entries * (h > 1), 1)
        return structs.EdgeNotes(
            records=records,
            ends=ends if by_slots else View(),
            feature_sums=self._scratch(*pairs),
            turned=self._scratch(*pairs) if learns else View(),
        )

    def _scratch(self, like: TensorSpec, length: int, itemsize: int, width: int = 1, *, zeroed: bool = False) -> View:
        """`length` rows for each head."""
        shape = (self.batch, self.heads, length, width)
        nbytes = itemsize * math.prod(shape)
        scratch = cleared_scratch(self.recipe, nbytes) if zeroed else self.recipe.scratch(nbytes)
        return View(scratch, *row_strides(like.layout, shape)[:3])

    def _learnt_totals(self) -> Iterator[structs.Total]:
        for name, function, _ in functions.functions_of(self.call):
            ways = VECTOR_BYTES // self.dtype.itemsize if name == "product_mod" else 1
            for like in [self.inputs[f"{name}.{place}"] for place in function.learnt]:
                gradient = self.recipe.output(like.shape, like.dtype)
                yield self._totals.of_learnt(gradient, ways=ways, is_exact=self._variant.sums_exactly)

    def _rows(
        self, like: TensorSpec | None, shape: Sequence[int], dtype: torch.dtype, *, zeroed: bool = False
    ) -> TensorSpec:
        return self.recipe.output(shape, dtype, row_strides(like.layout if like else None, shape), zeroed=zeroed)

    def _per_entry_gradient(self, name: str, writes_hidden: bool) -> TensorSpec | None:
        if (like := self.inputs.get(name)) is None or name in self.call.fixed:
            self.recipe.skip_outputs(name in self.call.options)  # or it is the value's term, which is the key's
            return None
        shape = (self.batch, self.heads, *like.shape[2:])
        zeroed = (self.call.can_hide and not writes_hidden) or self.pattern.may_be_padded
        if len(shape) == 3:
            return self.recipe.output(shape, torch.float32, zeroed=zeroed)
        return self._rows(like, shape, self.dtype, zeroed=zeroed)


def _is_prefix(value: Tensor, key: Tensor) -> bool:
    """Whether each row of `value` is the first channels of that of `key`. Meta tensors stand for copies."""
    is_within = value.shape[3] <= key.shape[3] and value.stride() == key.stride()
    return is_within and not key.is_meta and value.data_ptr() == key.data_ptr()


def heads_per_unit(call: Call) -> int:
    """How many consecutive heads share both their keys and their pattern."""
    heads = call.query.shape[1]
    return math.gcd(heads // call.key.shape[1], heads // call.pattern.shape[1])


def divisors(number: int, most: int = sys.maxsize) -> list[int]:
    """In ascending order: the sizes of equal groups of heads."""
    return [each for each in range(1, min(number, most) + 1) if number % each == 0]


def least_divisor(number: int, needed: float) -> int:
    """The smallest equal group of at least so many heads, or 0 if there are not so many."""
    return next((each for each in divisors(number) if each >= needed), 0)
