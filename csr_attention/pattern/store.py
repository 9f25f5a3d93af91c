"""Keeps what is derived from a pattern, and makes it safe to use from any thread or CUDA stream."""

import contextlib
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

Value = TypeVar("Value")

RECENT_CAPACITY = 64

_NO_CHANGE = contextlib.nullcontext()
_UNKNOWN: Any = object()


def lasting_tensors() -> contextlib.AbstractContextManager[None]:
    """Tensors made inside are plain ones, usable after the caller's inference mode or `torch.func` level ends."""
    return (
        _plain_mode()
        if torch.is_inference_mode_enabled() or torch._C._are_functorch_transforms_active()
        else _NO_CHANGE
    )


@contextlib.contextmanager
def _plain_mode() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableFuncTorch():
        yield


class Store:
    """Values built on first need. Tensors in them, at any depth of tuples, follow the caller across streams."""

    def __init__(self, device: torch.device) -> None:
        self._gpu = device.index if device.type == "cuda" else None
        self._items: dict[Hashable, _Item] = {}
        self._recent: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._items

    def get(self, key: Hashable, build: Callable[[], Value]) -> Value:
        item = self._items.get(key)
        if item is None:
            with self._lock, lasting_tensors():
                item = self._items.get(key) or self._items.setdefault(key, _Item(build(), self._gpu))
        if self._gpu is not None and torch._C._cuda_getCurrentRawStream(self._gpu) not in item.streams:
            item.share_with(torch.cuda.current_stream(self._gpu))
        return item.value

    def recent(self, key: Hashable, build: Callable[[], Value]) -> Value:
        """For small values that hold no tensor and vary with the call. Only the latest few are kept."""
        value = self._recent.get(key, _UNKNOWN)
        if value is _UNKNOWN:
            if len(self._recent) >= RECENT_CAPACITY:
                self._recent = {}
            value = self._recent[key] = build()
        return value

    def discard(self, key: Hashable) -> None:
        self._items.pop(key, None)

    def values(self) -> list[Any]:
        return [item.value for item in list(self._items.values())]


class _Item:
    def __init__(self, value: Any, gpu: int | None) -> None:
        self.value = value
        self.streams: set[int] = set()
        if gpu is not None:
            self._home = torch._C._cuda_getCurrentStream(gpu)  # far cheaper than a Stream, let alone an event
            self.streams.add(torch._C._cuda_getCurrentRawStream(gpu))

    def share_with(self, stream: torch.cuda.Stream) -> None:
        """Makes `stream` wait for the build, and the allocator wait for `stream` before it reuses the memory."""
        if torch.cuda.is_current_stream_capturing():
            return  # a capture starts on an idle device, and may not wait for work from outside it
        stream_id, device_index, device_type = self._home
        stream.wait_stream(torch.cuda.Stream(stream_id=stream_id, device_index=device_index, device_type=device_type))
        for tensor in tensors_in(self.value):
            tensor.record_stream(stream)
        self.streams.add(stream.cuda_stream)


def tensors_in(value: Any) -> Iterator[Tensor]:
    """The tensors in a value, at any depth of tuples and stores."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | Store):
        for part in value.values() if isinstance(value, Store) else value:
            yield from tensors_in(part)
