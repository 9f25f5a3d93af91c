"""A picture of the speed-up on each case, with a panel for each group."""

from pathlib import Path
from typing import Any

from .report import Standing, groups, number, standings
from .results import Results


def draw(results: Results, path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("the chart needs matplotlib: pip install matplotlib") from error

    panels = {
        group: found
        for group, names in groups(results).items()
        if (found := [s for s in standings(results, names) if s.yardstick])
    }
    if not panels:
        raise ValueError("the chart needs a case on which both an engine and its yardstick ran")
    heights = [len(found) + 1 for found in panels.values()]
    figure = Figure(figsize=(8.5, 1.2 + 0.3 * sum(heights)), dpi=130, layout="constrained")
    column = figure.subplots(len(panels), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for axes, (group, found) in zip(column, panels.items()):
        _panel(axes, found)
        axes.set_title(f"{group}, {results['machine']['name']}", loc="left")
    least, most = column[-1].get_xlim()
    column[-1].set_xlim(least, most * (most / least) ** 0.5)  # room for the labels
    column[-1].xaxis.set_major_formatter("{x:g}×")
    column[-1].set_xlabel("Speed-up over the yardstick; a dot marks that over the fastest specialist")
    figure.savefig(path)


def _panel(axes: Any, found: list[Standing]) -> None:
    bars = sorted(((s.speedup(s.yardstick), s, s.yardstick) for s in found if s.yardstick), key=lambda bar: bar[0])
    axes.set_xscale("log", base=2)
    for place, (speedup, standing, peer) in enumerate(bars):
        axes.barh(place, speedup - 1, left=1, height=0.7, color="#6fa3d6" if speedup >= 1 else "#e08a2e")
        dots = [standing.speedup(standing.specialist)] if standing.specialist else []
        axes.plot(dots, [place] * len(dots), "o", color="black", markersize=4)
        text = f"{speedup:.2f}×   {number(standing.ours['step_ms'])} ms; {peer['contestant']} {number(peer['step_ms'])}"
        axes.annotate(text, (max(speedup, 1, *dots), place), (6, 0), textcoords="offset points", va="center", size=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(bars)), [standing.name for _, standing, _ in bars])
    axes.spines[["top", "right"]].set_visible(False)
