"""What the fused kernels are compiled for. See kernels/common/problem.cuh."""

import enum
from collections.abc import Iterable
from typing import NamedTuple

import torch

from ...call.core import Call
from ...call.layouts import VECTOR_BYTES
from ...call.options import PROJECTIONS, UNCOMPILED
from ...call.projection import EdgeProjection
from ...runtime.compiler import Header
from .functions import headers

ELEMENTS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}

QUAD = 4
"""Rows of floats are padded to a multiple of this."""

FEATURES = {
    **dict.fromkeys(("key_padding_mask", "attn_mask", "is_causal", "query_start"), "masks"),
    "dropout_p": "dropout",
    "bias": "bias",
    "edge_key": "edge_key",
    "edge_value": "edge_value",
    **dict.fromkeys(PROJECTIONS, "projection"),
    "sink_logits": "sinks",
    "score_mod": "score_mod",
    "product_mod": "product_mod",
}
"""The options that the fused kernels have code for, each with the `HAS_` macro that compiles it in."""


class Pass(enum.IntEnum):
    FORWARD = 0
    QUERY = 1
    KEY = 2


class Variant(NamedTuple):
    """All that a kernel is compiled for. Lengths, head counts and entry counts are not among them."""

    dtype: torch.dtype
    key_dim: int
    value_dim: int
    features: frozenset[str] = frozenset()
    groups: bool = False  # whether a unit of the key pass has several heads
    score_mod: Header | None = None
    product_mod: Header | None = None
    sums_exactly: bool = False  # whether the gradients of learnt tensors must repeat bit for bit
    terms: int = 0  # the channels that `product_mod` is given: `key_dim` without its padding
    projected: tuple[int, int] = (0, 0)  # the features of the key's projection and the value's; a bias is one more
    shares_edges: bool = False
    key_holds_value: bool = False  # whether the kernels take values from the rows of keys that they have loaded
    by_tensor_cores: bool = False  # whether those apply the projections, to a warp's rows of one head

    @property
    def dim(self) -> int:
        return max(self.key_dim, self.value_dim)

    @property
    def row_bytes(self) -> int:
        return self.dim * self.dtype.itemsize

    @property
    def vectors(self) -> int:
        """The 16-byte vectors in the wider kind of row, rounded up to a power of two."""
        return 1 << (self.row_bytes // VECTOR_BYTES - 1).bit_length()

    @property
    def has_edges(self) -> bool:
        return not self.features.isdisjoint(("edge_key", "edge_value", "projection"))

    @property
    def feature_floats(self) -> int:
        """Of one row's `FeaturePair`."""
        return in_quads(self.projected[0]) + in_quads(self.projected[1])

    def split_bytes(self, which: Pass) -> int:
        """The size of one line's sums, in one split of it."""
        key = in_quads(self.key_dim)
        return 4 * (self.value_dim + QUAD, key + self.feature_floats, key + self.value_dim)[which]

    def defines(self, which: Pass) -> dict[str, int | str | Header]:
        features = {f"HAS_{name.upper()}": name in self.features for name in FEATURES.values()}
        sizes = {"KEY_DIM": self.key_dim, "VALUE_DIM": self.value_dim, "TERMS": self.terms}
        functions = {"SCORE_MOD": self.score_mod, "PRODUCT_MOD": self.product_mod}
        return {
            "ELEMENT": ELEMENTS[self.dtype],
            "PASS": which,
            **sizes,
            **features,
            "KEY_FEATURES": self.projected[0],
            "VALUE_FEATURES": self.projected[1],
            "SHARES_EDGES": self.shares_edges,
            "KEY_HOLDS_VALUE": self.key_holds_value,
            "BY_TENSOR_CORES": self.by_tensor_cores,
            "HAS_GROUPS": self.groups,
            "SUMS_EXACTLY": self.sums_exactly,
            **{name: header for name, header in functions.items() if header},
        }


def variant_of(call: Call, *, learns: bool = False) -> Variant:
    """Head dimensions are padded to whole vectors. A backward `learns` the tensors that functions capture."""
    query, vector = call.query, VECTOR_BYTES // call.query.itemsize
    key_dim, value_dim = -(-query.shape[3] // vector) * vector, -(-call.value.shape[3] // vector) * vector
    if not call.options or UNCOMPILED in call.options:  # which the choice refuses
        return Variant(query.dtype, key_dim, value_dim)
    functions = headers(call, learns=learns)
    return Variant(
        query.dtype,
        1 if has_scalar_keys(call) else key_dim,
        value_dim,
        frozenset(FEATURES[name] for name in call.options),
        score_mod=functions.get("score_mod"),
        product_mod=functions.get("product_mod"),
        terms=query.shape[3] if "product_mod" in functions else 0,
        projected=(_features(call.options.get(PROJECTIONS[0])), _features(call.options.get(PROJECTIONS[1]))),
        shares_edges=call.shares_edges,
    )


def needs_positions(features: Iterable[str]) -> bool:
    """Whether the kernels must know each entry's place in its head's `columns`."""
    return not {"masks", "sinks", "score_mod", "product_mod"}.issuperset(features)


def has_scalar_keys(call: Call) -> bool:
    """Whether queries and keys are one number each, as in GAT, and are read without padding."""
    options = call.options
    has_edge_key = "edge_key" in options or PROJECTIONS[0] in options
    return call.query.shape[3] == 1 and "product_mod" in options and not has_edge_key


def in_quads(count: int) -> int:
    return count + -count % QUAD


def lanes_for_features(count: int) -> int:
    """A power of two, with a quad for each."""
    return 1 << max(in_quads(count) // QUAD - 1, 0).bit_length()


def _features(projection: EdgeProjection | None) -> int:
    return 0 if projection is None else max(projection.features.shape[2] + (projection.bias is not None), 1)
