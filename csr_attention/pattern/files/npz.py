"""NumPy's files: our own format, a bare `offset` and `columns`, SciPy's, and arrays of edges."""

import io

import numpy as np

from ..matrices import from_scipy
from ..optional import require
from ..storage.ragged import Ragged
from . import saved
from .archive import Archive, damaged, read_array
from .edges import Edges
from .options import BYTES_PER_ENTRY, READABLE, Options, named_ends

_SCIPY_INDICES = ("indices", "indptr", "row", "col", "coords", "offsets")


def read(data: bytes, options: Options) -> saved.Loaded | Ragged | Edges:
    archive = Archive(data)
    if saved.VERSION_KEY in archive.names:
        return saved.read(archive)
    has_names = any(isinstance(end, str) for end in options.ends)
    if archive.names & {"offset", "columns"} and not has_names:
        num_keys = archive.number("num_keys") if "num_keys" in archive.names else options.num_keys
        return saved.Loaded(saved.read_bare(archive, num_keys))
    if {"format", "shape", "data"} <= archive.names:
        return _read_scipy(archive, data, options)
    if not archive.names:
        raise ValueError(f"this zip archive holds no NumPy arrays; unpack it, or export its edges. {READABLE}")
    edges = _read_edges(archive, options, has_names)
    for name in archive.names & {"num_nodes", "num_nodes_list"}:  # the second is OGB's, with a number for each graph
        edges.num_nodes = archive.number(name)
    return edges


def read_npy(data: bytes, options: Options) -> Edges:
    return _from_table("the array", read_array("the array", io.BytesIO(data), len(data)), options)


def _read_edges(archive: Archive, options: Options, has_names: bool) -> Edges:
    names = sorted(archive.names)
    tables = [name for name in ("edge_index", "edges") if name in names] or (names if len(names) == 1 else [])
    if tables and not has_names:
        return _from_table(f"the array {tables[0]}", archive.array(tables[0], BYTES_PER_ENTRY // 2), options)
    ends = options.pick(names, named_ends(names)) if has_names else named_ends(names)
    if ends is None or any(isinstance(end, int) for end in options.ends):
        raise ValueError(
            f"the archive holds the arrays {names}; if two of them are the edges' ends, name them with source= and "
            f"target=. {READABLE}"
        )
    sources, targets = (archive.integers(names[end]).numpy() for end in ends)
    if sources.ndim != 1 or sources.shape != targets.shape:
        raise ValueError(f"source and target must be 1-D and of one length, not {sources.shape} and {targets.shape}")
    return Edges(sources, targets)


def _from_table(what: str, table: np.ndarray, options: Options) -> Edges:
    """Edges lie along the longer dimension, unless the other has size 2."""
    is_picked = options.ends != (None, None)
    if table.ndim != 2 or table.dtype.kind not in "iuf" or not (2 in table.shape or is_picked):
        raise ValueError(
            f"{what} is {list(table.shape)} of {table.dtype}, but edges are [2, E] or [E, 2] node numbers; in a "
            f"wider table pass source= and target=, and for a mask use Pattern.from_dense. {READABLE}"
        )
    if table.dtype.kind == "f" and table.dtype.itemsize < 8:
        raise ValueError(f"{what} is of {table.dtype}, which rounds large node numbers; save it as integers")
    if table.shape == (2, 2) and table[0, 1] != table[1, 0] and not what.endswith("edge_index"):
        options.doubts.append(f"{what} was read as [2, E], with source=0 and target=1 its rows; or is it [E, 2]?")
    if len(table) != 2 and (table.shape[1] == 2 or table.shape[1] <= len(table)):
        table = table.T
    source, target = options.pick([""] * len(table), (0, 1) if len(table) == 2 else None) if is_picked else (0, 1)
    return Edges(table[source], table[target])


def _read_scipy(archive: Archive, data: bytes, options: Options) -> Ragged:
    shape = archive.integers("shape")
    if shape.shape != (2,):
        raise ValueError(f"the matrix must be 2-D, but its shape is {shape.tolist()}")
    options.check_claim("its shape", int(shape[0]), int(shape[1]), archive.array("data").size)
    for name in sorted(archive.names):  # SciPy allocates what a header claims, and rounds fractional indices
        (archive.integers if name in _SCIPY_INDICES else archive.array)(name)
    sparse = require("scipy.sparse", "Reading SciPy's npz")
    with damaged("the SciPy matrix"):
        return from_scipy(sparse.load_npz(io.BytesIO(data)), options.drop_zeros)
