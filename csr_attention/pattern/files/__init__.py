"""Reads and writes pattern files. A file's format is told from its content."""

import codecs
import gzip
import os
import zlib
from pathlib import Path

import torch

from ..checks import check_count
from ..storage.entries import Entries
from . import edge_list, matrix_market, npz
from .options import Options
from .saved import Indices, save

__all__ = ["Options", "load", "save"]

_BYTE_ORDER_MARKS = (
    ((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE), "utf-32"),
    ((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE), "utf-16"),
)


def load(path: str | os.PathLike[str], options: Options) -> Indices:
    """Checked indices, on the CPU. What is wrong with the content is a `ValueError` that starts with the path."""
    for name in ("num_queries", "num_keys", "first_index"):
        if getattr(options, name) is not None:
            check_count(name, getattr(options, name))
    data = Path(path).read_bytes()
    try:
        with torch.device("cpu"):
            offset, columns, num_keys, order = _read(_unzipped(data), Path(path).name.lower(), options)
        for name, size in (("num_queries", offset.shape[2] - 1), ("num_keys", num_keys)):
            if getattr(options, name) not in (None, size):
                raise ValueError(f"{name}={getattr(options, name)} was passed, but the file has {size}")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    return offset, columns, num_keys, order


def _read(data: bytes, name: str, options: Options) -> Indices:
    if not data:
        raise ValueError("the file is empty")
    found: Indices | Entries
    if data.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        found = npz.read(data, options)
    else:
        text = _decoded(data)
        if not name.endswith((".mtx", ".mtx.gz")) and not matrix_market.BANNER.search(text, 0, 1 << 16):
            if options.drop_zeros:
                raise ValueError("drop_zeros applies to matrices, but this is an edge list, whose weights are not read")
            entries, order = edge_list.read(text, options)
            return *entries.to_csr(), entries.num_keys, order
        found = matrix_market.read(text, options)
    if options.first_index:
        raise ValueError("first_index applies to edge lists only; this format fixes where its indices start")
    return (*found.to_csr(), found.num_keys, None) if isinstance(found, Entries) else found


def _unzipped(data: bytes) -> bytes:
    try:
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"the gzip data is damaged or cut short: {error}") from None


def _decoded(data: bytes) -> str:
    """Text with plain line ends. Only titles and comments go beyond ASCII, so a wrong guess at them does no harm."""
    encoding = next((name for marks, name in _BYTE_ORDER_MARKS if data.startswith(marks)), "utf-8")
    text = data.decode(encoding, errors="replace").replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
    if (place := text.find("\0")) >= 0:
        line = text.count("\n", 0, place) + 1
        raise ValueError(
            f"line {line} holds binary data, so this is not an npz archive, a Matrix Market file or an edge list; "
            "unpack any archive other than gzip, and save text as UTF-8"
        )
    return text.removesuffix("\x1a")
