"""The custom operators pass torch's own checks of their schemas, fake kernels and gradients."""

import pytest
import torch
from compiling import auto, everything_else_arguments
from problems import SCORE_OPTIONS, make_counts
from torch.utils._python_dispatch import TorchDispatchMode
from worked import COLUMNS, OFFSET

from csr_attention import attention_weights, spmm


class OperatorCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "csr_attention":
            self.calls.append((function, args))
        return function(*args, **kwargs or {})


def check_operators(monkeypatch, step):
    """Runs `opcheck` on each operator that `step` reaches when it is taken for traced. Returns their names."""
    with monkeypatch.context() as patch, OperatorCalls() as recorder:
        for module in ("dispatch.attend", "dispatch.prepared", "call.checks", "dispatch.compiled.stages"):
            patch.setattr(f"csr_attention.{module}.is_traced", lambda _: True)
        step()
    for operator, args in recorder.calls:
        differentiable = "backward" not in operator.name()
        args = [
            x.detach().requires_grad_(x.requires_grad and differentiable) if torch.is_tensor(x) else x for x in args
        ]
        torch.library.opcheck(operator, args)
    return {operator.name().partition("::")[2] for operator, _ in recorder.calls}


@pytest.mark.parametrize("layout", ["contiguous", "node-major"])
def test_opcheck_of_attention(target, layout, monkeypatch):
    problem = target.problem(make_counts("ragged", 20, 30), SCORE_OPTIONS, batch=2, heads=4, kv_heads=2)
    names = check_operators(monkeypatch, lambda: target.run(problem.laid_out(lambda: layout)))
    assert names == {"attention", "attention_backward"}


@auto
def test_opcheck_of_the_other_operators(target, monkeypatch):
    (query, key, value, bias), pattern, mask = everything_else_arguments(target)

    def step():
        torch.ops.csr_attention.check_pattern(pattern.offset, pattern.columns, 30)
        weights = attention_weights(query, key, pattern, None, mask.float(), bias=bias)
        spmm(weights, pattern, value).sum().backward()

    assert check_operators(monkeypatch, step) == {"check_pattern", "screen_mask", "stage", "stage_backward"}


def test_opcheck_of_the_index_checks():
    indices = torch.tensor([[OFFSET]]), torch.tensor([[COLUMNS]], dtype=torch.int32)
    assert set(torch.library.opcheck(torch.ops.csr_attention.checked_indices, (*indices, 3)).values()) == {"SUCCESS"}
