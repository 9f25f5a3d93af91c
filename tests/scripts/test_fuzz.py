"""A quick slice of `scripts/fuzz.py`."""

import subprocess
import sys
from pathlib import Path

import pytest
from problems import TARGETS, random_problem

SCRIPT = Path(__file__).parents[2] / "scripts" / "fuzz.py"


def cases():
    for each in TARGETS:
        (target,) = each.values
        for seed in range(60):
            extra = [pytest.mark.exhaustive] if target.device == "cpu" and seed >= 20 else []
            yield pytest.param(target, seed, id=f"{each.id}-{seed}", marks=[*each.marks, *extra])


@pytest.mark.parametrize("target, seed", list(cases()))
def test_random_problem(target, seed):
    problem, description = random_problem(seed, target)
    print(description)
    target.check_repeated(problem, few_elements=True)


@pytest.mark.parametrize(
    "options, report", [("--seeds 0 3", "9 of 9 cases ran"), ("--soak 50", "over 50 steps")], ids=["fuzz", "soak"]
)
def test_script(options, report):
    run = subprocess.run([sys.executable, SCRIPT, "--device", "cpu", *options.split()], capture_output=True, text=True)
    assert run.returncode == 0 and report in run.stdout, run.stdout + run.stderr
