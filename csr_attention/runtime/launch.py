"""Loads compiled kernels as CuPy `RawKernel`s and launches them on torch's current stream."""

import contextlib
import functools
import re
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from .compiler import Compiled, Defines, compile_source, compiled_file, sources
from .dependencies import require
from .gpus import cupy_stream, describe, enter_context, on_device
from .structs import by_value, layout_assertions

_PARAMETER = re.compile(r"(?:const __grid_constant__ (?P<struct>\w+)|i64|.+\*(?: __restrict__)?) (?P<name>\w+)")
"""A kernel takes structs, 64-bit integers and pointers: what Python's values become without a cast."""


class Kernel:
    """One variant of a kernel. It is compiled when it is first launched.

    `structs` are the classes of the structs that it takes. Kernels of one file that agree on them share a compilation.
    """

    def __init__(
        self, source: str, name: str, defines: Defines, structs: Sequence[type] = (), *, shared_bytes: int = 0
    ) -> None:
        self.source, self.name, self.defines, self.structs = source, name, defines, structs
        self.shared_bytes = shared_bytes
        self.handles: dict[int, int] = {}  # for `launch_function`, by the index of each device that has loaded it
        self._loaded: dict[int, Any] = {}

    def __call__(self, device: torch.device, blocks: int, threads: int, /, **arguments: Any) -> None:
        """Launches with arguments named as in the source. A tensor passes its address, and None a null pointer."""
        if blocks == 0:
            return
        values = tuple([_for_cupy(value) for value in self.in_order(arguments)])
        with on_device(device):
            function = self._loaded.get(device.index) or self._load(device)
            function((blocks,), (threads,), values, self.shared_bytes, cupy_stream(device))

    def in_order(self, arguments: Mapping[str, Any]) -> list[Any]:
        """The arguments as the kernel takes them, once they are seen to be its parameters."""
        given = {name: type(value) if isinstance(value, tuple) else None for name, value in arguments.items()}
        if given != self.parameters:
            raise TypeError(f"{self.name} takes {self.parameters}, but was given {given}")
        return [arguments[name] for name in self.parameters]

    @functools.cached_property
    def parameters(self) -> dict[str, type | None]:
        """Each parameter's name, and its class if it is a struct."""
        (declaration,) = re.findall(rf"\b{self.name}\(([^)]*)\) {{", sources()[self.source].decode())
        classes: dict[Any, type | None] = {None: None, **{struct.__name__: struct for struct in self.structs}}
        classes |= {macro: classes[value] for macro, value in self.defines.items() if value in classes}
        parameters = [_PARAMETER.fullmatch(" ".join(text.split())) for text in declaration.split(",")]
        if not all(found and found["struct"] in classes for found in parameters):
            raise TypeError(f"{self.name}({declaration}) has a parameter that the host cannot pass")
        return {found["name"]: classes[found["struct"]] for found in parameters if found}

    def compile(self, target: str) -> Compiled:
        """Compiles afresh, and keeps nothing."""
        return compile_source(self.source, self.defines, target, self._assertions())

    def _assertions(self) -> str:
        return "".join(map(layout_assertions, self.structs))

    def _file(self, target: str) -> Path:
        return compiled_file(self.source, self.defines, target, self._assertions())

    def _load(self, device: torch.device, path: Path | None = None) -> Any:
        cupy = require("cupy")
        enter_context(device.index)
        path = path or self._file(describe(device).target)
        kernel = cupy.RawModule(path=str(path)).get_function(self.name)
        if self.shared_bytes:
            kernel.max_dynamic_shared_size_bytes = self.shared_bytes
        self._loaded[device.index] = kernel.kernel  # the RawKernel's function on this device, which takes a stream
        self.handles[device.index] = kernel.kernel.ptr
        return self._loaded[device.index]


def load_together(kernels: Iterable[Kernel], device: torch.device) -> None:
    """Compiles them side by side. The threads only wait for compilers, and are done when this returns."""
    by_file: dict[str, list[Kernel]] = {}
    for kernel in dict.fromkeys(kernels):
        if device.index not in kernel.handles:
            by_file.setdefault(repr((kernel.source, kernel.defines, kernel.structs)), []).append(kernel)
    target, paths = describe(device).target, {}

    def compile_file(name: str) -> None:
        with contextlib.suppress(Exception):  # which loading meets again, on the caller's thread
            paths[name] = by_file[name][0]._file(target)

    threads = [threading.Thread(target=compile_file, args=(name,), daemon=True) for name in by_file]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    with on_device(device):
        for name, sharers in by_file.items():
            for kernel in sharers:
                kernel._load(device, paths.get(name))


@functools.cache
def launch_function() -> Callable[..., None]:
    """`cuLaunchKernel` itself, which is quicker than a call of a `Kernel`. It must follow `enter_context`."""
    return require("cupy_backends.cuda.api.driver").launchKernel


def to_cupy(tensor: Tensor | None) -> Any:
    """The same memory as a CuPy array. A DLPack capsule involves no stream, so use it only on torch's."""
    return None if tensor is None else require("cupy").from_dlpack(to_dlpack(tensor))


def _for_cupy(value: Any) -> Any:
    return value.data_ptr() if isinstance(value, Tensor) else by_value(value) if isinstance(value, tuple) else value
