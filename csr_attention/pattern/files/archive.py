"""Takes arrays out of NumPy's files. None is ever unpickled."""

import contextlib
import io
import math
import zipfile
from collections.abc import Iterator
from typing import IO

import numpy as np
import torch
from torch import Tensor

from .room import check_room

_COPIES = 3
"""An array is held as bytes, as a tensor, and once more while it is checked."""


class Archive:
    """Reads arrays by the bytes that are there, whatever their headers claim."""

    def __init__(self, data: bytes) -> None:
        with damaged("the archive"):
            self._zip = zipfile.ZipFile(io.BytesIO(data))
            for member in self._zip.infolist():
                self._zip.open(member).close()  # compares the two copies of its name
        self.names = {name.removesuffix(".npy") for name in self._zip.namelist() if name.endswith(".npy")}

    def array(self, name: str, work: int = 0) -> np.ndarray:
        if name not in self.names:
            raise ValueError(f"the array {name} is missing; the archive holds {sorted(self.names)}")
        member = self._zip.getinfo(f"{name}.npy")
        with damaged(f"the array {name}"):
            stream = self._zip.open(member)
        with stream:
            return read_array(f"the array {name}", stream, member.file_size, work)

    def integers(self, name: str) -> Tensor:
        array = self.array(name, work=8)
        if array.dtype.kind not in "iu" and array.size:
            raise ValueError(f"the array {name} must hold integers, but its dtype is {array.dtype}")
        if array.size == 0:  # NumPy makes an empty list float64
            with damaged(f"the array {name}"):
                return torch.zeros(array.shape, dtype=torch.int32, device="cpu")
        return torch.from_numpy(array.astype(np.int32 if np.can_cast(array.dtype, np.int32) else np.int64, order="C"))

    def number(self, name: str) -> int:
        value = self.integers(name)
        if value.numel() != 1:
            raise ValueError(f"{name} must be one integer, but has shape {list(value.shape)}")
        return int(value)


def read_array(what: str, stream: IO[bytes], size: int, work: int = 0) -> np.ndarray:
    """Reads an npy file of `size` bytes, if its header agrees and there is room for `work` more bytes an element."""
    check_room(what, _COPIES * size)
    with damaged(what):
        npy = np.lib.format
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(stream)
    if dtype.hasobject:
        raise ValueError(f"{what} holds pickled objects, which are never loaded; save it as integers")
    with damaged(what):
        if math.prod(shape) * dtype.itemsize != (size := size - stream.tell()):
            raise ValueError(f"its header claims shape {shape} of {dtype}, but {size:,} bytes follow")
    check_room(what, size + work * math.prod(shape))
    with damaged(what):
        return np.frombuffer(stream.read(size), dtype).reshape(shape, order="F" if fortran_order else "C")


@contextlib.contextmanager
def damaged(what: str) -> Iterator[None]:
    """The parsers underneath raise a dozen kinds of error on bad bytes."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{what} is damaged or cut short: {error}") from error
