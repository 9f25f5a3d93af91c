"""Our own format: an npz archive of a pattern's indices, with a version."""

import os
import shutil
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .. import origin as origins
from ..checks import check_layout, check_size, check_values, listed
from ..origin import Lineage, Origin
from ..storage.entries import Entries
from ..storage.protocol import Storage
from ..storage.runs import Runs
from ..storage.stored import checked_runs, with_slots
from .archive import Archive

VERSION_KEY = "csr_attention_version"
_NEW_IN_VERSION_2 = {"places", "starts"}
_NO_ORIGIN = "order_is_of_a_transpose"


class Loaded(NamedTuple):
    """Checked indices on the CPU, as `Pattern._of` takes them."""

    storage: Entries | Runs
    order: Tensor | None = None
    origin: Origin | None = None


def arrays_of(storage: Storage, lineage: Lineage) -> dict[str, Any]:
    """Those of the oldest version that holds it all."""
    fields: dict[str, Any] = {"num_keys": storage.shape[3], "order": lineage.order, "offset": storage.offset}
    if isinstance(storage, Runs):
        fields |= {"starts": storage.starts, "stops": storage.stops, "height": storage.height}
        fields |= {"num_queries": storage.num_rows, "num_slots": storage.num_slots}
        fields[_NO_ORIGIN] = 1 if storage.is_transpose else None
    else:
        fields["columns"] = storage.entries().columns
    if not lineage.is_implied:
        origin = lineage.origin
        fields |= {"places": origin.places, "num_edges": origin.count} if origin else {_NO_ORIGIN: 1}
    fields = {VERSION_KEY: 2 if fields.keys() & _NEW_IN_VERSION_2 else 1, **fields}
    arrays = {name: value for name, value in fields.items() if value is not None}
    return arrays | {name: value.cpu().numpy() for name, value in fields.items() if isinstance(value, Tensor)}


def save(path: str | os.PathLike[str], storage: Storage, lineage: Lineage) -> None:
    """Writes beside `path` and then renames, so that a reader finds the old file or the new one, whole."""
    arrays = arrays_of(storage, lineage)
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


def read(archive: Archive) -> Loaded:
    """Reads an archive that holds `VERSION_KEY`."""
    version = archive.number(VERSION_KEY)
    if version != (2 if archive.names & _NEW_IN_VERSION_2 else 1):
        raise ValueError(
            f"it has format version {version} and the arrays {sorted(archive.names)}, "
            "which this release cannot read; upgrade csr_attention"
        )
    if "starts" in archive.names:
        offset, starts, stops = map(archive.integers, ("offset", "starts", "stops"))
        height, m, n = map(archive.number, ("height", "num_queries", "num_keys"))
        runs = checked_runs(offset, starts, stops, height, m, n, _NO_ORIGIN in archive.names)
        return Loaded(with_slots(runs, archive.number("num_slots")) if "num_slots" in archive.names else runs)
    entries = read_bare(archive, archive.number("num_keys"))
    is_entry = listed(entries.offset, entries.columns)
    order = origins.checked_order(archive.integers("order") if "order" in archive.names else None, entries.columns)
    if "places" in archive.names:
        origin = origins.checked(archive.integers("places"), archive.number("num_edges"), is_entry)
    elif _NO_ORIGIN in archive.names or not is_entry.all():
        origin = None
    else:
        origin = origins.implied(order)
    return Loaded(entries, order, origin)


def read_bare(archive: Archive, num_keys: int | None) -> Entries:
    """Reads `offset` and `columns` alone. Without `num_keys` the pattern is square."""
    offset, columns = check_layout(archive.integers("offset"), archive.integers("columns"))
    num_keys = offset.shape[2] - 1 if num_keys is None else num_keys
    if num_keys < 0:
        raise ValueError(f"num_keys is {num_keys}, but must be at least 0")
    check_size(offset, columns, num_keys)
    return Entries(offset, check_values(offset, columns, num_keys)[0], num_keys)
