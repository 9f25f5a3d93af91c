"""The results as lines of progress and as Markdown tables."""

import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from .ours import ENGINES, OURS
from .peers import PEERS
from .results import Results
from .trial import Row


class Standing(NamedTuple):
    """The rows that matter on one case. Only right results count."""

    name: str
    ours: Row  # "auto" if it was run, else the fastest engine
    yardstick: Row | None
    specialist: Row | None  # the fastest
    fastest: Row | None  # of all peers

    def speedup(self, other: Row) -> float:
        return other["step_ms"] / self.ours["step_ms"]


def groups(results: Results) -> dict[str, list[str]]:
    """The cases of each group, under its title."""
    found: dict[str, list[str]] = {}
    for name in dict.fromkeys(row["problem"] for row in results["rows"]):
        group = results["problems"].get(name, {}).get("group", "workloads")
        found.setdefault("CPU" if group == "cpu" else group.capitalize(), []).append(name)
    return found


def standings(results: Results, names: Iterable[str]) -> list[Standing]:
    specialists = {name for name, peer in PEERS.items() if peer.is_specialist}
    found = []
    for name in names:
        rows = {row["contestant"]: row for row in results["rows"] if row["problem"] == name}
        fixed = results["problems"].get(name, {}).get("yardstick")
        yardsticks = {fixed} if fixed else PEERS.keys() - specialists
        if ours := _fastest(rows, ["auto"] if "auto" in rows else ENGINES):
            peers = _fastest(rows, yardsticks), _fastest(rows, specialists - yardsticks), _fastest(rows, PEERS)
            found.append(Standing(Path(name).name, ours, *peers))
    return found


def progress(row: Row, seconds: float) -> str:
    if row["status"] == "ok":
        text = f"{number(row['step_ms'])} ms, {_mebibytes(row)} MiB, error {max(row['errors'].values()):.0e}"
    else:
        text = _trouble(row)
    return f"{Path(row['problem']).name:<19}{row['contestant']:<15}{text}  ({seconds:.1f} s)"


def markdown(results: Results) -> str:
    machine = results["machine"]
    parts = [
        f"{machine['name']}, {machine['threads']} threads, torch {machine['torch']}. "
        f"Times are milliseconds a step, timed {results['method']}."
    ]
    for group, names in groups(results).items():
        found = standings(results, names)
        parts += [f"### {group}", _summary(found), _means(found), _all_times(results, names)]
    troubled = (row for row in results["rows"] if row["status"] in ("wrong", "failed", "missing"))
    parts.append("\n".join(f"- {row['contestant']} on {row['problem']}: {_trouble(row)}" for row in troubled))
    return "\n\n".join(part for part in parts if part)


def comparison(results: Results, baseline: Results) -> str:
    """Our steps beside those of another version, the most slowed first."""
    before = {(row["problem"], row["contestant"]): row for row in baseline["rows"] if row["status"] == "ok"}
    pairs = [
        (row["step_ms"] / old["step_ms"] - 1, row, old)
        for row in results["rows"]
        if row["contestant"] in OURS
        and row["status"] == "ok"
        and (old := before.get((row["problem"], row["contestant"])))
    ]
    lines = [
        [Path(row["problem"]).name, row["contestant"], number(row["step_ms"]), number(old["step_ms"])]
        + [f"{change:+.1%}", _mebibytes(row), _mebibytes(old)]
        for change, row, old in sorted(pairs, key=lambda pair: -pair[0])
    ]
    return table(["Case", "Ours", "Step", "Baseline's step", "Change", "Peak MiB", "Baseline's peak"], lines)


def number(value: float) -> str:
    """Three significant digits, without an exponent."""
    return f"{value:,.{sum(value < limit for limit in (99.95, 9.995, 0.9995))}f}"


def table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    """Without its empty columns, and with those of figures aligned right."""
    columns = [
        [title, "--:" if any(cell.lstrip("+-")[:1].isdigit() for cell in cells) else "---", *cells]
        for title, *cells in zip(header, *lines)
        if any(cells)
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns))


def _fastest(rows: dict[str, Row], names: Iterable[str]) -> Row | None:
    right = (rows[name] for name in names if name in rows and rows[name]["status"] == "ok")
    return min(right, key=lambda row: row["step_ms"], default=None)


def _summary(found: list[Standing]) -> str:
    def beside(s: Standing, peer: Row | None) -> list[str]:
        return [peer["contestant"], number(peer["step_ms"]), f"{s.speedup(peer):.2f}×"] if peer else ["", "", ""]

    lines = [
        [s.name, s.ours.get("engine") or "", number(s.ours["step_ms"]), *beside(s, s.yardstick)]
        + [*beside(s, s.specialist), _mebibytes(s.ours), _mebibytes(s.yardstick), _mebibytes(s.ours, "pattern_bytes")]
        for s in found
    ]
    peers = ["Yardstick", "Its step", "Speed-up", "Specialist", "Its step", "Speed-up"]
    return table(["Case", "Engine", "Step", *peers, "Peak MiB", "Yardstick's peak", "Pattern MiB"], lines)


def _means(found: list[Standing]) -> str:
    ratios = [(s.speedup(s.yardstick), s.speedup(s.specialist or s.yardstick)) for s in found if s.yardstick]
    if not ratios:
        return ""
    mean, least = statistics.geometric_mean(r[0] for r in ratios), statistics.geometric_mean(map(min, ratios))
    also = f", or {least:.2f}× where a faster specialist takes the yardstick's place" if least < mean else ""
    return f"Geometric mean speed-up on these {len(ratios)}: {mean:.2f}×{also}."


def _all_times(results: Results, names: list[str]) -> str:
    def cell(row: Row) -> str:
        if row["status"] == "wrong":
            return f"{number(row['step_ms'])} (wrong)"
        return number(row["step_ms"]) if row["status"] == "ok" else "failed" if row["status"] == "failed" else ""

    cells = {(row["problem"], row["contestant"]): cell(row) for row in results["rows"]}
    contestants = [*OURS, *PEERS]
    lines = [[Path(name).name, *(cells.get((name, c), "") for c in contestants)] for name in names]
    return table(["Every step", *contestants], lines)


def _mebibytes(row: Row | None, field: str = "peak_bytes") -> str:
    return number(row[field] / 2**20) if row and row.get(field) is not None else ""


def _trouble(row: Row) -> str:
    if row["status"] == "wrong":
        name, error = max(row["errors"].items(), key=lambda item: item[1])
        return f"WRONG by {error:.1e} in {name}"
    return f"{'FAILED' if row['status'] == 'failed' else 'skipped'}: {row['note']}"
