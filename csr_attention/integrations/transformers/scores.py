"""What a model does to its scores before the softmax, as options of `sparse_attention`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...pattern import Pattern


@dataclass
class Scores:
    """In the order of eager attention. The tensors broadcast to `[B, H, M, N]`."""

    position_bias: Tensor | None
    softcap: float | None
    additive_mask: Tensor | None

    @property
    def are_plain(self) -> bool:
        return self.position_bias is None and self.softcap is None and self.additive_mask is None

    def options(self, pattern: Pattern, shape: Sequence[int], *, is_thin: bool) -> dict[str, Any]:
        """A thin pattern takes a value for each entry. Any other reads the model's tensors, and so stays compact."""
        if self.are_plain:
            return {}
        if is_thin and self.softcap is None:
            return {"bias": self._of_entries(pattern)}
        bias, cap = _checked("position_bias", self.position_bias, shape), self.softcap
        mask = _checked("attention_mask", self.additive_mask, shape)
        hidden = None if mask is None else _hidden(mask)

        def score_mod(score: Any, *cell: Any) -> Any:
            if bias is not None:
                score = score + _read(bias, cell)
            if cap is not None:
                score = cap * torch.tanh(score / cap)
            if mask is not None:
                added = _read(mask, cell)
                score = torch.where(added <= hidden, -torch.inf, score + added)
            return score

        return {"score_mod": score_mod}

    def _of_entries(self, pattern: Pattern) -> Tensor | None:
        bias = None if self.position_bias is None else pattern.gather(self.position_bias)
        if self.additive_mask is None:
            return bias
        added = pattern.gather(self.additive_mask)
        added = added.masked_fill(added <= _hidden(added), -torch.inf)
        return added if bias is None else bias + added


def _hidden(mask: Tensor) -> float:
    """How transformers spells that."""
    return max(torch.finfo(mask.dtype).min, torch.finfo(torch.float32).min)


def _checked(name: str, tensor: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    """With four dimensions. A function would read zeros beyond its ends."""
    if tensor is None:
        return None
    padded = tensor[(None,) * (4 - tensor.dim())] if tensor.dim() < 4 else tensor
    if padded.dim() > 4 or any(size != 1 and size != whole for size, whole in zip(padded.shape, shape)):
        raise ValueError(f"{name} must broadcast to the scores, {list(shape)}; got {list(tensor.shape)}")
    return padded


def _read(tensor: Tensor, cell: Sequence[Any]) -> Any:
    return tensor[tuple([index if size > 1 else 0 for index, size in zip(cell, tensor.shape)])]
