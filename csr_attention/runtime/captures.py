"""Keeps alive what a CUDA graph reads, for as long as the graph lives.

A graph holds bare addresses, and nothing tells a cache that they are still in use. So each capture gets a CUDA user
object, whose destructor opens a lock. The driver calls that from a thread of its own, where Python must not run.
"""

import ctypes
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch

from .dependencies import require

Value = TypeVar("Value")

DEFAULT_STREAM = 0  # which cannot be captured

_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_try_lock = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))
_UNLOCK = ctypes.cast(ctypes.pythonapi.PyThread_release_lock, ctypes.c_void_p).value


class _Capture(NamedTuple):
    lock: int  # open once the graph, and every executable made from it, is destroyed
    held: dict[Hashable, Any]


_captures: dict[int, _Capture] = {}


def is_capturing(stream: int) -> bool:
    """`stream` is the current one."""
    return stream != DEFAULT_STREAM and torch.cuda.is_current_stream_capturing()


def refuse_waiting(device: torch.device, what: str) -> None:
    """For work on a pattern made with `check=False` that has to read its values."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            f"{what} has to wait for the values of a pattern made with check=False, which it cannot while a CUDA "
            "graph is captured; do it outside the capture"
        )


def held(stream: int, key: Hashable, build: Callable[[], Value]) -> Value:
    """The value that the graph which `stream` is capturing holds under `key`, from `build()` on first need."""
    driver = require("cuda.bindings.driver")
    _, number, graph, *_ = _unwrap(driver.cuStreamGetCaptureInfo(stream))
    if int(number) not in _captures:
        lock = _new_lock()
        _try_lock(lock, 0)
        flag = int(driver.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC)
        (tie,) = _unwrap(driver.cuUserObjectCreate(lock, driver.CUhostFn(_UNLOCK), 1, flag))
        move = int(driver.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
        _unwrap(driver.cuGraphRetainUserObject(graph, tie, 1, move))
        _captures[int(number)] = _Capture(lock, {})
    values = _captures[int(number)].held
    return values[key] if key in values else values.setdefault(key, build())


def release_finished() -> None:
    """Lets go of what only destroyed graphs held."""
    for number, capture in list(_captures.items()):
        if _try_lock(capture.lock, 0):
            del _captures[number]


def _unwrap(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0] != 0:
        raise RuntimeError(f"could not tie a pattern to the CUDA graph: {result[0]!r}")
    return result[1:]
