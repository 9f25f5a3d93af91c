"""A picture of the speed-up over the fastest peer that ran, with a panel for each group of cases."""

from pathlib import Path
from typing import Any

from .report import Standing, groups, standings
from .results import Results

INK, FASTER, SLOWER = "#787878", "#3d8bd4", "#d9822b"
"""On a clear background, each shows against both white and black."""

STYLE: dict[Any, Any] = {
    **dict.fromkeys(["text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"], INK),
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    "font.size": 10,
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "svg.fonttype": "none",  # text stays text, which keeps the file small
    "svg.hashsalt": "",  # so that equal results give equal files
}
PANEL_INCHES, BAR_INCHES = 4.6, 0.23
LABEL_SHARE = 0.45
"""Of a panel's width, kept free for the words after its longest bar."""


def draw(results: Results, path: Path) -> None:
    try:
        import matplotlib
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("the chart needs matplotlib: pip install matplotlib") from error

    panels = {group: bars for group, names in groups(results).items() if (bars := _bars(standings(results, names)))}
    if not panels:
        raise ValueError("the chart needs a case on which both an engine and a peer ran")
    columns, counts = min(len(panels), 2), list(map(len, panels.values()))
    heights = [max(counts[first : first + columns]) for first in range(0, len(counts), columns)]
    speedups = [1.0, *(speedup for bars in panels.values() for speedup, _, _ in bars)]
    least, most = min(speedups) / 1.1, max(*speedups, 2)
    limits = least, least * (most / least) ** (1 / (1 - LABEL_SHARE))

    with matplotlib.rc_context(STYLE):
        size = PANEL_INCHES * max(columns, 1.5), BAR_INCHES * (sum(heights) + 2 * len(heights) + 2)
        figure = Figure(figsize=size, dpi=130, layout="constrained")
        grid = figure.add_gridspec(len(heights), columns, height_ratios=heights)
        for place, (group, bars) in enumerate(panels.items()):
            _panel(axes := figure.add_subplot(grid[place]), bars)
            axes.set(xlim=limits, ylim=(heights[place // columns] - 0.4, -0.6))
            axes.set_title(group, loc="left", weight="bold", size=11)
        figure.supxlabel(f"Speed-up over the fastest peer that ran, log scale. {results['machine']['name']}", size=10)
        figure.savefig(path, transparent=True, metadata={"Date": None} if path.suffix == ".svg" else None)


def _bars(found: list[Standing]) -> list[tuple[float, str, str]]:
    """The speed-up, the case and the peer, from the greatest down."""
    return sorted(((s.speedup(s.fastest), s.name, s.fastest["contestant"]) for s in found if s.fastest), reverse=True)


def _panel(axes: Any, bars: list[tuple[float, str, str]]) -> None:
    axes.set_xscale("log")
    for place, (speedup, _, peer) in enumerate(bars):
        axes.barh(place, speedup - 1, left=1, height=0.7, color=FASTER if speedup >= 1 else SLOWER)
        label = f"{speedup:.{1 if speedup >= 2 else 2}f}× {peer}"
        axes.annotate(label, (max(speedup, 1), place), (4, 0), textcoords="offset points", va="center")
    axes.vlines(1, -0.6, len(bars) - 0.4, color=INK, linewidth=0.8)
    axes.set_yticks(range(len(bars)), [name for _, name, _ in bars])
    axes.tick_params(length=0)
    axes.xaxis.set_visible(False)
