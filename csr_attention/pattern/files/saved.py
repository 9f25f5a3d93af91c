"""Our own format: an npz archive of a pattern's indices, with a version."""

import os
import shutil
import uuid
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from ..checks import check_layout, check_size, check_values
from ..storage.entries import check_below
from .archive import Archive

VERSION = 1
VERSION_KEY = "csr_attention_version"

Indices = tuple[Tensor, Tensor, int, Tensor | None]
"""`offset`, `columns`, `num_keys` and `order`."""


def save(path: str | os.PathLike[str], offset: Tensor, columns: Tensor, num_keys: int, order: Tensor | None) -> None:
    """Writes beside `path` and then renames, so that a reader finds the old file or the new one, whole."""
    arrays: dict[str, Any] = {VERSION_KEY: VERSION, "num_keys": num_keys}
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


def read(archive: Archive) -> Indices:
    """Reads an archive that holds `VERSION_KEY`."""
    if (version := archive.number(VERSION_KEY)) != VERSION:
        raise ValueError(f"it has format version {version}, and this release reads {VERSION}; upgrade csr_attention")
    offset, columns, num_keys, _ = read_bare(archive, archive.number("num_keys"))
    order = archive.integers("order") if "order" in archive.names else None
    if order is not None:
        if order.shape != (columns.shape[2:] if columns.shape[:2] == (1, 1) else columns.shape):
            raise ValueError(f"order has shape {list(order.shape)}, which does not fit columns, {list(columns.shape)}")
        check_below("order", order, columns.shape[2], "the number of entries")
    return offset, columns, num_keys, order


def read_bare(archive: Archive, num_keys: int | None) -> Indices:
    """Reads `offset` and `columns` alone. Without `num_keys` the pattern is square."""
    offset, columns = check_layout(archive.integers("offset"), archive.integers("columns"))
    num_keys = offset.shape[2] - 1 if num_keys is None else num_keys
    if num_keys < 0:
        raise ValueError(f"num_keys is {num_keys}, but must be at least 0")
    check_size(offset, columns, num_keys)
    columns, _ = check_values(offset, columns, num_keys)
    return offset, columns, num_keys, None
