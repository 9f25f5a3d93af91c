"""Values worked out by hand, each for a kind of fault that sparse and masked attention is prone to."""

from math import inf, nan

import pytest
import torch
from problems import BF16, F32, SCORE_OPTIONS, Variant, make_counts, make_problem, to_csr
from reference import attention
from worked import COLUMNS, EVEN, OFFSET, WEIGHTED, expect, indices, operands, results, solve

from csr_attention import Pattern

HIDING = ["key_padding_mask", "attn_mask", "bias"]


def hiding(target, how, keep):
    """The option that hides the keys of the worked example for which `keep` is 0."""
    keep = torch.tensor(keep, dtype=torch.bool, device=target.device)
    bias = torch.where(keep[list(COLUMNS)], 0, -inf)
    return {how: {"key_padding_mask": keep[None], "attn_mask": keep.repeat(3, 1), "bias": bias}[how]}


def test_worked_example(target):
    expect(solve(target), **EVEN)
    expect(solve(target, q=(1, 1, 1)), **WEIGHTED)


def test_example_from_paddles_documentation(target):
    x = torch.tensor([[[[0, 1], [2, 3], [0, 1], [2, 3]]]], dtype=target.dtype, device=target.device)
    offset, columns = indices(target, [[[0, 2, 4, 6, 8]]], [[[0, 1, 0, 1, 2, 3, 2, 3]]])
    key_padding_mask, attn_mask = x.new_tensor([[1, 1, 1, 0]]), x.new_ones(4, 4)
    attn_mask[0, 1] = 0
    x, scale = (x, None) if target.engine == "staged" else (torch.nn.functional.pad(x, (0, 30)), 2**-0.5)
    found = {
        "plain": target.attend(x, x, x, offset, columns, scale=scale)[0, 0, :, :2],
        "masked": target.attend(x, x, x, offset, columns, key_padding_mask, attn_mask, scale=scale)[0, 0, :, :2],
    }
    first, second = [1.60885942, 2.60885954], [1.99830270, 2.99830270]
    expect(found, plain=[first, second, first, second], masked=[[0, 1], second, [0, 1], [0, 1]])


def test_an_empty_row_gives_exact_zeros(target):
    found = solve(target, q=(1, 1, 1))
    assert found["out"][1] == 0 and found["dq"][1] == 0
    assert target.attend_with_lse(*operands(target), *indices(target))[1][0, 0, 1] == -inf


@pytest.mark.parametrize("how", HIDING)
def test_a_row_with_everything_hidden_gives_zeros(target, how):
    found = solve(target, **hiding(target, how, [0, 0, 1]))
    expect(found, out=[0, 0, 6], dq=[0, 0, 0], dk=[0, 0, 0], dv=[0, 0, 1])
    assert found["out"][0] == 0 and found["dq"][0] == 0


def test_an_unlisted_key_does_not_leak(target):
    found = solve(target, k=(1, 2, 3, nan), v=(1, 2, 6, inf))
    expect(found, out=EVEN["out"], dq=EVEN["dq"], dk=[0] * 4, dv=[*EVEN["dv"], 0])
    found = solve(target, k=(nan, 1, 2, 3), v=(inf, 1, 2, 6), columns=(1, 2, 1, 2, 3))
    expect(found, out=EVEN["out"], dq=EVEN["dq"], dk=[0] * 4, dv=[0, *EVEN["dv"]])


def test_nan_reaches_only_the_rows_that_list_it(target):
    expect(solve(target, k=(1, 2, nan), v=(1, 2, nan)), out=[1.5, 0, nan], dq=[1 / 4, 0, nan])


@pytest.mark.parametrize("how", HIDING)
def test_a_hidden_key_does_not_leak(target, how):
    found = solve(target, k=(1, 2, nan), v=(1, 2, nan), **hiding(target, how, [1, 1, 0]))
    expect(found, out=[1.5, 0, 1.5], dq=[1 / 4, 0, 1 / 4], dk=[0, 0, 0], dv=[1, 1, 0])


def test_a_future_key_does_not_leak(target):
    found = solve(target, k=(1, 2, nan), v=(1, 2, nan), is_causal=True, query_start=-1)
    expect(found, out=[0, 0, 1.5], dq=[0, 0, 1 / 4], dk=[0, 0, 0], dv=[0.5, 0.5, 0])


def test_the_query_of_an_empty_row_does_not_leak(target):
    expect(solve(target, q=(0, nan, 0)), **EVEN)


@pytest.mark.parametrize("options", ["", SCORE_OPTIONS], ids=["plain", "options"])
@pytest.mark.parametrize("poison", [nan, inf])
@pytest.mark.parametrize("name", ["query", "key", "value", "grad_out"])
def test_a_poisoned_row_reaches_only_its_neighbours(target, name, poison, options):
    """The same at a size with several tiles, grouped heads, and a row and a column long enough to be split."""
    counts = make_counts("thin", 1100, 1100) | make_counts("diagonal", 1100, 1100)
    counts[..., 900, :] = counts[..., :, 3] = 1
    counts[..., 900, 700] = 0
    problem = target.problem(counts, options, heads=2, kv_heads=1)
    clean = target.run(problem)
    (problem.grad_out if name == "grad_out" else problem.arguments[name])[:, :, 700, 5] = poison
    found = target.run(problem)

    listed = counts[0, 0].to(target.device) > 0
    rows = listed[:, 700] if name in ("key", "value") else torch.arange(1100, device=target.device) == 700
    keys = listed[rows].any(0)
    for result, touched in (("out", rows), ("lse", rows), ("dquery", rows), ("dkey", keys), ("dvalue", keys)):
        tolerance = max(4 * torch.finfo(target.dtype).eps, 1e-5)
        spared, expected = found[result][:, :, ~touched], clean[result][:, :, ~touched]
        torch.testing.assert_close(spared, expected, rtol=tolerance, atol=tolerance * 4)
    assert not all(found[result].isfinite().all() for result in ("out", "dquery", "dkey"))


@pytest.mark.parametrize("poison", [nan, inf])
def test_padded_keys_may_hold_anything(target, poison):
    problem = target.problem(make_counts("band", 300, 300), SCORE_OPTIONS, batch=2, heads=2)
    clean = target.run(problem)
    for name in ("key", "value"):
        problem.arguments[name].masked_fill_(~problem.arguments["key_padding_mask"][:, None, :, None], poison)
    tolerance = max(4 * torch.finfo(target.dtype).eps, 1e-5)
    torch.testing.assert_close(target.run(problem), clean, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("columns", [(0, 1, 1, 0, 1, 2), (1, 0, 1, 0, 1, 2)])
def test_a_repeated_column_counts_each_time(target, columns):
    if target.engine == "tile":
        with pytest.raises(ValueError, match="repeat"):
            solve(target, offset=(0, 3, 3, 6), columns=columns)
    else:
        found = solve(target, offset=(0, 3, 3, 6), columns=columns)
        expect(found, out=[5 / 3, 0, 3], dq=[2 / 9, 0, 5 / 3], dv=[2 / 3, 1, 1 / 3])


@pytest.mark.engines("auto")
def test_one_repeat_in_a_pattern_that_suits_tiles(target):
    counts = make_counts("band", 2000, 2000)
    counts[..., 1500, 1500] = 30
    target.check(make_problem(Variant(BF16, 64, 64), counts, target.device, heads=8, shuffle=True))


def test_the_order_within_a_row_does_not_matter(target):
    inputs, (offset, columns) = operands(target, q=(1, 1, 1)), indices(target, columns=(1, 0, 2, 0, 1))
    expect(results(target.attend(*inputs, offset, columns, scale=1.0), inputs), **WEIGHTED)
    assert columns.tolist() == [1, 0, 2, 0, 1]


@pytest.mark.parametrize("x", [0, -1, 2**31 - 1])
def test_slots_past_the_last_offset_are_not_entries(target, x):
    found = solve(
        target, [(0, 0, 0)] * 2, [(1, 2, 3)] * 2, [(1, 2, 6)] * 2,
        offset=[[OFFSET, (0, 1, 2, 3)]], columns=[[COLUMNS, (2, 0, 1, x, x)]],
    )  # fmt: skip
    expect(found, out=[EVEN["out"], [6, 1, 2]], dq=[EVEN["dq"], [0, 0, 0]], dv=[EVEN["dv"], [1, 1, 1]])


@pytest.mark.engines("staged", "chunked", "gather", "auto")
def test_values_in_padding_slots_and_hidden_entries_are_ignored(target):
    problem = target.problem(make_counts("ragged", 40, 40, 2, 2), "masks bias dropout edge_key edge_value", spare=3)
    clean, arguments = target.run(problem), problem.arguments
    pattern = Pattern(arguments["offset"], arguments["columns"])
    unused = ~pattern.gather(arguments["attn_mask"])
    for name in ("bias", "edge_key", "edge_value"):
        arguments[name][unused] = nan
        assert not clean[f"d{name}"][unused].any()
    torch.testing.assert_close(target.run(problem), clean)


def test_no_entry_is_lost_at_any_row_length(target):
    for m, out in enumerate([1, 1.5, 3, 5, 8], 1):
        expect(solve(target, k=[0] * 5, v=(1, 2, 6, 11, 20), offset=(0, 0, 0, m), columns=range(m)), out=[0, 0, out])
    lengths = torch.tensor([m + d for m in (4, 8, 16, 32, 64, 128, 256, 512, 1024) for d in (-1, 0, 1)])
    offset, columns = to_csr((torch.arange(1025) < lengths[:, None])[None, None])
    found = solve(target, [0] * len(lengths), [0] * 1025, range(1025), offset.tolist(), columns.tolist())
    expect(found, out=((lengths - 1) / 2).tolist())


@pytest.mark.parametrize("dim, out", [(3, [1.640457, 0, 3.963644]), (31, [1.544781, 0, 3.303077])])
def test_odd_head_dimensions_keep_their_own_scale(target, dim, out):
    q, k, v = torch.zeros(3, 1, 1, 3, dim, dtype=target.dtype, device=target.device)
    q[..., -1], k[..., -1], v[:] = 1, k.new_tensor([1, 2, 3]), v.new_tensor([[1], [2], [6]])
    expect({"out": target.attend(q, k, v, *indices(target))[0, 0].T}, out=[out] * dim)


@pytest.mark.engines("staged", "chunked", "gather", "auto")
def test_gradients_of_a_sharp_softmax_in_bfloat16(target):
    inputs = operands(target, [8], [16, 15.25], [100, 101], dtype=BF16)
    found = results(target.attend(*inputs, *indices(target, (0, 2), (0, 1)), scale=1.0), inputs)
    assert found["out"].tolist() == [100]
    assert found["dq"].tolist() == pytest.approx([-0.001850], abs=5e-4)
    assert found["dk"].tolist() == pytest.approx([-0.019732, 0.019732], abs=5e-4)
    assert found["dv"].tolist() == pytest.approx([0.997527, 0.002473], rel=2**-7)


def test_a_sharp_softmax_stays_within_twice_plain_pytorch(target):
    problem = make_problem(Variant(BF16), make_counts("band", 300, 300), target.device, heads=2)
    query, value = problem.arguments["query"], problem.arguments["value"]
    target.check(problem.having(query=query * 6, value=value + 20), amplification=6)


def test_a_strided_output_gradient(target):
    inputs = operands(target)
    out = target.attend(*inputs, *indices(target), scale=1.0)
    grad = out.new_tensor([1, nan, 2, nan, 3])[::2, None].expand_as(out)
    expect(results(out, inputs, grad), dq=[1 / 4, 0, 5], dv=[1.5, 1.5, 1])


def test_indices_expanded_over_heads(target):
    inputs = operands(target, [(1, 1, 1)] * 2, [(1, 2, 3)] * 2, [(1, 2, 6)] * 2)
    offset, columns = (t.repeat_interleave(2)[::2].expand(1, 2, -1) for t in indices(target))
    found = results(target.attend(*inputs, offset, columns, scale=1.0), inputs)
    expect(found, **{name: [values] * 2 for name, values in WEIGHTED.items()})


@pytest.mark.parametrize("beside_other_terms", [False, True])
def test_second_derivatives(target, beside_other_terms):
    inputs = operands(target)
    out = target.attend(*inputs, *indices(target), scale=1.0)
    (dq,) = torch.autograd.grad(out[..., 0].sum(), inputs[0], create_graph=True)
    found = results(dq[..., :1] + out[..., :1] if beside_other_terms else dq[..., :1], inputs)
    second = {"dq": [0, 0, 1 / 3], "dk": [-11 / 12, -1 / 12, 1], "dv": [-7 / 12, 1 / 4, 1 / 3]}
    expect(found, **{n: [a + b * beside_other_terms for a, b in zip(second[n], EVEN[n])] for n in second})


def test_second_derivatives_with_options_match_float64(target):
    def penalised(attend, dtype):
        names = ("query", "key", "value", "bias")
        leaves = {name: problem.arguments[name].to(dtype).requires_grad_() for name in names}
        torch.manual_seed(1)
        out = attend(**problem.having(**leaves).arguments)
        first = torch.autograd.grad(out.square().sum(), list(leaves.values()), create_graph=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first) / 100, list(leaves.values()))

    problem = target.problem(make_counts("ragged", 30, 40), SCORE_OPTIONS, batch=2, heads=2, kv_heads=1)
    exact = penalised(lambda **arguments: attention(**arguments)[0], torch.float64)
    for found, expected in zip(penalised(target.attend, target.dtype), exact):
        assert (found - expected).abs().max() <= (1e-4 if target.dtype == F32 else 1e-2) * expected.abs().max()


def test_every_run_gives_the_same_bits(target, deterministic):
    counts = torch.zeros(1, 1, 4096, 5, dtype=torch.int8)
    counts[..., :2] = 1
    problem = make_problem(Variant(target.dtype, 64, 64), counts, target.device)
    first = target.run(problem)
    for _ in range(20):
        torch.testing.assert_close(target.run(problem), first, rtol=0, atol=0)
    even = problem.having(query=problem.arguments["query"] * 0)._replace(grad_out=torch.ones_like(problem.grad_out))
    assert target.run(even)["dvalue"][0, 0].T.tolist() == [[2048, 2048, 0, 0, 0]] * 64


@pytest.mark.parametrize("name", ["hubs", "band"])
def test_grouped_heads_and_a_new_plan_give_the_same_bits(target, name, deterministic):
    problem = target.problem(make_counts(name, 600, 600), SCORE_OPTIONS, heads=4, kv_heads=1, shuffle=True)
    problem = problem.having(bias=problem.arguments["bias"][0, 0])
    first = target.run(problem)
    for _ in range(3):
        renewed = problem.having(columns=problem.arguments["columns"].clone())
        torch.testing.assert_close(target.run(renewed), first, rtol=0, atol=0)


@pytest.mark.engines("gather")
def test_gather_is_reproducible_by_default(target):
    problem = target.problem(make_counts("hubs", 1500, 1500), SCORE_OPTIONS, heads=8, kv_heads=1)
    first = target.run(problem)
    for _ in range(5):
        torch.testing.assert_close(target.run(problem), first, rtol=0, atol=0)
