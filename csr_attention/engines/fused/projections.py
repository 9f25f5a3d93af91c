"""The launches around the passes for one `EdgeProjection`. See kernels/gather/projection_*.cu."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ...call.core import Call
from ...call.layouts import VECTOR_BYTES
from ...call.options import PROJECTIONS
from ...runtime.launch import Kernel
from ...runtime.recipe import Recipe, TensorSpec
from ...runtime.structs import Pointer, View
from ..structs import Gradients, Problem, Projected
from .totals import Totals
from .variants import ELEMENTS, QUAD, Pass, Variant, in_quads, lanes_for_features

THREADS = 256
SPELLED_FEATURES = 32
"""A thread of `sum_spelled_weights` has so many."""
MOST_COPIES, LEAST_SHARE = 512, 48
"""A weight's gradient is summed in at most so many copies, each over at least so many rows or entries."""
COPIED_ELEMENTS = 1 << 21
"""Of all those copies. So many keep a GPU busy, and more would only take longer to add up."""


class GivenProjection(NamedTuple):
    features: View
    weight: View
    bias: View
    batches: int
    entries: int
    count: int  # type: ignore[assignment]
    heads: int
    dim: int
    laid_features: Pointer
    matrices: Pointer


class WeightSums(NamedTuple):
    weight: Pointer
    bias: Pointer
    first_copy: int
    copies: int
    dim: int
    features: int
    batches: int
    length: int


class FeatureGradient(NamedTuple):
    data: Pointer
    batches: int
    entries: int
    count: int  # type: ignore[assignment]
    sharers: int


class _Sum(NamedTuple):
    """A share of a weight's gradient."""

    kernel: str
    threads: int  # for each copy
    length: int  # the rows or the entries of a batch element


@functools.cache
def layout_kernel(dtype: torch.dtype, dim: int, count: int) -> Kernel:
    defines: dict[str, int | str] = {"ELEMENT": ELEMENTS[dtype], "DIM": dim, "COUNT": count}
    return Kernel("gather/projection_layout.cu", "lay_out_projection", defines, (GivenProjection,))


@functools.cache
def gradient_kernel(name: str, variant: Variant, of_value: bool) -> Kernel:
    defines = {**variant.defines(Pass.QUERY), "LANES": _lanes(variant, of_value), "OF_VALUE": of_value}
    return Kernel("gather/projection_gradients.cu", name, defines, (Problem, Gradients, WeightSums, FeatureGradient))


class Projection:
    """The one that a call has as `name`. If that is the key's and the call shares it, it stands for both."""

    def __init__(
        self, name: str, call: Call, inputs: Mapping[str, TensorSpec], recipe: Recipe, variant: Variant
    ) -> None:
        self._recipe, self._variant = recipe, variant
        self._given, self._of_value = call.options[name], name == PROJECTIONS[1]
        self._inputs = [inputs[f"{name}.{place}"] for place in range(len(self._given.tensors))]
        self._batch, self._heads, self._rows, _ = inputs["query"].shape
        self._dim = (call.value if self._of_value else call.query).shape[3]
        self._padded_dim = variant.value_dim if self._of_value else variant.key_dim
        self._count = variant.projected[self._of_value]
        self.is_spelled = not self._of_value and variant.product_mod is not None
        self.learns_features = self._given.features.requires_grad
        self._last: list[tuple[str, int, tuple[Any, ...]]] = []

    def lay_out(self) -> Projected:
        features, weight, bias, *_ = *self._inputs, None
        (batches, entries, count), dim, floats = features.shape, self._dim, in_quads(self._count)
        elements = self._heads * self._count * self._padded_dim
        given = GivenProjection(
            features=View(features.address, *features.strides),
            weight=View(weight.address, dim * weight.strides[0], *weight.strides),
            bias=View(bias.address, dim * bias.strides[0], bias.strides[0]) if bias else View(),
            batches=batches,
            entries=entries,
            count=count,
            heads=self._heads,
            dim=dim,
            laid_features=self._recipe.scratch(4 * batches * entries * floats),
            matrices=self._recipe.scratch(elements * self._variant.dtype.itemsize),
        )
        kernel = layout_kernel(self._variant.dtype, self._padded_dim, self._count)
        self._launch(kernel, elements + batches * entries * floats // QUAD, given=given)
        return Projected(given.laid_features, entries * floats if batches > 1 else 0, given.matrices)

    def declare_gradients(self, totals: Totals) -> None:
        """Of its tensors, in their order."""
        (features, *learnt), output = self._inputs, self._recipe.output
        batches, entries, count = features.shape
        if self.learns_features:
            data = output(features.shape, features.dtype).address
            threads = batches * entries * _lanes(self._variant, self._of_value)
            to = FeatureGradient(data, batches, entries, count, self._batch // batches)
            self._last.append(("sum_feature_gradients", threads, to))
        else:
            self._recipe.skip_outputs(1)
        if not any(tensor.requires_grad for tensor in self._given.tensors[1:]):
            self._recipe.skip_outputs(len(learnt))
            return

        sums = [*self._sums()]
        most = min(max(COPIED_ELEMENTS // (self._heads * self._dim * self._count), 1), MOST_COPIES)
        copies = [min(-(-self._batch * each.length // LEAST_SHARE), most) for each in sums]
        weight, bias, *_ = *[totals.of_copies(output(like.shape, like.dtype), sum(copies)) for like in learnt], None
        for place, (name, threads, length) in enumerate(sums):
            own = WeightSums(weight, bias, sum(copies[:place]), copies[place], self._dim, count, self._batch, length)
            self._last.append((name, threads * own.copies, own))

    def add_gradients(self, problem: Problem, grads: Gradients) -> None:
        """After the query pass."""
        for name, threads, to in self._last:
            self._launch(
                gradient_kernel(name, self._variant, self._of_value), threads, problem=problem, grads=grads, to=to
            )

    def _sums(self) -> Iterator[_Sum]:
        if self.is_spelled:
            threads = self._heads * self._dim * -(-self._count // SPELLED_FEATURES)
            yield _Sum("sum_spelled_weights", threads, self._inputs[0].shape[1])
        if not self.is_spelled or self._variant.shares_edges:
            vectors = self._padded_dim * self._variant.dtype.itemsize // VECTOR_BYTES
            yield _Sum("sum_turned_weights", self._heads * vectors * in_quads(self._count) // QUAD, self._rows)

    def _launch(self, kernel: Kernel, threads: int, **structs: Any) -> None:
        self._recipe.launch(kernel, -(-threads // THREADS), THREADS, **structs)


def _lanes(variant: Variant, of_value: bool) -> int:
    """That share an entry in `sum_feature_gradients`: one for each quad of features, or each vector of a key."""
    quads = lanes_for_features(variant.projected[of_value])
    return min(max(quads, variant.vectors if variant.product_mod and not of_value else 1), 32)
