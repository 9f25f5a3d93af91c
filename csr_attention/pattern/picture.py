"""A pattern as one line, as a picture in text, and as a plot."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .checks import check_count
from .entries import Entries
from .optional import require

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CHUNK = 1 << 22
_SHADES = ".:-+*#"  # from empty to full


def describe(offset: Tensor, shape: tuple[int, int, int, int]) -> str:
    """The entries, density and row lengths."""
    lengths = offset.diff().flatten()
    if len(lengths) == 0:
        return "nnz=0"
    nnz, least, median, most = torch.stack([lengths.sum(), lengths.min(), lengths.median(), lengths.max()]).tolist()
    density = 100 * nnz / max(len(lengths) * shape[3], 1)
    return f"nnz={nnz}, density={density:.3g}%, row_lengths=(min {least}, median {median}, max {most})"


def pick(shape: tuple[int, ...], values: Any, slots: int, batch: int, head: int) -> tuple[int, int, Tensor | None]:
    """Which of the pattern's batch elements and heads serves `batch` and `head`, and their row of `values`."""
    b, h = shape[:2]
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
        sizes = (max(b, values.shape[0]), max(h, values.shape[1]))
    for name, index, size in (("batch", batch, sizes[0]), ("head", head, sizes[1])):
        if check_count(name, index) >= size:
            raise IndexError(f"{name} must be below {size}, got {index}")
    if values is not None:
        values = values.detach()[batch % values.shape[0], head % values.shape[1]]
    return batch % b, head * h // sizes[1], values


def binned(entries: Entries, bins: int, values: Tensor | None = None) -> Tensor:
    """One head in at most `bins` by `bins` cells: the share of each that is filled, or the mean of its values.

    A cell without entries is NaN.
    """
    m, n = entries.shape[2:]
    height, width = min(m, bins), min(n, bins)
    device = entries.columns.device
    first_cell = (torch.arange(m, device=device) * height // max(m, 1) * width).int()
    first_cell = first_cell.repeat_interleave(entries.lengths.flatten().int(), output_size=len(entries.columns))
    counts, sums = torch.zeros(2, height * width, dtype=torch.float64, device=device)
    for start in range(0, len(first_cell), _CHUNK):
        part = slice(start, min(start + _CHUNK, len(first_cell)))
        cells = first_cell[part] + entries.columns[part].long() * width // n
        counts += cells.bincount(minlength=len(counts))
        if values is not None:
            sums.index_add_(0, cells, values[part].to(device, torch.float64))
    counts, sums = (t.view(height, width).cpu() for t in (counts, sums))
    if values is not None:
        return sums / counts
    return (counts / torch.outer(_bin_sizes(m, height), _bin_sizes(n, width))).where(counts > 0, torch.nan)


def _bin_sizes(size: int, bins: int) -> Tensor:
    return ((torch.arange(bins + 1, device="cpu") * size + bins - 1) // max(bins, 1)).diff()


def text(entries: Entries, size: int) -> str:
    share = binned(entries, _check_bins("size", size)).nan_to_num(0)
    levels = torch.where(share >= 1, len(_SHADES) - 1, (share * (len(_SHADES) - 2)).ceil()).long()
    return "\n".join(" ".join(_SHADES[level] for level in row) for row in levels.tolist())


def plot(entries: Entries, values: Tensor | None, bins: int, ax: "Axes | None") -> "Axes":
    image = binned(entries, _check_bins("bins", bins), values)
    matplotlib = require("matplotlib", "Pattern.plot")
    if ax is None:
        _, ax = require("matplotlib.pyplot", "Pattern.plot").subplots(layout="constrained")
    m, n = entries.shape[2:]
    shown = image[image.isfinite()]
    style: dict[str, Any] = {}
    if values is None:  # a logarithmic scale that starts well above white, so that a lone entry shows
        least = min(float(shown.min()), 0.1) if len(shown) else 0.1
        blues = matplotlib.colors.LinearSegmentedColormap.from_list("filled", ["#9ecae1", "#08306b"])
        style = {"cmap": blues, "norm": matplotlib.colors.LogNorm(least, 1)}
    drawn = ax.imshow(
        (image if image.numel() else torch.full((1, 1), torch.nan, device="cpu")).numpy(),
        extent=(-0.5, max(n, 1) - 0.5, max(m, 1) - 0.5, -0.5),
        origin="upper",
        aspect="equal" if max(m, n) <= 4 * min(m, n) else "auto",
        **style,
    )
    ax.set(xlabel="key", ylabel="query")
    ax.locator_params(integer=True, nbins=5)
    is_binned = image.shape != (m, n)
    if len(shown) and (values is not None or is_binned):
        label = "share filled" if values is None else "mean value" if is_binned else "value"
        ax.figure.colorbar(drawn, ax=ax, label=label)
    return ax


def _check_bins(name: str, bins: int) -> int:
    if not 1 <= check_count(name, bins) <= 4096:
        raise ValueError(f"{name} must be between 1 and 4096, got {bins}")
    return bins
