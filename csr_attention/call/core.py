"""What passes between the public call and the engines."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from ..pattern import Pattern
from .dropout import Dropout
from .masks import Masks
from .options import COMPOUND, DIFFERENTIABLE, EDGE_PAIRS, OPTIONS, PER_ENTRY

DENSE = ("query", "key", "value")

Memo = dict[Hashable, Any]
"""Shared by eager calls that agree in the pattern, the scale, and the dtype, sizes, strides and alignment of query, key
and value. Nothing is evicted from it, so its keys must be few."""
MEMO_KEYS = 32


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
        """The differentiable tensors. Those of a compound option are named by their places, as in "score_mod.0"."""
        operands = {"query": self.query, "key": self.key, "value": self.value}
        for name in DIFFERENTIABLE if self.options else ():
            if name not in self.options:
                continue
            value = self.options[name]
            if name in COMPOUND:
                for place in value.learnt:
                    operands[f"{name}.{place}"] = value.tensors[place]
            else:
                operands[name] = value
        return operands

    @property
    def fixed(self) -> Sequence[str]:
        """In a backward, the per-entry operands that need no gradient. Theirs would be the largest of all."""
        return [name for name in PER_ENTRY if name in self.options and not self.options[name].requires_grad]

    @property
    def masks(self) -> Masks:
        return Masks.among(self.options)

    @property
    def dropout(self) -> Dropout | None:
        return self.options.get("dropout_p")

    @property
    def can_hide(self) -> bool:
        """Whether an option may hide an entry that the pattern lists."""
        function = self.options.get("score_mod")
        return any(OPTIONS[name].can_hide for name in self.options) or bool(function and function.program.can_hide)

    @property
    def shares_edges(self) -> bool:
        """Whether `edge_key` and `edge_value` are one tensor, or one projection."""
        return any(key in self.options and self.options[key] is self.options.get(value) for key, value in EDGE_PAIRS)

    @property
    def edge_features(self) -> int:
        """How many each entry has, for its key and its value together."""
        if not self.options:
            return 0
        plain, projected = ([self.options[name] for name in pair if name in self.options] for pair in EDGE_PAIRS)
        return sum(term.shape[3] for term in plain) + sum(term.features.shape[2] for term in projected)

    @property
    def is_empty(self) -> bool:
        return self.pattern.outline.nnz == 0 or self.query.numel() == 0 or self.value.numel() == 0

    def having(self, **changes: Any) -> "Call":
        """With other fields, options or `operands`. An option set to None is left out."""
        fields = {name: changes.pop(name, getattr(self, name)) for name in (*DENSE, "pattern", "scale")}
        for name in COMPOUND:
            if (value := changes.get(name, self.options.get(name))) is not None:
                tensors = [changes.pop(f"{name}.{place}", tensor) for place, tensor in enumerate(value.tensors)]
                if any(new is not old for new, old in zip(tensors, value.tensors)):
                    changes[name] = value.with_tensors(tensors)
        options = {name: value for name, value in {**self.options, **changes}.items() if value is not None}
        return Call(**fields, options=options)


class Sequel(Protocol):
    """A short way from a forward to its first backward, which has no gradient of the log-sum-exp."""

    def backward(self, saved: Sequence[Tensor], grad_out: Tensor) -> "Gradients | None":
        """`saved` are query, key, value, the `tensors_of` the options, and the forward's. None means the long way."""


class Forward(NamedTuple):
    """What an engine's forward hands to its backward."""

    out: Tensor  # [B, H, M, Dv]
    stats: Tensor  # [B, H, M, 2]: each row's largest score, and the log of its sum relative to that
    extras: Sequence[Tensor] = ()  # whatever else the engine saves
    sequel: Sequel | None = None

    @property
    def lse(self) -> Tensor:
        return self.stats[..., 0] + self.stats[..., 1]


Gradients = Sequence[Any]
"""One for each of a call's `operands`, in its order, shape and dtype.

An engine may give None for those that are `fixed`. If the call `shares_edges`, it may put the whole gradient with
`edge_key`, and None with `edge_value`.
"""
