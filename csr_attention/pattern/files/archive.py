"""Takes arrays out of NumPy's files. None is ever unpickled."""

import contextlib
import io
import math
import zipfile
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor


class Archive:
    """Reads arrays by the bytes that are there, whatever their headers claim."""

    def __init__(self, data: bytes) -> None:
        with damaged("the archive"):
            self._zip = zipfile.ZipFile(io.BytesIO(data))
            for member in self._zip.infolist():
                self._zip.open(member).close()  # compares the two copies of its name
        self.names = {name.removesuffix(".npy") for name in self._zip.namelist() if name.endswith(".npy")}

    def array(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise ValueError(f"the array {name} is missing; the archive holds {sorted(self.names)}")
        with damaged(f"the array {name}"):
            content = self._zip.read(f"{name}.npy")
            stream, npy = io.BytesIO(content), np.lib.format
            read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
            shape, fortran_order, dtype = read_header(stream)
        if dtype.hasobject:
            raise ValueError(f"the array {name} holds pickled objects, which are never loaded; save it as integers")
        with damaged(f"the array {name}"):
            if math.prod(shape) * dtype.itemsize != (size := len(content) - stream.tell()):
                raise ValueError(f"its header claims shape {shape} of {dtype}, but {size:,} bytes follow")
            return np.frombuffer(content, dtype, offset=stream.tell()).reshape(
                shape, order="F" if fortran_order else "C"
            )

    def integers(self, name: str) -> Tensor:
        array = self.array(name)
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


@contextlib.contextmanager
def damaged(what: str) -> Iterator[None]:
    """The parsers underneath raise a dozen kinds of error on bad bytes."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{what} is damaged or cut short: {error}") from error
