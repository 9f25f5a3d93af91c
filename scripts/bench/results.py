"""The results as JSON: a row for each contestant on each case."""

import json
import platform
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from .case import Setup

Results = dict[str, Any]

METHOD = "in a loop"
EARLIER_METHOD = "one at a time, from rest"
"""That of files which name none."""


def empty(setup: Setup) -> Results:
    name = torch.cuda.get_device_name() if setup.device == "cuda" else f"{platform.machine()} CPU"
    machine = {"name": name, "threads": torch.get_num_threads(), "torch": torch.__version__}
    return {"method": METHOD, "size": setup.size, "machine": machine, "problems": {}, "rows": []}


def save(results: Results, path: Path) -> None:
    unfinished = path.with_name(f"{path.name}.part")
    unfinished.write_text(json.dumps(results, indent=1) + "\n")
    unfinished.replace(path)


def load(path: Path) -> Results:
    try:
        results = json.loads(path.read_text())
    except ValueError:
        results = None
    if not (isinstance(results, dict) and results.get("machine") and {"size", "problems", "rows"} <= results.keys()):
        raise ValueError(f"{path} holds no results; make such a file with --json")
    return {"method": EARLIER_METHOD, **results}


def merge(runs: Sequence[Results]) -> Results:
    """Of several rows for one trial, a wrong one counts first, then the right one of median time, then the last."""
    check_comparable(runs)
    repeats = defaultdict(list)
    for run in runs:
        for row in run["rows"]:
            repeats[row["problem"], row["contestant"]].append(row)

    def chosen(rows: list[dict[str, Any]]) -> dict[str, Any]:
        wrong = [row for row in rows if row["status"] == "wrong"]
        timed = sorted((row for row in rows if "step_ms" in row), key=lambda row: row["step_ms"])
        return wrong[-1] if wrong else timed[(len(timed) - 1) // 2] if timed else rows[-1]

    problems = {name: facts for run in runs for name, facts in run["problems"].items()}
    return {**runs[0], "problems": problems, "rows": [chosen(rows) for rows in repeats.values()]}


def check_comparable(runs: Sequence[Results]) -> None:
    conditions = {f"{run['machine']['name']} at size {run['size']:g}, timed {run['method']}" for run in runs}
    if len(conditions) > 1:
        raise ValueError(f"these results do not belong together; report each apart: {'; '.join(sorted(conditions))}")
