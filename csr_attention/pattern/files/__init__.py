"""Reads and writes pattern files. A file's format is told from its content."""

import dataclasses
import gzip
import io
import os
import warnings
import zlib
from pathlib import Path

import torch

from ..conversions import to_edge_index
from ..storage.entries import Entries
from ..storage.ragged import Ragged
from . import edge_list, matrix_market, npz
from .edges import Edges
from .options import Options
from .room import check_room
from .saved import Loaded, save
from .text import decoded

__all__ = ["Options", "load", "save"]

_COPIES = 4
"""Of a file's content, held at once while it is read."""


def load(path: str | os.PathLike[str], options: Options) -> Loaded:
    """What is wrong with the content is a `ValueError` that starts with the path."""
    try:
        with torch.device("cpu"):
            loaded = _with_options(_read(Path(path), options), options)
        for name, size in zip(("num_queries", "num_keys"), loaded.storage.shape[2:]):
            if getattr(options, name) not in (None, size):
                raise ValueError(f"{name}={getattr(options, name)} was passed, but the file has {size}")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
    for doubt in options.doubts:
        warnings.warn(f"{path}: {doubt}", stacklevel=3)
    return loaded


def _read(path: Path, options: Options) -> Loaded | Ragged | Edges:
    check_room("the file", _COPIES * path.stat().st_size)
    data = _unzipped(path.read_bytes())
    if not data:
        raise ValueError("the file is empty")
    if data.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return npz.read(data, options)
    if data.startswith(b"\x93NUMPY"):
        return npz.read_npy(data, options)
    text = decoded(data)
    if path.name.lower().endswith((".mtx", ".mtx.gz")) or matrix_market.BANNER.search(text, 0, 1 << 16):
        return matrix_market.read(text, options)
    return edge_list.read(text, options)


def _with_options(found: Loaded | Ragged | Edges, options: Options) -> Loaded:
    """Honours or refuses the options that the readers have left."""
    if isinstance(found, Edges):
        return found.sorted(options)
    if options.first_index:
        raise ValueError("first_index applies to edge lists only; this format fixes where its indices start")
    if options.ends != (None, None):
        raise ValueError(
            "source= and target= apply to edge lists only; here a row is a query, and pattern.transpose() reverses that"
        )
    if isinstance(found, Loaded):
        if options.symmetric:
            raise ValueError("symmetric=True applies to edges and matrices; use pattern | pattern.transpose()")
        if options.drop_zeros:
            options.doubts.append("drop_zeros left out nothing, since this format holds indices and no values")
        return found
    if not options.symmetric:
        return Loaded(Entries(*found.to_csr(), found.num_keys))
    _, _, rows, keys = found.shape
    if rows != keys:
        raise ValueError(f"symmetric=True needs a square matrix, but this one is {rows} by {keys}")
    sources, targets = to_edge_index(found).numpy()
    edges = Edges(sources, targets, num_nodes=rows)
    return Loaded(edges.sorted(dataclasses.replace(options, drop_zeros=False)).storage)


def _unzipped(data: bytes) -> bytes:
    if not data.startswith(b"\x1f\x8b"):
        return data
    content = io.BytesIO()
    try:
        with gzip.open(io.BytesIO(data)) as stream:
            while content.write(stream.read(2**24)):
                check_room("the unpacked file", _COPIES * content.tell())
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"the gzip data is damaged or cut short: {error}") from None
    return content.getvalue()
