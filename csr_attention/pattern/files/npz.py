"""NumPy archives: our own format, a bare `offset` and `columns`, and SciPy's."""

import io

from ..matrices import from_scipy
from ..optional import require
from ..storage.entries import Entries
from . import saved
from .archive import Archive, damaged
from .options import Options

_SCIPY_INDICES = ("indices", "indptr", "row", "col", "coords", "offsets")


def read(data: bytes, options: Options) -> saved.Indices | Entries:
    archive = Archive(data)
    if saved.VERSION_KEY in archive.names:
        return saved.read(archive)
    if archive.names & {"offset", "columns"}:
        return saved.read_bare(archive, archive.number("num_keys") if "num_keys" in archive.names else options.num_keys)
    if {"format", "shape", "data"} <= archive.names:
        return _read_scipy(archive, data, options)
    raise ValueError(
        f"the archive holds the arrays {sorted(archive.names)}, but a pattern needs offset and columns; "
        "write it with pattern.save, numpy.savez or scipy.sparse.save_npz"
    )


def _read_scipy(archive: Archive, data: bytes, options: Options) -> Entries:
    shape = archive.integers("shape")
    if shape.shape != (2,):
        raise ValueError(f"the matrix must be 2-D, but its shape is {shape.tolist()}")
    options.check_claim("its shape", int(shape[0]), int(shape[1]), archive.array("data").size)
    for name in sorted(archive.names):  # SciPy allocates what a header claims, and rounds fractional indices
        (archive.integers if name in _SCIPY_INDICES else archive.array)(name)
    sparse = require("scipy.sparse", "Reading SciPy's npz")
    with damaged("the SciPy matrix"):
        return from_scipy(sparse.load_npz(io.BytesIO(data)), options.drop_zeros)
