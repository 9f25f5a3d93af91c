"""Keeps what is derived from a pattern, and makes it safe to use from any thread or CUDA stream."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")


@contextlib.contextmanager
def lasting_tensors() -> Iterator[None]:
    """Tensors made inside are plain ones, usable after the caller's inference mode or `torch.func` level ends."""
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableFuncTorch():
        yield


class Store:
    """Values built on first need. Tensors in them, at any depth of tuples, follow the caller across streams."""

    def __init__(self, device: torch.device) -> None:
        self._gpu = device.index if device.type == "cuda" else None
        self._items: dict[Hashable, _Item] = {}
        self._lock = threading.RLock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._items

    def get(self, key: Hashable, build: Callable[[], Value]) -> Value:
        item = self._items.get(key)
        if item is None:
            with self._lock, lasting_tensors():
                item = self._items.get(key) or self._items.setdefault(key, self._build(build))
        if self._gpu is not None and torch._C._cuda_getCurrentRawStream(self._gpu) not in item.streams:
            item.share_with(torch.cuda.current_stream(self._gpu))
        return item.value

    def discard(self, key: Hashable) -> None:
        self._items.pop(key, None)

    def values(self) -> list[Any]:
        return [item.value for item in self._items.values()]

    def _build(self, build: Callable[[], Any]) -> "_Item":
        item = _Item(build())
        if self._gpu is not None:
            stream = torch.cuda.current_stream(self._gpu)
            item.streams.add(stream.cuda_stream)
            if not torch.cuda.is_current_stream_capturing():
                item.built = stream.record_event()
        return item


class _Item:
    def __init__(self, value: Any) -> None:
        self.value = value
        self.built: torch.cuda.Event | None = None
        self.streams: set[int] = set()

    def share_with(self, stream: torch.cuda.Stream) -> None:
        """Makes `stream` wait for the build, and the allocator wait for `stream` before it reuses the memory."""
        if torch.cuda.is_current_stream_capturing():
            return  # a capture starts on an idle device, and may not wait for events from outside it
        if self.built is not None:
            stream.wait_event(self.built)
        for tensor in tensors_in(self.value):
            tensor.record_stream(stream)
        self.streams.add(stream.cuda_stream)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in a value, at any depth of tuples."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple):
        for part in value:
            yield from tensors_in(part)
