"""`attention_weights` and `merge_attention`."""

import pytest
import torch
from closures import with_words
from problems import BF16, F32, F64, Variant, make_counts, make_problem, to_csr
from reference import assert_agrees, attention, leaves_of

from csr_attention import attention_weights, merge_attention, patterns


@pytest.mark.parametrize("options", ["", "masks bias edge_key"])
@pytest.mark.parametrize("name", ["ragged", "repeats"])
def test_weights_and_their_gradients(device, name, options):
    counts = make_counts(name, 20, 30, 2, 2)
    problem = make_problem(Variant(F64, 5, 5, options), counts, device, heads=4, kv_heads=1, shuffle=True, padding=-1)
    arguments = problem.arguments
    value = arguments.pop("value")
    leaves = [t.requires_grad_() for t in arguments.values() if torch.is_tensor(t) and t.is_floating_point()]
    found, expected = attention_weights(**arguments), attention(**arguments, value=value)[2]
    torch.testing.assert_close(found, expected)
    grad = torch.randn_like(found)
    torch.testing.assert_close(torch.autograd.grad(found, leaves, grad), torch.autograd.grad(expected, leaves, grad))


@pytest.mark.parametrize("sum_heads", [False, True])
@pytest.mark.parametrize("pattern_heads, kv_heads", [(1, 2), (2, 3), (3, 6), (6, 1)])
@pytest.mark.parametrize("words", ["hiding sinks", "ends gatv2 projected_key"])
def test_weights_with_functions_and_summed_over_heads(words, pattern_heads, kv_heads, sum_heads):
    counts = make_counts("ragged", 20, 30, 2, pattern_heads)
    problem = make_problem(Variant(F64, 5, 5, "masks bias edge_key"), counts, "cpu", heads=6, kv_heads=kv_heads)
    arguments = with_words(problem, words).arguments
    value = arguments.pop("value")
    leaves = [t.requires_grad_() for t in leaves_of(arguments).values()]
    found, expected = attention_weights(**arguments, sum_heads=sum_heads), attention(**arguments, value=value)[2]
    expected = expected.unflatten(1, (pattern_heads, -1)).sum(2) if sum_heads else expected
    torch.testing.assert_close(found, expected)
    grad = torch.randn_like(found)
    torch.testing.assert_close(torch.autograd.grad(found, leaves, grad), torch.autograd.grad(expected, leaves, grad))


def test_summed_weights_keep_nothing_for_each_head(device):
    query, key = (torch.randn(1, heads, 64, 4, device=device, requires_grad=True) for heads in (16, 1))
    pattern, saved = patterns.causal(64, device=device), {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        summed = attention_weights(query, key, pattern, sum_heads=True)
    assert sum(saved.values()) <= query.nbytes + key.nbytes + summed.nbytes
    expected = attention_weights(query, key, pattern).sum(1, keepdim=True)
    torch.testing.assert_close(
        *[(w, torch.autograd.grad(w.square().sum(), key)) for w in (summed, expected)], rtol=1e-4, atol=1e-3
    )


def test_weights_come_in_the_dtype_of_the_query(device):
    arguments = make_problem(Variant(BF16), make_counts("ragged", 20, 30), device).arguments
    exact = attention(**{name: t.double() if t.is_floating_point() else t for name, t in arguments.items()})[2]
    del arguments["value"]
    torch.testing.assert_close(attention_weights(**arguments), exact.to(BF16))


def test_merged_parts_equal_the_whole(target):
    counts = make_counts("ragged", 150, 150, 1, 2)
    share = torch.randint(3, counts.shape)
    parts = [[t.to(target.device) for t in to_csr(counts * (share == part))] for part in range(4)]

    def in_parts(query, key, value, offset, columns):
        return merge_attention(*zip(*(target.attend_with_lse(query, key, value, *part) for part in parts)))

    assert_agrees(in_parts, *target.problem(counts, batch=2))


def test_merging_differentiates_twice(device):
    outs = torch.randn(3, 1, 2, 4, 3, dtype=F64, device=device, requires_grad=True)
    lses = torch.randn(3, 1, 2, 4, dtype=F64, device=device, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda o, s: merge_attention(o.unbind(), s.unbind()), (outs, lses))


def test_empty_parts_add_nothing_and_get_zero_gradients(device):
    outs = torch.tensor([[torch.nan, torch.nan], [2, 0]], device=device).view(2, 1, 1, 2, 1).requires_grad_()
    lses = torch.tensor([[-torch.inf] * 2, [1e30, -torch.inf]], device=device).view(2, 1, 1, 2).requires_grad_()
    out, lse = merge_attention(outs.unbind(), lses.unbind())
    assert out.flatten().tolist() == [2, 0] and torch.equal(lse, lses[1])
    grad_outs, grad_lses = torch.autograd.grad((out, lse), (outs, lses), (torch.ones_like(out), torch.ones_like(lse)))
    assert grad_outs.flatten().tolist() == grad_lses.flatten().tolist() == [0, 0, 1, 0]


def test_parts_with_equal_huge_lses_share_the_gradient(device):
    outs = [torch.zeros(1, 1, 1, 1, device=device)] * 2
    lses = torch.full((2, 1, 1, 1), torch.finfo(F32).min, device=device, requires_grad=True)
    merge_attention(outs, lses.unbind())[1].sum().backward()
    assert lses.grad.flatten().tolist() == [0.5, 0.5]


def test_merging_refuses_parts_that_do_not_match():
    out, lse = torch.zeros(1, 2, 3, 4), torch.zeros(1, 2, 3)
    for outs, lses, message in [
        ([], [], "at least one"),
        ([out, out], [lse], "one tensor for each part"),
        ([out, out[:, :1]], [lse, lse], r"outs\[1\] must be"),
        ([out, out], [lse, lse[..., None]], r"lses\[1\] must be"),
        ([out, out.double()], [lse, lse], "dtypes must match"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            merge_attention(outs, lses)
