"""A quick slice of `scripts/fuzz.py`."""

import subprocess
import sys
from pathlib import Path

import pytest
from problems import random_problem

SCRIPT = Path(__file__).parents[2] / "scripts" / "fuzz.py"


@pytest.mark.parametrize("seed", range(60))
def test_random_problem(target, seed):
    problem, description = random_problem(seed, target)
    print(description)
    target.check_repeated(problem, few_elements=True)


@pytest.mark.parametrize(
    "options, report", [("--seeds 0 3", "9 of 9 cases ran"), ("--soak 200", "over 200 steps")], ids=["fuzz", "soak"]
)
def test_script(options, report):
    run = subprocess.run([sys.executable, SCRIPT, "--device", "cpu", *options.split()], capture_output=True, text=True)
    assert run.returncode == 0 and report in run.stdout, run.stdout + run.stderr
