"""What the fused kernels are compiled for. See kernels/common/problem.cuh."""

import enum
from typing import NamedTuple

import torch

from ...call.core import Call
from ...call.layouts import VECTOR_BYTES
from ...runtime.compiler import Header
from .functions import headers

ELEMENTS = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}

FEATURES = {
    **dict.fromkeys(("key_padding_mask", "attn_mask", "is_causal", "query_start"), "masks"),
    "dropout_p": "dropout",
    "bias": "bias",
    "edge_key": "edge_key",
    "edge_value": "edge_value",
    "sink_logits": "sinks",
    "score_mod": "score_mod",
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
    def needs_positions(self) -> bool:
        """Whether the kernels must know each entry's place in its head's `columns`."""
        return not self.features <= {"masks", "sinks", "score_mod", "product_mod"}

    def split_bytes(self, which: Pass) -> int:
        """The size of one line's sums, in one split of it."""
        return 4 * (self.value_dim + 4, self.key_dim, self.key_dim + self.value_dim)[which]

    def defines(self, which: Pass) -> dict[str, int | str | Header]:
        features = {f"HAS_{name.upper()}": name in self.features for name in FEATURES.values()}
        sizes = {"KEY_DIM": self.key_dim, "VALUE_DIM": self.value_dim}
        functions = {"SCORE_MOD": self.score_mod, "PRODUCT_MOD": self.product_mod}
        return {
            "ELEMENT": ELEMENTS[self.dtype],
            "PASS": which,
            **sizes,
            **features,
            "HAS_GROUPS": self.groups,
            "SUMS_EXACTLY": self.sums_exactly,
            **{name: header for name, header in functions.items() if header},
        }


def variant_of(call: Call, *, learns: bool = False) -> Variant:
    """Head dimensions are padded to whole vectors. A backward `learns` the tensors that functions capture."""
    query, vector = call.query, VECTOR_BYTES // call.query.itemsize
    key_dim, value_dim = (dim + -dim % vector for dim in (query.shape[3], call.value.shape[3]))
    features, functions = frozenset(FEATURES[name] for name in call.options), headers(call, learns=learns)
    return Variant(
        query.dtype, key_dim, value_dim, features, False, functions.get("score_mod"), functions.get("product_mod")
    )
