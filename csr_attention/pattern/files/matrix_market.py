"""Matrix Market files. SciPy parses them, once they are tidied and their sizes and lines are known to be sound."""

import io
import re

import numpy as np
import torch

from ..conversions import from_dense
from ..matrices import from_scipy
from ..optional import require
from ..storage.ragged import Ragged
from .options import Options
from .text import quote

BANNER = re.compile(r"^[ \t]*%+[ \t]*MatrixMarket[ \t]+(?=matrix|vector)(.*)", re.IGNORECASE | re.MULTILINE)
_KINDS = re.compile(
    r"matrix (coordinate|array) (real|double|integer|unsigned-integer|complex|pattern) "
    r"(general|symmetric|skew-symmetric|hermitian)"
)
_INDEX = r"[0-9]{1,18}"
_VALUE = r"-?(?:(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:e[-+]?[0-9]+)?|nan|inf|infinity)"
_CONTENT = re.compile(r"\S.*")


def read(text: str, options: Options) -> Ragged:
    banner = BANNER.search(text)
    if banner is None:
        raise ValueError("line 1 must be a banner, such as '%%MatrixMarket matrix coordinate pattern general'")
    kinds = _KINDS.fullmatch(" ".join(banner[1].lower().split()))
    if kinds is None or kinds.group(1, 2) == ("array", "pattern"):
        raise ValueError(f"{quote(text, banner.start())} is not a known kind of matrix; expected '{_KINDS.pattern}'")
    layout, field, symmetry = kinds.groups()

    # Comments go and their lines stay, so that line numbers hold. `banner` still points into the original.
    text = re.sub(r"[%#].*", "", text)
    sizes = _CONTENT.search(text)
    if sizes is None:
        raise ValueError("the file ends before the line that gives its size")
    if text.count("\n", 0, sizes.start()) <= banner.string.count("\n", 0, banner.start()):
        raise ValueError(f"{quote(text, sizes.start())} comes before the banner; remove it or start it with %")
    body = re.sub(r"\+(?<!\S\+)(?=[0-9.])", "", text[sizes.end() :]).lower().replace("d", "e")  # as Fortran writes
    m, n, count = _check_sizes(text, sizes, layout, symmetry)
    values = {"pattern": 0, "complex": 2}.get(field, 1)
    _check_lines(text, sizes, body, 2 * (layout == "coordinate"), values, count)
    options.check_claim(quote(text, sizes.start()), m, n, count)
    if options.symmetric is False and symmetry != "general":
        if layout == "array":
            raise ValueError(f"symmetric=False applies to listed entries, but this is a whole {symmetry} array")
        symmetry = "general"
    if count == 0:
        return Ragged(torch.zeros(1, 1, m, dtype=torch.int64), torch.zeros(0, dtype=torch.int32), n)

    field = ("pattern", "real", "complex")[values]  # only whether a value is zero matters, so none may overflow
    gap = "\n" * text.count("\n", 0, sizes.start())
    tidy = f"%%MatrixMarket matrix {layout} {field} {symmetry}{gap}{' '.join(sizes[0].split())}{body}\n"
    try:
        matrix = require("scipy.io", "Reading Matrix Market").mmread(io.BytesIO(tidy.encode()), spmatrix=False)
    except (ValueError, OverflowError) as error:
        reason = str(error).replace("Line", "line")
        raise ValueError(f"{reason} (the matrix is {m} by {n}, and indices start at 1)") from None
    if isinstance(matrix, np.ndarray):
        return from_dense(torch.from_numpy(matrix != 0))
    return from_scipy(matrix, options.drop_zeros)


def _check_sizes(text: str, sizes: re.Match[str], layout: str, symmetry: str) -> tuple[int, int, int]:
    """The rows, the columns and the number of lines that must follow."""
    names = ["rows", "columns", "entries"][: 3 if layout == "coordinate" else 2]
    if not re.fullmatch(r"[ \t]+".join([_INDEX] * len(names)) + r"[ \t]*", sizes[0]):
        raise ValueError(f"{quote(text, sizes.start())} must give the numbers of {', '.join(names)}")
    m, n, *stated = map(int, sizes[0].split())
    if symmetry != "general" and m != n:
        raise ValueError(f"{quote(text, sizes.start())} is not square, but the banner says {symmetry}")
    triangle = n * (n - 1 if symmetry == "skew-symmetric" else n + 1) // 2
    return m, n, stated[0] if stated else m * n if symmetry == "general" else triangle


def _check_lines(text: str, sizes: re.Match[str], body: str, indices: int, values: int, count: int) -> None:
    """SciPy would read `1 2.5` as `1 2`, and allocates for `count` entries before it has seen one."""
    entry = r"[ \t]+".join([_INDEX] * indices + [_VALUE] * values)
    if wrong := re.search(rf"\n(?![ \t]*(?:{entry}[ \t]*)?$)", body, re.MULTILINE):
        rest = text[sizes.end() :].split("\n", body.count("\n", 0, wrong.end()))[-1]
        expected = ["row", "column"][:indices] + ["value"] * values
        raise ValueError(f"{quote(text, len(text) - len(rest))} must have the form '{' '.join(expected)}'")
    found = body.count("\n") - len(re.findall(r"\n(?=[ \t]*$)", body, re.MULTILINE))
    if found != count:
        cause = "the file is cut short or that line is wrong" if found < count else "correct that line"
        raise ValueError(f"{quote(text, sizes.start())} promises {count:,} entries, but {found:,} follow; {cause}")
