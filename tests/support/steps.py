"""A training step on a `Problem`."""

import torch

from csr_attention import Pattern


def planned(problem):
    arguments = problem.arguments
    pattern = Pattern(arguments["offset"], arguments["columns"], arguments["key"].shape[2])
    return problem.having(offset=pattern, columns=None)


def step(target, problem):
    """The output and gradients, without touching the random generator's seed."""
    names = [name for name in ("query", "key", "value", "bias") if name in problem.arguments]
    leaves = {name: problem.arguments[name].detach().requires_grad_() for name in names}
    out = target.attend(**problem.having(**leaves).arguments)
    return out.detach(), *torch.autograd.grad(out, list(leaves.values()), problem.grad_out)
