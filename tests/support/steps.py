"""A training step on a `Problem`."""

import contextlib
import warnings
from unittest import mock

import torch

from csr_attention import Pattern
from csr_attention.engines.fused.tile.plan import Plan


def planned(problem):
    arguments = problem.arguments
    pattern = Pattern(arguments["offset"], arguments["columns"], arguments["key"].shape[2])
    return problem.having(offset=pattern, columns=None)


def plans_in(pattern):
    """The tile plans that it keeps, some of them beside what was asked for."""
    values = [value[0] if isinstance(value, tuple) and value else value for value in pattern.store.values()]
    return [value for value in values if isinstance(value, Plan)]


def step(target, problem):
    """The output and gradients, without touching the random generator's seed."""
    names = [name for name in ("query", "key", "value", "bias") if name in problem.arguments]
    leaves = {name: problem.arguments[name].detach().requires_grad_() for name in names}
    out = target.attend(**problem.having(**leaves).arguments)
    return out.detach(), *torch.autograd.grad(out, list(leaves.values()), problem.grad_out)


@contextlib.contextmanager
def waits():
    """Gives a list that, after the block, says where the host waited for a GPU."""
    found, set_mode = [], torch.cuda.set_sync_debug_mode if torch.cuda.is_available() else lambda mode: None
    synchronize = torch.cuda.Event.synchronize  # of which the debug mode says nothing
    on_events = mock.patch.object(torch.cuda.Event, "synchronize", lambda e: synchronize(e) or found.append(repr(e)))
    with warnings.catch_warnings(record=True) as caught, on_events:
        warnings.simplefilter("always")
        set_mode("warn")
        try:
            yield found
        finally:
            set_mode("default")
    found += [f"{each.filename}:{each.lineno}" for each in caught if "called a synchronizing" in str(each.message)]
