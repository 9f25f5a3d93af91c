"""What passes between the public call and the engines."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..pattern import Pattern
from .dropout import Dropout
from .masks import Masks
from .options import DIFFERENTIABLE, OPTIONS

DENSE = ("query", "key", "value")

Memo = dict[Hashable, Any]
"""Shared by eager calls that agree in the pattern, the scale, and the dtype, sizes, strides and alignment of query, key
and value. Nothing is evicted from it, so its keys must be few."""


class Call(NamedTuple):
    """A checked call."""

    query: Tensor  # [B, H, M, D]
    key: Tensor  # [B, Hkv, N, D], with exactly the pattern's number of keys
    value: Tensor  # [B, Hkv, N, Dv]
    pattern: Pattern
    scale: float
    options: Mapping[str, Any]  # only those in use, as `Option.convert` returns them
    memo: Memo | None = None

    @property
    def operands(self) -> dict[str, Tensor]:
        """The differentiable tensors."""
        operands = {"query": self.query, "key": self.key, "value": self.value}
        if self.options:
            operands.update({name: self.options[name] for name in DIFFERENTIABLE if name in self.options})
        return operands

    @property
    def masks(self) -> Masks:
        return Masks.among(self.options)

    @property
    def dropout(self) -> Dropout | None:
        return self.options.get("dropout_p")

    @property
    def can_hide(self) -> bool:
        """Whether an option may hide an entry that the pattern lists."""
        return any(OPTIONS[name].can_hide for name in self.options)

    @property
    def edge_features(self) -> int:
        """How many each entry has, for its key and its value together."""
        return sum(self.options[name].shape[3] for name in ("edge_key", "edge_value") if name in self.options)

    @property
    def is_empty(self) -> bool:
        return self.pattern.outline.nnz == 0 or self.query.numel() == 0 or self.value.numel() == 0

    def having(self, **changes: Any) -> "Call":
        """With other fields or options. An option set to None is left out."""
        fields = {name: changes.pop(name, getattr(self, name)) for name in (*DENSE, "pattern", "scale")}
        options = {name: value for name, value in {**self.options, **changes}.items() if value is not None}
        return Call(**fields, options=options)


class Forward(NamedTuple):
    """What an engine's forward hands to its backward."""

    out: Tensor  # [B, H, M, Dv]
    stats: Tensor  # [B, H, M, 2]: each row's largest score, and the log of its sum relative to that
    extras: Sequence[Tensor] = ()  # whatever else the engine saves

    @property
    def lse(self) -> Tensor:
        return self.stats[..., 0] + self.stats[..., 1]


Gradients = Sequence[Tensor]
"""One for each of a call's `operands`, in its order, shape and dtype."""
