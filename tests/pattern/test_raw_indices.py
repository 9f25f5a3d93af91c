"""Raw `offset, columns` are remembered between calls, but never past a change."""

import gc
import weakref

import pytest
import torch
from problems import Target
from worked import EVEN, expect, indices, operands, results

from csr_attention import Pattern
from csr_attention.pattern.cache import cached_pattern

COLUMN_EDITED = {"out": [3.5, 0, 3], "dq": [2.5, 0, 5 / 3], "dv": [5 / 6, 1 / 3, 5 / 6]}


def step(target, *pattern):
    inputs = operands(target)
    return results(target.attend(*inputs, *pattern, scale=1.0), inputs)


@pytest.mark.parametrize("inference", [False, True], ids=["ordinary", "inference-tensors"])
def test_an_edit_in_place_is_seen(target, inference):
    with torch.inference_mode(inference):
        offset, columns = indices(target)
    expect(step(target, offset, columns), **EVEN)
    with torch.inference_mode(inference):
        columns[1] = 2
    expect(step(target, offset, columns), **COLUMN_EDITED)
    with torch.inference_mode(inference):
        columns[1], offset[1] = 1, 1
    expect(step(target, offset, columns), out=[1, 2, 3], dv=[4 / 3, 4 / 3, 1 / 3])


def test_an_edit_that_breaks_the_pattern_is_refused(target):
    offset, columns = indices(target)
    step(target, offset, columns)
    columns[1] = 3
    with pytest.raises(ValueError, match="columns"):
        step(target, offset, columns)


def test_on_the_cpu_an_edit_behind_the_version_counter_is_seen():
    target = Target("cpu", "staged")
    offset, columns = indices(target)
    step(target, offset, columns)
    columns.numpy()[1] = 2
    expect(step(target, offset, columns), **COLUMN_EDITED)


def test_a_new_pattern_at_a_freed_address_gets_its_own_result(target):
    offset = indices(target)[0]
    for turn in range(10):
        columns = indices(target, columns=(0, 1 + turn % 2, 0, 1, 2))[1]
        expect(step(target, offset, columns), **(COLUMN_EDITED if turn % 2 else EVEN))
        del columns


def test_an_edit_between_forward_and_backward_leaves_the_forwards_gradients(target):
    inputs, (offset, columns) = operands(target), indices(target)
    out = target.attend(*inputs, offset, columns, scale=1.0)
    columns[1] = 2
    step(target, offset, columns)
    expect(results(out, inputs), **EVEN)


def test_a_mask_edited_between_forward_and_backward_raises_or_is_not_seen(target):
    inputs, mask = operands(target), torch.ones(1, 3, dtype=torch.bool, device=target.device)
    out = target.attend(*inputs, *indices(target), mask, scale=1.0)
    mask[0, 1] = False
    try:
        found = results(out, inputs)
    except RuntimeError as error:
        assert "inplace" in str(error)
    else:
        expect(found, **EVEN)


def test_a_pattern_ignores_edits_to_its_arguments_and_refuses_edits_to_itself(target):
    offset, columns = indices(target)
    pattern = Pattern(offset, columns)
    columns[1] = 2
    expect(step(target, pattern), **EVEN)
    pattern.columns[0, 0, 1] = 10**9
    with pytest.raises(ValueError, match="immutable"):
        step(target, pattern)


def test_the_cache_reuses_a_pattern_and_keeps_nothing_alive(target):
    offset, columns = indices(target)
    step(target, offset, columns)
    pattern = cached_pattern(offset, columns, 3)
    assert cached_pattern(offset[:], columns[:], 3) is pattern
    references = [weakref.ref(x) for x in (offset, columns, pattern)]
    del offset, columns, pattern
    gc.collect()
    assert [reference() for reference in references] == [None] * 3
