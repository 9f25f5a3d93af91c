"""The results as lines of progress and as Markdown tables."""

import json
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .peers import SPECIALISTS
from .trial import ENGINES, Row

Results = dict[str, Any]

CONDITIONS = ("sustained", "threaded")
"""The other ways in which a step is timed on a GPU: see trial.py."""


class Standing(NamedTuple):
    """The rows that matter on one problem. Only right results count."""

    name: str
    facts: dict[str, Any]
    ours: Row  # "auto" if it was run, else the fastest engine
    peer: Row | None  # the one with the fastest step
    specialist: Row | None
    speedups_when: dict[str, float]  # under those of CONDITIONS that were timed

    @property
    def speedup(self) -> float | None:
        return self.peer["step_ms"] / self.ours["step_ms"] if self.peer else None


def load(path: Path) -> Results:
    try:
        results = json.loads(path.read_text())
    except ValueError:
        results = None
    if not (isinstance(results, dict) and results.get("machine") and {"problems", "rows"} <= results.keys()):
        raise ValueError(f"{path} holds no results; make such a file with --json")
    return results


def standings(results: Results) -> list[Standing]:
    has_auto = any(row["contestant"] == "auto" for row in results["rows"])
    found = []
    for name, facts in results["problems"].items():
        rows = [row for row in results["rows"] if row["problem"] == name and row["status"] == "ok" and "step_ms" in row]
        rows.sort(key=lambda row: row["step_ms"])
        ours = next((row for row in rows if row["contestant"] in (("auto",) if has_auto else ENGINES)), None)
        peer = next((row for row in rows if row["contestant"] not in ENGINES + SPECIALISTS), None)
        specialist = next((row for row in rows if row["contestant"] in SPECIALISTS), None)
        if ours:
            found.append(Standing(Path(name).name, facts, ours, peer, specialist, _speedups_when(ours, rows)))
    return found


def _speedups_when(ours: Row, rows: list[Row]) -> dict[str, float]:
    peers, found = [row for row in rows if row["contestant"] not in ENGINES + SPECIALISTS], {}
    for condition in CONDITIONS:
        key = f"{condition}_step_ms"
        if key in ours and (times := [row[key] for row in peers if key in row]):
            found[condition] = min(times) / ours[key]
    return found


def progress(row: Row, seconds: float) -> str:
    figures = [f"{key} {number(row[f'{key}_ms'])}" for key in ("forward", "step", "never_seen") if f"{key}_ms" in row]
    if "errors" in row:
        figures.append(f"error {max(row['errors'].values()):.0e}")
    if row["status"] != "ok":
        figures.append(_trouble(row) if row["status"] != "not applicable" else row["status"])
    return f"{Path(row['problem']).name:<12} {_label(row):<14} {'  '.join(figures)}  ({seconds:.1f} s)"


def markdown(results: Results) -> str:
    machine = results["machine"]
    heading = (
        f"{machine['name']}, {machine['threads']} threads, torch {machine['torch']}: a copy moves "
        f"{machine['copy_gb_per_s']:,.0f} GB/s and a matrix product runs at {number(machine['matmul_tflop_per_s'])} "
        "TFLOP/s. Times are median milliseconds; a step is forward plus backward."
    )
    troubles = [
        f"- {row['contestant']} on {row['problem']}: {_trouble(row)}"
        for row in results["rows"]
        if row["status"] in ("wrong", "failed")
    ]
    parts = (heading, _all_times(results), _engine_details(results), _summary(results), "\n".join(troubles))
    return "\n\n".join(part for part in parts if part)


def number(value: float) -> str:
    """Three significant digits, without an exponent."""
    return f"{value:,.{sum(value < limit for limit in (99.95, 9.995, 0.9995))}f}"


def _summary(results: Results) -> str:
    found = [standing for standing in standings(results) if standing.peer]
    if not found:
        return ""
    header = ["Workload", "Engine", "Step", "Fastest peer", "Its step", "Speed-up", *map(str.title, CONDITIONS)]
    lines = [
        [s.name, s.ours["engine"], number(s.ours["step_ms"]), s.peer["contestant"], number(s.peer["step_ms"])]
        + [f"{speedup:.2f}×" if speedup else "" for speedup in (s.speedup, *map(s.speedups_when.get, CONDITIONS))]
        + [number(s.specialist["step_ms"]) if s.specialist else ""]
        for s in found
        if s.peer
    ]
    mean = statistics.geometric_mean([s.speedup for s in found if s.speedup])
    others = {when: [s.speedups_when[when] for s in found if when in s.speedups_when] for when in CONDITIONS}
    also = "".join(f", {statistics.geometric_mean(ratios):.2f}× {when}" for when, ratios in others.items() if ratios)
    verdict = f"Geometric mean speed-up over the fastest peer on these {len(found)}: {mean:.2f}×{also}."
    return "\n\n".join([table([*header, "Specialist's step"], lines), verdict])


def _all_times(results: Results) -> str:
    rows = {(r["problem"], r["contestant"]): r for r in results["rows"] if r["status"] != "not applicable"}
    problems, contestants = (list(dict.fromkeys(key[i] for key in rows)) for i in (0, 1))

    def cell(row: Row | None) -> str:
        if row is None:
            return "n/a"
        if row["status"] != "ok" or "step_ms" not in row:
            return row["status"]
        return f"{number(row['forward_ms'])} / {number(row['step_ms'])}"

    lines = [[Path(name).name, *(cell(rows.get((name, c))) for c in contestants)] for name in problems]
    return table(["Forward / step", *contestants], lines)


def _engine_details(results: Results) -> str:
    header = ["Workload", "Engine", "Step", "Floor", "× floor", "Never seen", "× step", "Peak MiB", "× budget"]
    lines = []
    for row in (row for row in results["rows"] if "peak_bytes" in row):
        facts, step, never_seen = results["problems"][row["problem"]], row["step_ms"], row.get("never_seen_ms")
        floor = facts["step_floor"]
        lines.append(
            [Path(row["problem"]).name, _label(row), number(step)]
            + [f"{number(floor['ms'])} ({floor['bound']})", f"{step / floor['ms']:.1f}"]
            + ([number(never_seen), f"{never_seen / step:.2f}"] if never_seen else ["", ""])
            + [number(row["peak_bytes"] / 2**20), f"{row['peak_bytes'] / facts['budget_bytes']:.2f}"]
            + [f"{row['pattern_bytes'] / facts['csr_bytes']:.2f}"]
        )
    return table([*header, "Pattern × CSR"], lines)


def _label(row: Row) -> str:
    return f"auto: {row['engine']}" if row["contestant"] == "auto" and "engine" in row else row["contestant"]


def _trouble(row: Row) -> str:
    if row["status"] == "wrong":
        return "WRONG, with errors " + ", ".join(f"{name} {error:.0e}" for name, error in row["errors"].items())
    return f"FAILED: {row['note']}"


def table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    if not lines:
        return ""
    widths = [max(map(len, column)) for column in zip(header, *lines)]
    rule = ["-" * width for width in widths]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in (header, rule, *lines))
