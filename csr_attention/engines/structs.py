"""The structs of kernels/common/, by which a call reaches the engines' kernels. Their fields are described there."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..runtime.recipe import TensorSpec
from ..runtime.structs import Divisor, Number, Pointer, View


class Masks(NamedTuple):
    key_padding: Pointer
    key_padding_batch_stride: int
    key_padding_key_stride: int
    attention: View
    attention_key_stride: int
    query_starts: Pointer
    query_starts_stride: int
    query_start: Number
    is_causal: bool


class Dropout(NamedTuple):
    seed: Pointer
    threshold: Number
    gain: Number
    may_repeat: bool
    repeats: Pointer = None


class Projected(NamedTuple):
    features: Pointer = None
    batch_stride: int = 0
    matrices: Pointer = None


class Problem(NamedTuple):
    query: View
    key: View
    value: View
    bias: View
    edge_key: View
    edge_value: View
    projected_key: Projected
    projected_value: Projected
    out: View
    ungained: View
    residual: View
    stats: View
    masks: Masks
    dropout: Dropout
    heads: int
    heads_per_key: Divisor
    scale: Number
    sink_logits: Pointer
    sink_stride: int
    arguments: tuple[Number | Pointer, ...]


class Total(NamedTuple):
    sums: Pointer = None
    copies: int = 0
    length: int = 0


class EdgeNotes(NamedTuple):
    records: View = View()
    ends: View = View()
    feature_sums: View = View()
    turned: View = View()


class Gradients(NamedTuple):
    out: View
    lse: View
    terms: View
    query: View
    key: View
    value: View
    bias: View
    edge_key: View
    edge_value: View
    notes: EdgeNotes
    heads_per_unit: int
    totals: tuple[Total, ...]


class KeySums(NamedTuple):
    key: View = View()
    value: View = View()


class Schedule(NamedTuple):
    pattern_heads: Divisor
    units_per_pattern: Divisor
    batch_heads: int
    interleave: Divisor = Divisor.of(1)

    def interleaving(self, batch_heads: int) -> "Schedule":
        return self._replace(interleave=Divisor.of(batch_heads))


class SplitBuffers(NamedTuple):
    siblings: Pointer = None
    sums: Pointer = None
    counters: Pointer = None


_ABSENT = View()


def view(tensor: TensorSpec | None) -> View:
    """Of a tensor that has the call's full shape."""
    return _ABSENT if tensor is None else View(tensor.address, *tensor.strides[:3])


def broadcast_view(tensor: TensorSpec | None) -> View:
    return _ABSENT if tensor is None else View(tensor.address, *_broadcast_strides(tensor)[:3])


def masks(tensors: Mapping[str, TensorSpec], query_start: Number, *, is_causal: bool) -> Masks:
    """From the options that are tensors. `query_start` counts unless it is among them."""
    padding, attention, starts = (tensors.get(name) for name in ("key_padding_mask", "attn_mask", "query_start"))
    return Masks(
        key_padding=padding.address if padding else None,
        key_padding_batch_stride=_broadcast_strides(padding)[0],
        key_padding_key_stride=_broadcast_strides(padding)[3],
        attention=broadcast_view(attention),
        attention_key_stride=_broadcast_strides(attention)[3],
        query_starts=starts.address if starts else None,
        query_starts_stride=_broadcast_strides(starts)[0],
        query_start=query_start,
        is_causal=is_causal,
    )


def _broadcast_strides(tensor: TensorSpec | None) -> Sequence[int]:
    return (0, 0, 0, 0) if tensor is None else [0 if size == 1 else stride for size, stride in zip(*tensor.layout)]
