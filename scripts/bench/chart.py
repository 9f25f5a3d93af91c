"""A picture of the speed-up on each workload."""

from pathlib import Path

from .report import Results, number, standings

ENGINE_COLOURS = {"tile": "#2a6fb0", "gather": "#e08a2e", "staged": "#5b9a68"}


def draw(results: Results, path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError("the chart needs matplotlib: pip install matplotlib") from error

    bars = sorted(((s.speedup, s, s.peer) for s in standings(results) if s.speedup and s.peer), key=lambda bar: bar[0])
    if not bars:
        raise ValueError("the chart needs a workload on which both an engine and a peer ran")
    figure = Figure(figsize=(8.5, 1.5 + 0.34 * len(bars)), dpi=130, layout="constrained")
    axes = figure.subplots()
    for place, (speedup, standing, peer) in enumerate(bars):
        engine = standing.ours["engine"]
        axes.barh(place, speedup, height=0.7, color=ENGINE_COLOURS.get(engine, "grey"), label=engine)
        text = f"{speedup:.1f}×   {number(standing.ours['step_ms'])} ms; {peer['contestant']} {number(peer['step_ms'])}"
        axes.annotate(text, (max(speedup, 1), place), (5, 0), textcoords="offset points", va="center", fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlim(0, max(bars[-1][0], 1) * 1.5)
    axes.set_yticks(range(len(bars)), [standing.name for _, standing, _ in bars])
    axes.set_xlabel("Speed-up over the fastest peer")
    axes.set_title(f"Forward plus backward, {results['machine']['name']}", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    legend = {label: handle for handle, label in zip(*axes.get_legend_handles_labels())}
    axes.legend(legend.values(), legend.keys(), title="Engine", loc="lower right", frameon=False)
    figure.savefig(path)
