"""NumPy archives: our own format, a bare `offset` and `columns`, and SciPy's. None is ever unpickled."""

import contextlib
import io
import math
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..checks import check_layout, check_size, check_values
from ..matrices import from_scipy
from ..optional import require
from ..storage.entries import Entries, check_below
from .options import Options

VERSION = 1
_VERSION_KEY = "csr_attention_version"
_SCIPY_INDICES = ("indices", "indptr", "row", "col", "coords", "offsets")

Indices = tuple[Tensor, Tensor, int, Tensor | None]
"""`offset`, `columns`, `num_keys` and `order`."""


def save(path: str | os.PathLike[str], offset: Tensor, columns: Tensor, num_keys: int, order: Tensor | None) -> None:
    """Writes beside `path` and then renames, so that a reader finds the old file or the new one, whole."""
    arrays: dict[str, Any] = {_VERSION_KEY: VERSION, "num_keys": num_keys}
    tensors = {"order": order, "offset": offset, "columns": columns}
    arrays |= {name: tensor.cpu().numpy() for name, tensor in tensors.items() if tensor is not None}
    target = Path(path).resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {path}: the folder {target.parent} does not exist")
    if target.exists() and not target.is_file():
        raise OSError(f"cannot save to {path}: it is not a regular file")
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read(data: bytes, options: Options) -> Indices | Entries:
    archive = _Archive(data)
    if _VERSION_KEY in archive.names and (version := archive.number(_VERSION_KEY)) != VERSION:
        raise ValueError(f"it has format version {version}, and this release reads {VERSION}; upgrade csr_attention")
    if archive.names & {_VERSION_KEY, "offset", "columns"}:
        return _read_indices(archive, options)
    if {"format", "shape", "data"} <= archive.names:
        return _read_scipy(archive, data, options)
    raise ValueError(
        f"the archive holds the arrays {sorted(archive.names)}, but a pattern needs offset and columns; "
        "write it with pattern.save, numpy.savez or scipy.sparse.save_npz"
    )


def _read_indices(archive: "_Archive", options: Options) -> Indices:
    is_ours = _VERSION_KEY in archive.names
    offset, columns = check_layout(archive.integers("offset"), archive.integers("columns"))
    if is_ours or "num_keys" in archive.names:
        num_keys = archive.number("num_keys")
    else:
        num_keys = offset.shape[2] - 1 if options.num_keys is None else options.num_keys
    if num_keys < 0:
        raise ValueError(f"num_keys is {num_keys}, but must be at least 0")
    check_size(offset, columns, num_keys)
    columns, _ = check_values(offset, columns, num_keys)
    order = archive.integers("order") if is_ours and "order" in archive.names else None
    if order is not None:
        if order.shape != (columns.shape[2:] if columns.shape[:2] == (1, 1) else columns.shape):
            raise ValueError(f"order has shape {list(order.shape)}, which does not fit columns, {list(columns.shape)}")
        check_below("order", order, columns.shape[2], "the number of entries")
    return offset, columns, num_keys, order


def _read_scipy(archive: "_Archive", data: bytes, options: Options) -> Entries:
    shape = archive.integers("shape")
    if shape.shape != (2,):
        raise ValueError(f"the matrix must be 2-D, but its shape is {shape.tolist()}")
    options.check_claim("its shape", int(shape[0]), int(shape[1]), archive.array("data").size)
    for name in sorted(archive.names):  # SciPy allocates what a header claims, and rounds fractional indices
        (archive.integers if name in _SCIPY_INDICES else archive.array)(name)
    sparse = require("scipy.sparse", "Reading SciPy's npz")
    with _damaged("the SciPy matrix"):
        return from_scipy(sparse.load_npz(io.BytesIO(data)), options.drop_zeros)


class _Archive:
    """Reads arrays by the bytes that are there, whatever their headers claim."""

    def __init__(self, data: bytes) -> None:
        with _damaged("the archive"):
            self._zip = zipfile.ZipFile(io.BytesIO(data))
            for member in self._zip.infolist():
                self._zip.open(member).close()  # compares the two copies of its name
        self.names = {name.removesuffix(".npy") for name in self._zip.namelist() if name.endswith(".npy")}

    def array(self, name: str) -> np.ndarray:
        if name not in self.names:
            raise ValueError(f"the array {name} is missing; the archive holds {sorted(self.names)}")
        with _damaged(f"the array {name}"):
            content = self._zip.read(f"{name}.npy")
            stream, npy = io.BytesIO(content), np.lib.format
            read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
            shape, fortran_order, dtype = read_header(stream)
        if dtype.hasobject:
            raise ValueError(f"the array {name} holds pickled objects, which are never loaded; save it as integers")
        with _damaged(f"the array {name}"):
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
            with _damaged(f"the array {name}"):
                return torch.zeros(array.shape, dtype=torch.int32, device="cpu")
        return torch.from_numpy(array.astype(np.int32 if np.can_cast(array.dtype, np.int32) else np.int64, order="C"))

    def number(self, name: str) -> int:
        value = self.integers(name)
        if value.numel() != 1:
            raise ValueError(f"{name} must be one integer, but has shape {list(value.shape)}")
        return int(value)


@contextlib.contextmanager
def _damaged(what: str) -> Iterator[None]:
    """The parsers underneath raise a dozen kinds of error on bad bytes."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{what} is damaged or cut short: {error}") from error
