"""The smallest and largest sizes and values."""

import pytest
import torch
from problems import BF16, EVERY_OPTION, F32, SCORE_OPTIONS, Target, Variant, make_counts, make_problem

from csr_attention import Pattern, attention_weights


@pytest.mark.parametrize("optional", [False, True], ids=["plain", "options"])
@pytest.mark.parametrize("zero", ["batch", "heads", "rows", "keys", "entries"])
def test_a_size_of_zero(target, zero, optional):
    batch, heads, rows, keys = (0 if name == zero else 3 for name in ("batch", "heads", "rows", "keys"))
    entries = 0 if zero in ("rows", "keys", "entries") else rows
    like = {"dtype": target.dtype, "device": target.device, "requires_grad": True}
    inputs = [torch.randn(batch, heads, length, 32, **like) for length in (rows, keys, keys)]
    offset = torch.arange(rows + 1, device=target.device).clamp(max=entries)
    columns = torch.arange(entries, device=target.device)
    options = {}
    if optional:
        mask = torch.ones(batch, keys, dtype=torch.bool, device=target.device)
        options = {"key_padding_mask": mask, "bias": torch.randn(entries, **like), "dropout_p": 0.5}
    out, lse = target.attend_with_lse(*inputs, offset, columns, **options)
    assert out.shape == (batch, heads, rows, 32) and not out.any()
    assert lse.shape == (batch, heads, rows) and (lse == -torch.inf).all()
    inputs += [options["bias"]] if optional else []
    for tensor, gradient in zip(inputs, torch.autograd.grad(out.sum() + lse.exp().sum(), inputs)):
        assert gradient.shape == tensor.shape and not gradient.any()
    assert attention_weights(*inputs[:2], offset, columns).shape == (batch, heads, entries)


@pytest.mark.engines("staged", "chunked", "auto")
@pytest.mark.parametrize("dim, value_dim", [(0, 32), (32, 0), (0, 0), (1000, 700)])
def test_head_dimensions_beyond_the_fused_kernels(target, dim, value_dim):
    problem = make_problem(Variant(F32, dim, value_dim, EVERY_OPTION), make_counts("ragged", 9, 20), target.device)
    target.check(problem.having(scale=0.05))


def test_nothing_but_padding(target):
    target.check(target.problem(make_counts("empty", 70, 70), SCORE_OPTIONS, spare=9, padding=-1))


@pytest.mark.parametrize("batch, heads", [(70_000, 1), (1, 70_000)])
def test_more_batches_or_heads_than_a_grid_dimension_holds(target, batch, heads):
    problem = target.problem(make_counts("causal", 2, 2))
    many = {n: problem.arguments[n].repeat(batch, heads, 1, 1) for n in ("query", "key", "value")}
    large = problem.having(**many)._replace(grad_out=problem.grad_out.expand(batch, heads, -1, -1), grad_lse=None)
    one, found = target.run(problem._replace(grad_lse=None)), target.run(large)
    tolerance = max(4 * torch.finfo(target.dtype).eps, 1e-5)
    for name, tensor in found.items():
        torch.testing.assert_close(tensor, one[name].expand_as(tensor), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("scale", [0.0, -0.3, 1e-30, 2.0])
def test_any_scale(target, scale):
    problem = target.problem(make_counts("band", 150, 150), SCORE_OPTIONS, heads=2).having(scale=scale)
    problem.arguments["bias"][..., ::7] = -torch.inf
    if target.engine == "tile" and scale <= 0:
        with pytest.raises(ValueError, match="scale"):
            target.run(problem)
    else:
        target.check(problem, amplification=max(1, 5 * scale))


@pytest.mark.parametrize("sign", [1, -1])
def test_huge_scores(target, sign):
    """Scores of millions, of either sign and exact in float32. Each row's last key takes all of its weight."""
    problem = target.problem(make_counts("causal", 700, 700))._replace(grad_lse=None)
    query, key, value = (problem.arguments[name] for name in ("query", "key", "value"))
    query[:], key[:] = 0, 0
    query[..., 0], key[..., 0] = 4096, torch.arange(700, device=target.device) + sign * 1000
    found = target.run(problem.having(scale=1.0))
    torch.testing.assert_close(found["out"], value)
    torch.testing.assert_close(found["lse"], key[..., 0].float() * 4096)
    torch.testing.assert_close(found["dvalue"], problem.grad_out)
    assert found["dquery"].isfinite().all() and found["dkey"].isfinite().all()


@pytest.mark.parametrize("low", [-torch.inf, torch.finfo(F32).min, torch.finfo(BF16).min, -1e30])
def test_a_very_negative_bias(target, low):
    """A row in which every entry has the same finite bias is not hidden: its scores drown, and its weights are even."""
    problem = target.problem(make_counts("hubs", 700, 700), "bias", heads=2)
    rows = Pattern(problem.arguments["offset"], problem.arguments["columns"]).rows
    bias = problem.arguments["bias"].float()
    position = torch.arange(bias.shape[2], device=target.device)
    lowered = (rows % 5 == 0) | (position % 3 == 0) | (position < 600)
    target.check(problem.having(bias=bias.masked_fill(lowered, low)))


def test_a_very_positive_bias(target):
    problem = target.problem(make_counts("band", 150, 150), "bias", heads=2)
    bias = problem.arguments["bias"].float()
    bias[..., ::50] = torch.finfo(F32).max
    target.check(problem.having(bias=bias))


def test_sums_beyond_the_range_of_float16(target):
    problem = make_problem(Variant(torch.float16), make_counts("full", 70, 3000), target.device)
    value = torch.full_like(problem.arguments["value"], 60_000)
    torch.testing.assert_close(target.attend(**problem.having(value=value).arguments), value[:, :, :70])


def test_a_million_rows_cost_no_dense_memory(target):
    n, dim = 2**20, 32 if target.engine == "tile" else 1
    index = torch.arange(n, device=target.device)
    offset, columns = torch.arange(n + 1, device=target.device) * 2, torch.stack([index, (index + 1) % n], 1).flatten()
    zeros = torch.zeros(1, 1, n, dim, dtype=target.dtype, device=target.device, requires_grad=True)
    value = (zeros.detach() + index[:, None] % 2).requires_grad_()
    out = target.attend(zeros, zeros, value, offset, columns)
    out.sum().backward()
    assert (out == 0.5).all() and (value.grad == 1).all() and not zeros.grad.any()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"])
def test_addresses_past_two_to_the_31(device):
    """Every engine in one test, as each needs about 20 GiB."""
    if torch.cuda.mem_get_info()[0] < 28 * 2**30:
        pytest.skip("needs 28 GiB of free GPU memory")
    engines = ["staged", "gather", "auto"] + ["tile"] * (torch.cuda.get_device_capability() == (9, 0))
    last = 2**24
    query = torch.zeros(1, 1, 1, 128, dtype=BF16, device=device)
    key, value = (query.new_zeros(1, 1, last + 1, 128) for _ in range(2))
    value[0, 0, 0], value[0, 0, last] = 1, 3
    offset, columns = torch.tensor([0, 2], device=device), torch.tensor([0, last], device=device)
    for engine in engines:
        attend = Target(device, engine).attend
        leaf = value.detach().requires_grad_()
        out = attend(query, key, leaf, offset, columns)
        out.sum().backward()
        assert (out == 2).all(), engine
        assert (leaf.grad[0, 0, [0, last]] == 0.5).all() and float(leaf.grad.sum()) == 128, engine
        del leaf, out

        for dim in range(3):  # small views whose batch, head or row stride is 2**31
            far = value[0, 0, ::last].view([2 if d == dim else 1 for d in range(3)] + [128]).requires_grad_()
            diagonal = torch.arange(far.shape[2] + 1, device=device)
            out = attend(far, far, far, diagonal, diagonal[:-1])
            (gradient,) = torch.autograd.grad(out, far, far.detach())
            assert torch.equal(out, far) and torch.equal(gradient, far), (engine, dim)
    del key, value, far, out
    torch.cuda.empty_cache()
