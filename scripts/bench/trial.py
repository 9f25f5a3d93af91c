"""The contestants on one case: each is checked, then timed."""

from functools import cached_property
from typing import Any

import torch

from . import measure
from .case import Case, Contestant, Entry, NotApplicable, Setup
from .ours import ENGINES, OURS
from .peers import PEERS
from .reference import Reference

PEER_TOLERANCE = 0.1
"""Some peers sum in bfloat16, so their check asks only whether they compute the same attention."""

Row = dict[str, Any]


class Trials:
    def __init__(self, entry: Entry, setup: Setup) -> None:
        self.entry, self.setup = entry, setup

    @cached_property
    def case(self) -> Case:
        torch.manual_seed(0)
        return self.entry.build(self.setup)

    @cached_property
    def reference(self) -> Reference:
        return Reference(self.case, self.case.formula)

    def make(self, name: str) -> Contestant:
        if name in PEERS and self.setup.device not in PEERS[name].devices:
            raise NotApplicable(f"it does not run on {self.setup.device}")
        case = self.case
        torch.set_float32_matmul_precision("high" if case.tf32 else "highest")
        try:
            return case.ours(name) if name in ENGINES else case.others[name]()
        except ValueError as refusal:
            if name not in ("gather", "tile"):  # the others serve every valid call
                raise
            raise NotApplicable(str(refusal)) from None

    def run(self, name: str, seconds: float) -> Row:
        """The peak counts the inputs, what the contestant keeps between steps, and the most that a step adds."""
        device, case = self.setup.device, self.case
        for tensor in case.inputs:
            tensor.grad = None
        with measure.memory(device) as preparing:
            contestant = self.make(name)
            contestant.step()

        reference = Reference(case, contestant.formula) if contestant.formula else self.reference
        errors = reference.errors(contestant.results(reference.grad_out()))
        tolerance = reference.tolerance if name in OURS else max(reference.tolerance, PEER_TOLERANCE)

        with measure.memory(device) as stepping:
            contestant.step()
        uncopied = sum(t.nbytes for t, own in zip(case.inputs, contestant.inputs) if t.data_ptr() == own.data_ptr())
        return {
            "status": "ok" if max(errors.values()) <= tolerance else "wrong",
            "engine": contestant.engine,
            "errors": errors,
            "tolerance": tolerance,
            "peak_bytes": uncopied + preparing.kept + stepping.peak,
            "pattern_bytes": contestant.pattern_bytes,
            "step_ms": measure.step_ms(contestant.step, device, seconds),
        }
