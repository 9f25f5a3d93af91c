"""Loads compiled kernels as CuPy `RawKernel`s and launches them on torch's current stream."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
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
        self._loaded: dict[int, Any] = {}

    def __call__(self, device: torch.device, blocks: int, threads: int, /, **arguments: Any) -> None:
        """Launches with arguments named as in the source. A tensor passes its address, and None a null pointer."""
        if blocks == 0:
            return
        values = tuple([_for_cupy(value) for value in self.in_order(arguments)])
        with on_device(device):
            function = self._loaded.get(device.index) or self._load(device)
            function((blocks,), (threads,), values, self.shared_bytes, cupy_stream(device))

    def function(self, device: torch.device) -> int:
        """The handle that `launch_function` takes."""
        with on_device(device):
            return (self._loaded.get(device.index) or self._load(device)).ptr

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

    def _load(self, device: torch.device) -> Any:
        cupy = require("cupy")
        enter_context(device.index)
        path = compiled_file(self.source, self.defines, describe(device).target, self._assertions())
        kernel = cupy.RawModule(path=str(path)).get_function(self.name)
        if self.shared_bytes:
            kernel.max_dynamic_shared_size_bytes = self.shared_bytes
        self._loaded[device.index] = kernel.kernel  # the RawKernel's function on this device, which takes a stream
        return self._loaded[device.index]


@functools.cache
def launch_function() -> Callable[..., None]:
    """`cuLaunchKernel` itself, which is quicker than a call of a `Kernel`. It must follow `enter_context`."""
    return require("cupy_backends.cuda.api.driver").launchKernel


def to_cupy(tensor: Tensor | None) -> Any:
    """The same memory as a CuPy array. A DLPack capsule involves no stream, so use it only on torch's."""
    return None if tensor is None else require("cupy").from_dlpack(to_dlpack(tensor))


def _for_cupy(value: Any) -> Any:
    return value.data_ptr() if isinstance(value, Tensor) else by_value(value) if isinstance(value, tuple) else value
