"""Runs the trials in a child process, and starts another where a contestant takes that one down."""

import faulthandler
import gc
import multiprocessing
import os
import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

from . import report, results
from .case import NotApplicable, NotInstalled, Setup
from .cases import catalogue
from .ours import OURS
from .peers import PEERS
from .trial import Trials

COMPILE_ATTEMPTS = 5


@dataclass(frozen=True)
class Plan:
    setup: Setup
    contestants: dict[str, list[str]]  # of each case
    seconds: float
    timeout: float
    path: Path


def run(plan: Plan) -> results.Results:
    """The results, which are also in `plan.path` from the first row on."""
    found = results.empty(plan.setup)
    results.save(found, plan.path)
    while True:
        rows_before = len(found["rows"])
        succeeded = _in_child(_run_remaining, plan)
        found = results.load(plan.path)
        if succeeded:
            return found
        if len(found["rows"]) == rows_before:
            raise ChildProcessError("the benchmark failed outside any contestant; see the error above")


def _run_remaining(plan: Plan) -> None:
    found, entries = results.load(plan.path), catalogue(plan.setup)
    done = {(row["problem"], row["contestant"]) for row in found["rows"]}
    for name, contestants in plan.contestants.items():
        trials = Trials(entries[name], plan.setup)
        found["problems"][name] = {"group": entries[name].group, "yardstick": entries[name].yardstick}
        for contestant in (c for c in contestants if (name, c) not in done):
            began = time.perf_counter()
            row = {"problem": name, "contestant": contestant, "status": "failed", "note": "it crashed or timed out"}
            found["rows"].append(row)
            results.save(found, plan.path)
            if plan.timeout:
                faulthandler.dump_traceback_later(plan.timeout, exit=True)
            try:
                row.update(trials.run(contestant, plan.seconds), note="")
            except NotApplicable as reason:
                row.update(status="missing" if isinstance(reason, NotInstalled) else "not applicable", note=str(reason))
            except Exception as error:
                traceback.print_exc(limit=-6)
                row["note"] = _describe(error)
            results.save(found, plan.path)
            _say(report.progress(row, time.perf_counter() - began))
            _tidy(contestant, plan.setup.device)
    if plan.timeout:
        faulthandler.cancel_dump_traceback_later()


def precompile(plan: Plan, workers: int) -> None:
    """Fills the caches on disk side by side, the slowest compiles first. The trials compile whatever fails here."""
    began = time.perf_counter()
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each process starts another for every core
    tasks = [(name, c) for name, chosen in plan.contestants.items() for c in chosen if c in OURS or PEERS[c].compiles]
    tasks.sort(key=lambda task: -PEERS[task[1]].compiles if task[1] in PEERS else 0)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(_compile, plan, *task) for task in tasks]
        for (name, contestant), future in zip(tasks, futures):
            if failure := future.exception() or future.result():
                _say(f"{contestant} on {name} was not compiled ahead: {failure}")
    _say(f"compiled ahead in {time.perf_counter() - began:.0f} s")


def _compile(plan: Plan, name: str, contestant: str) -> str | None:
    """Returns what went wrong."""
    os.environ["FLA_CACHE_RESULTS"] = "0"  # or fla keeps the tuning that it found on a crowded GPU
    for attempt in range(COMPILE_ATTEMPTS):
        time.sleep(2 * attempt)  # the workers share the GPU's memory, but each needs much of it only briefly
        if plan.timeout:
            faulthandler.dump_traceback_later(2 * plan.timeout, exit=True)
        try:
            Trials(catalogue(plan.setup)[name], plan.setup).make(contestant).step()
            return None
        except NotApplicable:
            return None
        except Exception as error:
            if "out of memory" not in str(error):
                return _describe(error)
        finally:
            faulthandler.cancel_dump_traceback_later()
            _tidy(contestant, plan.setup.device)
    return "too little free memory"


def _tidy(contestant: str, device: str) -> None:
    if contestant in PEERS and PEERS[contestant].compiles:
        torch.compiler.reset()  # or it would stop compiling after eight shapes
    if device == "cuda":
        gc.collect()
        torch.cuda.synchronize()  # raises after an illegal access, which only a new process gets over
        torch.cuda.empty_cache()


def _in_child(function: Callable[[Plan], None], plan: Plan) -> bool:
    """Whether `function(plan)` ended well in a process of its own."""
    child = multiprocessing.get_context("spawn").Process(target=function, args=(plan,))
    child.start()
    try:
        child.join()
    finally:
        child.kill()
        child.join()
    return child.exitcode == 0


def _describe(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
