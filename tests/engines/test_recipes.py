"""Repeated calls of the fused engines, which run from recipes kept on the pattern. They must behave as first ones."""

import gc
import weakref

import pytest
import torch
from problems import BF16, EVERY_OPTION, F16, F32, LAYOUTS, SCORE_OPTIONS, Variant, laid_out, make_counts, make_problem
from torch.utils.checkpoint import checkpoint

from csr_attention import Pattern
from csr_attention.engines.fused import engine

pytestmark = pytest.mark.engines("gather", "tile", "auto")


class Case:
    def __init__(self, target, name="band", **sizes):
        self.target = target
        self.problem = make_problem(Variant(F16), make_counts(name, 150, 150), target.device, batch=2, heads=4, **sizes)
        arguments = self.problem.arguments
        self.operands = [arguments[name] for name in ("query", "key", "value")]
        self.raw = arguments["offset"], arguments["columns"]
        self.pattern = Pattern(*self.raw)

    def step(self, operands=None, grad_out=None, around=lambda attend, *args: attend(*args), **options):
        def attend(*leaves):
            return self.target.attend(*leaves, self.pattern, **options)

        leaves = [t.detach().requires_grad_() for t in operands or self.operands]
        out = around(attend, *leaves)
        grad_out = self.problem.grad_out.to(out.dtype) if grad_out is None else grad_out
        return out.detach(), *torch.autograd.grad(out, leaves, grad_out)

    def check(self, *args, **kwargs):
        used, self.pattern = self.pattern, Pattern(*self.raw)
        expected, self.pattern = self.step(*args, **kwargs), used
        for _ in range(2):
            torch.testing.assert_close(self.step(*args, **kwargs), expected, rtol=0, atol=0)


@pytest.mark.parametrize("raw", [False, True], ids=["pattern", "raw"])
@pytest.mark.parametrize("options", ["", SCORE_OPTIONS], ids=["plain", "options"])
def test_a_repeated_call_makes_no_recipe_and_agrees_with_float64(target, monkeypatch, raw, options):
    counts = make_counts("hubs", 150, 150)
    problem = make_problem(Variant(F16, options=options), counts, target.device, batch=2, heads=4, kv_heads=2)
    if not raw:
        problem = problem.having(offset=Pattern.from_dense(counts).to(target.device), columns=None)
    target.check(problem)
    monkeypatch.setattr(engine, "Job", None)
    target.check(problem)


@pytest.mark.engines("gather")
@pytest.mark.parametrize("variant", [Variant(F16), Variant(F32, options=EVERY_OPTION)], ids=str)
def test_new_patterns_of_other_sizes_share_recipes_and_agree_with_float64(target, monkeypatch, variant):
    def check(rows, keys):
        target.check(make_problem(variant, make_counts("hubs", rows, keys), target.device, batch=2, heads=4))

    check(150, 140)
    monkeypatch.setattr(engine, "Job", None)
    check(171, 133)
    check(137, 166)


@pytest.mark.engines("tile")
@pytest.mark.parametrize("name", ["causal", "ragged"])
def test_new_tile_plans_of_other_sizes_share_recipes_and_agree_with_float64(target, monkeypatch, name):
    def check(rows, keys):
        target.check(make_problem(Variant(F16), make_counts(name, rows, keys), target.device, batch=2, heads=2))

    check(370, 360)
    monkeypatch.setattr(engine, "Job", None)
    check(381, 375)


def test_one_pattern_serves_calls_that_differ(target):
    case = Case(target)
    query, key, value = case.operands
    case.check()
    case.check(scale=0.3)
    case.check([t.to(BF16) for t in case.operands])
    case.check([query, key[:1], value[:1]])
    case.check([query, key.repeat(1, 1, 2, 1), value.repeat(1, 1, 2, 1)])
    for layout in LAYOUTS:
        case.check([query, laid_out(key, layout), value])
        case.check(grad_out=laid_out(case.problem.grad_out, layout))
    case.check(grad_out=query.new_ones(()).expand_as(query))
    with torch.autocast("cuda", BF16):
        assert case.step()[0].dtype == BF16


def test_without_gradients(target):
    case = Case(target)
    expected = case.step()[0]
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            out = target.attend(*case.operands, case.pattern)
        assert not out.requires_grad and torch.equal(out, expected)


@pytest.mark.parametrize("layout", ["node-major", "misaligned"])
def test_saved_tensors_may_come_back_in_another_layout(target, layout):
    def moving(attend, *leaves):
        def unpack(tensor):
            return laid_out(tensor, layout) if tensor.itemsize == 2 else tensor

        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, unpack):
            return attend(*leaves)

    case = Case(target)
    expected = case.step()
    torch.testing.assert_close(case.step(around=moving), expected, rtol=0, atol=0)


def test_a_checkpoint_may_first_make_the_recipe_and_then_find_it(target):
    case = Case(target)
    leaves = [t.clone().requires_grad_() for t in case.operands]
    out = checkpoint(target.attend, *leaves, *case.raw, use_reentrant=False)
    found = torch.autograd.grad(out, leaves, case.problem.grad_out)
    torch.testing.assert_close(found, case.step()[1:], rtol=0, atol=0)


def test_it_keeps_neither_the_pattern_nor_the_operands_alive(target):
    case = Case(target)
    case.check()
    gc.disable()
    try:
        references = [weakref.ref(x) for x in (case.pattern, *case.operands)]
        del case
        assert [reference() for reference in references] == [None] * 4
    finally:
        gc.enable()
