"""A quick slice of `scripts/fuzz.py`."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fuzzing import check_case, soak_step
from problems import TARGETS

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
def test_new_patterns_and_closures_leave_no_tensor_behind(target):
    def tensors():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    def run(steps):
        for step in steps:
            soak_step(target, step)
        return tensors()

    before = run(range(8))
    assert run(range(8, 48)) <= before + 8  # the workspace may have grown


@pytest.mark.parametrize(
    "options, report", [("--seeds 0 3", "9 of 9 cases ran"), ("--soak 50", "over 50 steps")], ids=["fuzz", "soak"]
)
def test_script(options, report):
    run = subprocess.run([sys.executable, SCRIPT, "--device", "cpu", *options.split()], capture_output=True, text=True)
    assert run.returncode == 0 and report in run.stdout, run.stdout + run.stderr
