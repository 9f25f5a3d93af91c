"""A pattern as a part of a model."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .core import Pattern
from .files import saved
from .files.archive import Archive
from .limits import index_work
from .origin import Lineage


class PatternBuffer(torch.nn.Module):
    """Holds a pattern as a module holds a buffer: it follows `module.to(device)`, and is in the state dict.

    Calling it returns the pattern, and assigning to `.pattern` replaces that. Its state is one uint8 tensor, the bytes
    that `Pattern.save` would write. Loading takes the saved pattern, whatever its shape, to this one's device.
    """

    __module__ = "csr_attention.nn"  # for pickles

    def __init__(self, pattern: Pattern) -> None:
        super().__init__()
        self.pattern = pattern
        self._destination = torch.device("meta")  # where a meta pattern would be by now, had it values to move

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "pattern" and not isinstance(value, Pattern):
            raise TypeError(f"pattern must be a Pattern, got {type(value).__name__}; use Pattern(offset, columns)")
        super().__setattr__(name, value)

    def forward(self) -> Pattern:
        return self.pattern

    def extra_repr(self) -> str:
        return f"shape={self.pattern.shape}"

    def get_extra_state(self) -> Tensor:
        if self.pattern.device.type == "meta":
            return torch.empty(0, dtype=torch.uint8, device="meta")
        return _to_bytes(self.pattern)

    def set_extra_state(self, state: Any) -> None:
        if not isinstance(state, Tensor) or state.dtype != torch.uint8 or state.dim() != 1:
            found = f"{state.dtype} {list(state.shape)}" if isinstance(state, Tensor) else type(state).__name__
            raise TypeError(
                f"the state of a PatternBuffer must be a 1-D uint8 tensor, got {found}; "
                "leave it out of casts and averages of state dicts"
            )
        if not state.is_meta:
            self.pattern = _from_bytes(state.cpu()).to(state.device if self._device.type == "meta" else self._device)

    @property
    def _device(self) -> torch.device:
        return self._destination if self.pattern.device.type == "meta" else self.pattern.device

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        """Of a conversion, only the device counts."""
        self._destination = fn(torch.empty(0, dtype=torch.int32, device=self._device)).device
        if self.pattern.device.type != "meta":
            self.pattern = self.pattern.to(self._destination)
        return super()._apply(fn, recurse)


@index_work
def _to_bytes(pattern: Pattern) -> Tensor:
    file = io.BytesIO()
    np.savez(file, **saved.arrays_of(pattern.storage, Lineage(pattern._order, pattern._find_origin())))
    return torch.frombuffer(file.getbuffer(), dtype=torch.uint8).clone()


@index_work
def _from_bytes(state: Tensor) -> Pattern:
    try:
        with torch.device("cpu"):
            return Pattern._of(*saved.read(Archive(state.numpy().tobytes())))
    except ValueError as error:
        raise ValueError(f"the state of a PatternBuffer cannot be read: {error}") from None
