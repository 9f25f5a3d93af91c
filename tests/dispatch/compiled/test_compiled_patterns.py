"""Compiled code takes any pattern, checks it when it runs, and keeps it no longer than it must."""

import gc
import weakref

import pytest
import torch
from compiling import (
    assert_same_step,
    auto,
    compile_whole,
    leaves_of,
    raw_or_planned,
)
from problems import BF16, make_counts
from worked import COLUMNS, EVEN, OFFSET, expect, indices, operands, results

from csr_attention import Pattern


@pytest.fixture
def checked_patterns(monkeypatch):
    """A weak reference to each pattern that gets checked from here on."""
    references, check = [], Pattern._check_and_own

    def counting(self, *args):
        references.append(weakref.ref(self))
        check(self, *args)

    monkeypatch.setattr(Pattern, "_check_and_own", counting)
    return references


@auto
@raw_or_planned
def test_new_patterns_neither_recompile_nor_are_baked_in(target, is_planned):
    compiled = compile_whole(lambda *args: target.attend(*args, scale=1.0), dynamic=True)

    def pattern(offset, columns):
        return [Pattern(offset, columns)] if is_planned else [offset, columns]

    inputs = operands(target)
    expect(results(compiled(*inputs, *pattern(*indices(target))), inputs), **EVEN)
    for offset, columns, out in [(OFFSET, (0, 2, 0, 1, 2), [3.5, 0, 3]), ((0, 1, 2, 3), (2, 0, 1), [6, 1, 2])]:
        expect(results(compiled(*inputs, *pattern(*indices(target, offset, columns))), inputs), out=out)
    for size in range(40, 240, 40):
        problem = target.problem(make_counts("ragged", size, size))
        csr = pattern(problem.arguments["offset"][0, 0].clone(), problem.arguments["columns"][0, 0].clone())
        assert_same_step(compiled, lambda *args: target.attend(*args, scale=1.0), leaves_of(problem), *csr)


@auto
def test_a_pattern_passed_in_keeps_its_plans(target, checked_patterns):
    pattern, inputs = Pattern(*indices(target)), operands(target)
    bare = pattern.nbytes
    expect(results(compile_whole(target.attend)(*inputs, pattern, scale=1.0), inputs), **EVEN)
    assert len(checked_patterns) == 1 and pattern.nbytes > bare


@auto
def test_raw_indices_are_checked_once_a_step_and_then_let_go(target, checked_patterns):
    def layers(query, key, value, offset, columns):
        return target.attend(target.attend(query, key, value, offset, columns), key, value, offset, columns)

    compiled, inputs, csr = compile_whole(layers), operands(target), indices(target)
    for step in range(1, 3):
        results(compiled(*inputs, *csr), inputs)
        gc.collect()
        assert [reference() for reference in checked_patterns] == [None] * step


@auto
def test_the_backward_survives_its_pattern_and_copied_saved_tensors(target):
    inputs = operands(target, [8], [16, 15.25], [100, 101], dtype=BF16)
    csr = indices(target, (0, 2), (0, 1))
    expected = results(target.attend(*inputs, *csr, scale=1.0), inputs)
    compiled = compile_whole(lambda *args: target.attend(*args, scale=1.0))
    for make in (lambda: csr, lambda: [Pattern(*csr, 2)]):
        torch.testing.assert_close(results(compiled(*inputs, *make()), inputs), expected)
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda copy: copy):
            out = compiled(*inputs, *make())
        torch.testing.assert_close(results(out, inputs), expected)


@auto
def test_a_pattern_made_in_compiled_code_is_checked_when_it_runs(target):
    def layer(query, key, value, offset, columns):
        pattern = Pattern(offset, columns)
        return target.attend(query, key, value, pattern, scale=1.0), pattern

    compiled, inputs = compile_whole(layer), operands(target)
    with pytest.raises(ValueError, match=r"columns\[0, 0, 4\] is 3"):
        compiled(*inputs, *indices(target, columns=(0, 1, 0, 1, 3)))
    out, pattern = compiled(*inputs, *indices(target))
    expect(results(out, inputs), **EVEN)
    expect(results(target.attend(*inputs, pattern, scale=1.0), inputs), **EVEN)
    assert pattern.equal(Pattern(*indices(target)))


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_entries_of_a_pattern_made_in_compiled_code_are_checked_before_they_index(backend):
    def look_up(table, offset, columns):
        pattern = Pattern(offset, columns)
        return pattern.gather(table), pattern.rows

    compiled, table = compile_whole(look_up, backend), torch.arange(12.0).view(3, 4)
    picked, rows = compiled(table, torch.tensor(OFFSET), torch.tensor(COLUMNS))
    assert picked.tolist() == [[[0, 1, 8, 9, 10]]] and rows.tolist() == [[[0, 0, 2, 2, 2]]]
    for offset, columns, message in [
        ((0, 2, 1, 5), COLUMNS, r"offset\[0, 0, 2\] is 1"),
        ((0, 2, 2, 1 << 30), COLUMNS, "past the end of columns"),
        (OFFSET, (0, -1, 0, 1, 2), r"columns\[0, 0, 1\] is -1"),
        (OFFSET, (0, 1, 0, 1, 3), r"columns\[0, 0, 4\] is 3"),
    ]:
        with pytest.raises(ValueError, match=message):
            compiled(table, torch.tensor(offset), torch.tensor(columns))
