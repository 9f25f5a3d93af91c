"""Runs the trials in a child process, and starts another where a contestant takes that one down."""

import contextlib
import gc
import json
import multiprocessing
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from csr_attention import Pattern

from . import limits, report, trial
from .problem import NotApplicable, Problem
from .workloads import WORKLOADS, Layout

COMPILE_SECONDS = 150
COMPILE_ATTEMPTS = 4


@dataclass(frozen=True)
class Settings:
    problems: list[str]  # workload names and paths of pattern files
    contestants: list[str]
    device: str
    size: float
    seconds: float
    file_layout: Layout
    compile_workers: int
    path: Path

    def problem(self, name: str) -> Problem:
        if name in WORKLOADS:
            return Problem.from_workload(WORKLOADS[name].sized(self.device, self.size), self.device)
        pattern = Pattern.load(name)
        return Problem.from_pattern(pattern, replace(self.file_layout, batch=pattern.shape[0]), self.device)


def run(settings: Settings) -> report.Results:
    """The results, which are also in `settings.path` from the first row on."""
    _save({"size": settings.size, "machine": None, "problems": {}, "rows": []}, settings.path)
    if settings.compile_workers:
        _precompile(settings)
    rows_before = 0
    while True:
        succeeded = _in_child(_run_remaining, settings)
        results = json.loads(settings.path.read_text())
        if succeeded:
            return results
        if len(results["rows"]) == rows_before:
            raise ChildProcessError("the benchmark failed outside any contestant; see the error above")
        rows_before = len(results["rows"])


def _run_remaining(settings: Settings) -> None:
    if settings.compile_workers:
        _compile_in_this_process()
    results = json.loads(settings.path.read_text())
    results["machine"] = results["machine"] or limits.describe_machine(torch.device(settings.device))
    done = {(row["problem"], row["contestant"]) for row in results["rows"]}
    for name in settings.problems:
        problem = None
        for contestant in (c for c in settings.contestants if (name, c) not in done):
            began = time.perf_counter()
            row = {"problem": name, "contestant": contestant, "status": "failed", "note": "its process died"}
            results["rows"].append(row)
            _save(results, settings.path)
            try:
                if problem is None:
                    problem = settings.problem(name)
                    results["problems"][name] = limits.describe_problem(problem, results["machine"])
                trial.run(contestant, problem, row, settings.seconds)
                del row["note"]
            except NotApplicable as reason:
                row.update(status="not applicable", note=str(reason))
            except Exception as error:
                traceback.print_exc(limit=-6)
                row.update(status="failed", note=f"{type(error).__name__}: {error}".splitlines()[0][:200])
            _save(results, settings.path)
            print(report.progress(row, time.perf_counter() - began), file=sys.stderr, flush=True)
            if settings.device == "cuda" and row["status"] != "not applicable":
                gc.collect()
                torch.cuda.synchronize()  # raises after an illegal access, which only a new process gets over
                torch.cuda.empty_cache()


def _precompile(settings: Settings) -> None:
    """Compiles side by side what the trials would compile in turn. They compile whatever fails here."""
    began = time.perf_counter()
    groups = (["pyg-compiled"], ["flex"], ["auto", "gather", "tile"])
    jobs = [(name, _worth_compiling(settings, name, group)) for group in groups for name in settings.problems]
    jobs = [(name, contestants) for name, contestants in jobs if contestants]
    print(f"compiling in {len(jobs)} processes", file=sys.stderr, flush=True)
    with ThreadPoolExecutor(settings.compile_workers) as pool:
        finished = sum(pool.map(lambda job: _in_child(_compile, settings, *job, timeout=COMPILE_SECONDS), jobs))
    print(f"{finished} of them finished, in {time.perf_counter() - began:.0f} s", file=sys.stderr, flush=True)


def _worth_compiling(settings: Settings, name: str, contestants: list[str]) -> list[str]:
    is_graph = (WORKLOADS[name].layout if name in WORKLOADS else settings.file_layout).node_major
    return [c for c in contestants if c in settings.contestants and (is_graph or c != "pyg-compiled")]


def _compile(settings: Settings, name: str, contestants: list[str]) -> None:
    _compile_in_this_process()
    for attempt in range(COMPILE_ATTEMPTS):
        time.sleep(3 * attempt)  # the workers share the GPU's memory, but each needs much of it only briefly
        with contextlib.suppress(torch.OutOfMemoryError):
            problem = settings.problem(name)
            for contestant in contestants:
                with contextlib.suppress(NotApplicable):
                    trial.compile_only(contestant, problem)
            return
        gc.collect()
        torch.cuda.empty_cache()
    sys.exit(f"{name}: too little free memory to compile {', '.join(contestants)} ahead")


def _compile_in_this_process() -> None:
    """Otherwise Inductor starts a process for each core, which would crowd the other workers and disturb timing."""
    from torch._inductor import config

    config.compile_threads = 1


def _in_child(function: Callable[..., None], *arguments: Any, timeout: float | None = None) -> bool:
    """Whether `function(*arguments)` ended well in a process of its own."""
    child = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    child.start()
    try:
        child.join(timeout)
    finally:
        child.kill()
        child.join()
    return child.exitcode == 0


def _save(results: report.Results, path: Path) -> None:
    unfinished = path.with_name(f"{path.name}.part")
    unfinished.write_text(json.dumps(results, indent=1) + "\n")
    unfinished.replace(path)
