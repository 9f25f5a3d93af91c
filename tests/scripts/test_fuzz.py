"""A quick slice of `scripts/fuzz.py`."""

import gc
import subprocess
import sys
from pathlib import Path
from types import FunctionType

import pytest
import torch
from fuzzing import check_case, soak_step
from problems import TARGETS

from csr_attention import Pattern

SCRIPT = Path(__file__).parents[2] / "scripts" / "fuzz.py"


def cases():
    for each in TARGETS:
        (target,) = each.values
        for seed in range(60):
            extra = [pytest.mark.exhaustive] if target.device == "cpu" and seed >= 35 else []
            yield pytest.param(target, seed, id=f"{each.id}-{seed}", marks=[*each.marks, *extra])


@pytest.mark.parametrize("target, seed", list(cases()))
def test_random_problem(target, seed):
    check_case(seed, target)


@pytest.mark.engines("staged", "chunked", "gather", "tile")
def test_new_patterns_and_closures_leave_nothing_behind(target):
    """`scripts/fuzz.py --soak` runs ten thousand such steps, and watches the process's memory."""

    def alive_after(steps):
        for step in steps:
            soak_step(target, step)
        gc.collect()
        objects = gc.get_objects()
        tensors, patterns = (sum(type(each) is kind for each in objects) for kind in (torch.Tensor, Pattern))
        closures = [f for f in objects if type(f) is FunctionType and f.__qualname__.startswith("soak_step.")]
        return tensors, patterns, len(closures)

    before = alive_after(range(8))
    tensors, patterns, closures = alive_after(range(8, 200))
    assert tensors <= before[0] + 8  # the workspace may have grown
    assert patterns <= before[1] and closures == 0


@pytest.mark.parametrize(
    "options, report", [("--seeds 0 3", "9 of 9 cases ran"), ("--soak 50", "over 50 steps")], ids=["fuzz", "soak"]
)
def test_script(options, report):
    run = subprocess.run([sys.executable, SCRIPT, "--device", "cpu", *options.split()], capture_output=True, text=True)
    assert run.returncode == 0 and report in run.stdout, run.stdout + run.stderr
