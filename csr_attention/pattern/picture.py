"""A pattern as one line, as a picture in text, and as a plot."""

import itertools
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from .checks import check_count
from .operations import one_head
from .optional import require
from .scans import prefix_sums
from .storage import rectangles
from .storage.entries import Entries
from .storage.protocol import Storage
from .storage.runs import Runs

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CHUNK = 1 << 22
_SHADES = ".:-+*#"  # from empty to full


def describe(storage: Storage) -> str:
    """The entries, density and row lengths."""
    (b, h, m, n), (nnz, most), height = storage.shape, storage.summary, storage.height
    if b * h * m == 0:
        return "nnz=0"
    lengths = storage.line_lengths()
    if height == 1:
        median = lengths.median()
    else:
        ordered, line = lengths.flatten().sort()
        rows_before = prefix_sums((m - line % lengths.shape[2] * height).clamp(max=height))
        median = ordered[torch.searchsorted(rows_before, (b * h * m - 1) // 2, right=True) - 1]
    least, middle = torch.stack([lengths.min(), median]).tolist()
    density = 100 * nnz / max(b * h * m * n, 1)
    return f"nnz={nnz}, density={density:.3g}%, row_lengths=(min {least}, median {middle}, max {most})"


class Head(NamedTuple):
    """One head of a pattern, and the values to show for it."""

    storage: Storage
    values: Tensor | None


def pick(storage: Storage, values: Any, batch: int, head: int) -> Head:
    """`batch` and `head` count as `values` does, where it has more of them than the pattern."""
    (b, h, _, _), slots = storage.shape, storage.num_slots
    sizes = (b, h)
    if values is not None:
        if not isinstance(values, Tensor):
            raise TypeError(f"values must be a tensor, got {type(values).__name__}")
        given = list(values.shape)
        values = values[None, None] if values.dim() == 1 else values
        if not (
            values.dim() == 3
            and values.shape[2] == slots
            and (b == 1 or len(values) in (1, b))
            and (values.shape[1] == 1 or values.shape[1] % max(h, 1) == 0)
        ):
            raise ValueError(f"values must hold one value per entry, [{slots}] or [batch, heads, {slots}], got {given}")
        sizes = (_broadcast(b, values.shape[0]), _broadcast(h, values.shape[1]))
    for name, index, size in (("batch", batch, sizes[0]), ("head", head, sizes[1])):
        if check_count(name, index) >= size:
            raise IndexError(f"{name} must be below {size}, got {index}")
    if values is not None:
        values = values.detach()[batch % values.shape[0], head % values.shape[1]]
    own = one_head(storage, batch % b, head * h // sizes[1])
    return Head(own, None if values is None else values.to(storage.offset.device))


def _broadcast(size: int, other: int) -> int:
    return max(size, other) if size and other else 0


def _binned(head: Head, bins: int) -> Tensor:
    """At most `bins` by `bins` cells: the share of each that is filled, or the mean of its values; NaN if empty."""
    storage, device = head.storage, head.storage.offset.device
    row_edges, key_edges = (_edges(size, bins) for size in storage.shape[2:])
    if isinstance(storage, Runs) and head.values is None:
        counts = rectangles.binned(storage, row_edges.to(device), key_edges.to(device)).cpu().double()
    else:
        counts, sums = _counted(storage.entries(), head.values, row_edges.to(device), len(key_edges) - 1).cpu()
        if head.values is not None:
            return sums / counts
    return (counts / torch.outer(row_edges.diff(), key_edges.diff())).where(counts > 0, torch.nan)


def _counted(entries: Entries, values: Tensor | None, row_edges: Tensor, width: int) -> Tensor:
    """The number of entries in each cell, and the sum of their values."""
    counts, sums = both = torch.zeros(2, len(row_edges) - 1, width, dtype=torch.float64, device=row_edges.device)
    for band, (start, end) in enumerate(itertools.pairwise(entries.offset[0, 0, row_edges].tolist())):
        for first in range(start, end, _CHUNK):
            part = slice(first, min(first + _CHUNK, end))
            cells = entries.columns[0, 0, part].long().mul_(width).floor_divide_(entries.num_keys)
            counts[band] += cells.bincount(minlength=width)
            if values is not None:
                sums[band].index_add_(0, cells, values[part].double())
    return both


def _edges(size: int, bins: int) -> Tensor:
    """Where each bin starts and the last one ends, given that `i` falls into bin `i * bins // size`."""
    bins = min(size, bins)
    return (torch.arange(bins + 1, device="cpu") * size + bins - 1).clamp(min=0) // max(bins, 1)


def text(head: Head, size: int) -> str:
    share = _binned(head, _check_bins("size", size)).nan_to_num(0)
    levels = torch.where(share >= 1, len(_SHADES) - 1, (share * (len(_SHADES) - 2)).ceil()).long()
    return "\n".join(" ".join(_SHADES[level] for level in row) for row in levels.tolist())


def plot(head: Head, bins: int, ax: "Axes | None") -> "Axes":
    image = _binned(head, _check_bins("bins", bins))
    if ax is None:
        _, ax = require("matplotlib.pyplot", "Pattern.plot").subplots(layout="constrained")
    (_, _, m, n), values = head.storage.shape, head.values
    shown = image[image.isfinite()]
    drawn = ax.imshow(
        (image if image.numel() else torch.full((1, 1), torch.nan, device="cpu")).numpy(),
        extent=(-0.5, max(n, 1) - 0.5, max(m, 1) - 0.5, -0.5),
        origin="upper",
        aspect="equal" if max(m, n) <= 4 * min(m, n) else "auto",
        **_colors(shown, are_shares=values is None),
    )
    ax.set(xlabel="key", ylabel="query")
    ax.spines[:].set_position(("outward", 2))  # or the frame would cover the first keys, often global ones
    ax.spines[["top", "right"]].set_visible(False)
    ax.locator_params(integer=True, nbins=5)
    is_binned = image.shape != (m, n)
    if len(shown) and (values is not None or is_binned):
        label = "share filled" if values is None else "mean value" if is_binned else "value"
        ax.figure.colorbar(drawn, ax=ax, label=label)
    return ax


def _colors(shown: Tensor, *, are_shares: bool) -> dict[str, Any]:
    """Shares, and weights that span decades, go on a logarithmic scale. No colour is near the white of no entry."""
    colors = require("matplotlib.colors", "Pattern.plot")
    least, most = (float(x) for x in shown.aminmax()) if len(shown) else (1.0, 1.0)
    if are_shares:
        blues = colors.LinearSegmentedColormap.from_list("filled", ["#9ecae1", "#08306b"])
        return {"cmap": blues, "norm": colors.LogNorm(min(least, most / 10), most)}
    return {"norm": colors.LogNorm(max(least, most / 1e6), most, clip=True)} if 0 < 30 * least < most else {}


def _check_bins(name: str, bins: int) -> int:
    if not 1 <= check_count(name, bins) <= 4096:
        raise ValueError(f"{name} must be between 1 and 4096, got {bins}")
    return bins
