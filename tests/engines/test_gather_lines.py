"""The two ways in which `gather` cuts long lines: by a plan, and in a small pattern without one."""

import pytest
import torch
from problems import BF16, EVERY_OPTION, F32, Target, Variant, make_counts, make_problem

from csr_attention import Pattern
from csr_attention.engines.fused.gather import lines

pytestmark = pytest.mark.gpu

GATHER = Target("cuda", "gather")
KEYS = 1500


def of_lengths(lengths):
    """Those of its first rows, and of some keys. Lines between them are empty or short."""
    counts = torch.zeros(1, 1, KEYS, KEYS, dtype=torch.int8)
    for line, length in enumerate(lengths):
        counts[0, 0, line, torch.randperm(KEYS)[:length]] = 1
    return counts, counts.mT.contiguous()


AROUND_THE_LIMIT = [33, 0, 0, 32, 1, 33, 15, 47, 48, 49, 0, 64, 65, 3, KEYS, 31, 1100, 16, 33]


@pytest.mark.parametrize("side", [0, 1], ids=["rows", "keys"])
@pytest.mark.parametrize("spare", [0, 70])
@pytest.mark.parametrize("variant", [Variant(F32, options=EVERY_OPTION), Variant(BF16, 64, 64)], ids=str)
@pytest.mark.parametrize("most", [0, lines.UNPLANNED_SPLITS], ids=["planned", "unplanned"])
def test_long_lines_agree_with_float64(monkeypatch, most, variant, spare, side):
    monkeypatch.setattr(lines, "UNPLANNED_SPLITS", most)
    problem = make_problem(variant, of_lengths(AROUND_THE_LIMIT)[side], "cuda", batch=2, heads=2, spare=spare)
    pattern = Pattern(problem.arguments["offset"], problem.arguments["columns"])
    GATHER.check(problem.having(offset=pattern, columns=None))
    plan = (lines.keys_of(pattern, 4, with_order=False) if side else lines.rows_of(pattern, 4)).plan
    assert (plan.limit > 0) == (plan.cuts is None) == (most > 0)


def test_a_pattern_of_nothing_but_the_shortest_cut_lines_has_room_for_them():
    counts = of_lengths([33] * 300)[0]
    GATHER.check(make_problem(Variant(F32), counts, "cuda", heads=4))


def test_many_heads_get_a_plan_rather_than_room_for_any_splits():
    pattern = Pattern.from_dense(make_counts("hubs", 700, 700)).to("cuda")
    few, many = (lines.rows_of(pattern, batch_heads).plan for batch_heads in (1, 256))
    assert few.limit and not many.limit and many.most_splits < few.most_splits
