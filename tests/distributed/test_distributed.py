"""`csr_attention.distributed` on real processes. Functions that start with `_` run on every rank."""

import itertools
import math
import random
from unittest import mock

import pytest
import reference
import torch
import torch.distributed as dist
from problems import BF16, F16, F32, F64, Target, Variant, make_counts, make_problem, random_problem, to_csr
from sharding import assert_sharded_agrees, local_arguments, shard, share, summed
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from csr_attention import Pattern, distributed, patterns
from csr_attention.distributed import ShardedPattern, exchange

EVERYTHING = "masks bias edge_key edge_value"


def _agrees(name, rows, keys, variant, *, pattern_heads=(1, 1), device="cpu", engine="auto"):
    counts = make_counts(name, sum(rows), sum(keys), *pattern_heads)
    problem = make_problem(variant, counts, device, batch=2, heads=4, kv_heads=2, shuffle=True)
    assert_sharded_agrees(problem, rows, keys, engine)


SPLITS = {
    "one rank": ("thin", [40], [40]),
    "even": ("thin", [20, 20], [20, 20]),
    "uneven": ("ragged", [3, 30, 7], [3, 30, 7]),
    "keys cut elsewhere": ("repeats", [10, 25, 5], [22, 1, 30]),
    "every key fetched": ("full", [9, 4], [2, 7]),
    "empty shard": ("thin", [15, 0, 25], [15, 0, 25]),
    "all on one rank": ("thin", [0, 30], [0, 30]),
    "rows and keys on different ranks": ("thin", [30, 0, 0], [0, 11, 20]),
    "first rank fetches nothing": ("causal", [12, 9, 11], [12, 9, 11]),
    "nobody fetches": ("diagonal", [7, 9], [7, 9]),
    "no entries": ("empty", [7, 9], [5, 3]),
}


@pytest.mark.parametrize("split", SPLITS)
def test_outputs_and_gradients_match_dense_float64(groups, split):
    name, rows, keys = SPLITS[split]
    for options, pattern_heads in itertools.product(["", EVERYTHING], [(1, 1), (2, 2)]):
        groups[len(rows)].run(_agrees, name, rows, keys, Variant(F64, 5, 3, options), pattern_heads=pattern_heads)


@pytest.mark.parametrize("dtype", [F16, BF16, F32])
def test_lower_precision_is_as_good_as_plain_pytorch(groups, dtype):
    groups[3].run(_agrees, "band", [90, 60, 110], [90, 60, 110], Variant(dtype, options="masks bias"))


def _random_problem(seed):
    variants = [Variant(F64, 5, 3, options) for options in ("", "masks", "masks bias", EVERYTHING)]
    problem, description = random_problem(seed, Target("cpu", "staged"), variants)
    rng = random.Random(seed)

    def counts(name):
        total = problem.arguments[name].shape[2]
        cuts = sorted(rng.choice([0, total, *rng.choices(range(total), k=6)]) for _ in range(dist.get_world_size() - 1))
        return [stop - start for start, stop in itertools.pairwise([0, *cuts, total])]

    rows, keys = counts("query"), counts("key")
    try:
        assert_sharded_agrees(problem, rows, keys)
    except Exception as error:
        raise AssertionError(f"seed {seed}, rows {rows}, keys {keys}: {description}") from error


@pytest.mark.parametrize("size", [2, 3])
def test_random_problems_cut_at_random(groups, size):
    for seed in range(size * 100, size * 100 + 15):
        groups[size].run(_random_problem, seed)


def _causal(rows, keys, start):
    problem = make_problem(Variant(F64, 4, 4), make_counts("full", sum(rows), sum(keys)), "cpu", batch=2)
    assert_sharded_agrees(problem.having(is_causal=True, query_start=start), rows, keys)


def test_causality_goes_by_global_position(groups):
    groups[3].run(_causal, [4, 5, 3], [4, 5, 3], None)
    groups[3].run(_causal, [4, 5, 3], [1, 2, 9], None)
    for start in (0, -2, 7, 10**12, -(10**12), torch.tensor([9, -1])):
        groups[3].run(_causal, [2, 0, 4], [5, 6, 4], start)


def _hidden_nan(hide):
    """Key 2 is NaN, is listed by the other rank's row, and is hidden."""
    pattern = Pattern(torch.tensor([0, 3, 3, 5]), torch.tensor([0, 1, 2, 0, 1]))
    rows = share([2, 1])
    q, k, v = (
        torch.tensor(x, dtype=F64)[rows].view(1, 1, -1, 1).requires_grad_()
        for x in ([0, 0, 0], [1, 2, math.nan], [1, 2, math.nan])
    )
    options = {"key_padding_mask": k[:, 0, :, 0].isfinite()} if hide == "padding" else {"is_causal": True}
    start = {"query_start": 1} if hide == "causality" else {}
    out = distributed.sparse_attention(q, k, v, shard(pattern, [2, 1]), **options, **start)
    out.sum().backward()
    return torch.cat([out.detach(), q.grad, k.grad, v.grad], dim=3)[0, 0]


@pytest.mark.parametrize("hide", ["padding", "causality"])
def test_a_hidden_nan_from_another_rank_stays_hidden(groups, hide):
    expected = torch.tensor([[1.5, 0.25, 0, 1], [0, 0, 0, 1], [1.5, 0.25, 0, 0]], dtype=F64)
    assert_close(torch.cat(groups[2].run(_hidden_nan, hide)), expected)


def _with_dropout(device="cpu", dtype=F64, n=32):
    """Values that are the identity make the output show each weight after dropout."""
    rows = share([n // 2, n // 2])
    q, k, grad = (torch.randn(1, 2, n, n, dtype=dtype, device=device) for _ in range(3))
    whole = [q, k, torch.eye(n, dtype=dtype, device=device).expand(1, 2, n, n)]
    local = [t[:, :, rows].clone().requires_grad_() for t in whole]
    sharded = shard(patterns.full(n).to(device), [n // 2, n // 2])
    outs = []
    for seed in (1, 1, None):
        if seed is not None:
            torch.manual_seed(seed)
        outs.append(distributed.sparse_attention(*local, sharded, dropout_p=0.5))
    assert torch.equal(outs[0], outs[1]) and not torch.equal(outs[1], outs[2])

    q, k, v = whole = [t.double().clone().requires_grad_() for t in whole]
    kept = outs[0] != 0
    expected = ((q[:, :, rows] @ k.mT / n**0.5).softmax(3) * kept * 2) @ v
    assert_close(outs[0], expected.to(dtype))
    exact = torch.autograd.grad(expected, whole, grad[:, :, rows].double())
    for found, part in zip(torch.autograd.grad(outs[0], local, grad[:, :, rows]), exact):
        assert_close(found, summed(part)[:, :, rows].to(dtype))
    return kept.cpu(), torch.rand(1, device=device).item()


def check_dropout(results):
    (first, next_draw), (second, other_next_draw) = results
    blocks = [block for kept in (first, second) for block in kept.chunk(2, dim=3)]  # own and fetched keys of each rank
    for a, b in itertools.combinations(blocks, 2):
        assert 0.4 < a.float().mean() < 0.6 and 0.4 < (a == b).float().mean() < 0.6
    assert next_draw == other_next_draw


def test_dropout_is_right_repeatable_and_independent_between_ranks(groups):
    check_dropout(groups[2].run(_with_dropout))


def _order_of_events():
    events, send, attend = [], dist.all_to_all_single, distributed.attention._attend

    def sending(*args, **kwargs):
        events.append("send")
        work = send(*args, **kwargs)
        return mock.Mock(wait=lambda: (events.append("wait"), work.wait()))

    def attending(engine, call):
        name = "own" if call.pattern is sharded.own.pattern else "fetched"
        events.append(name)
        out, lse = attend(engine, call)
        out.register_hook(lambda _: events.append(name))
        return out, lse

    sharded = shard(patterns.window(20, 3, 3), [10, 10])
    q, k, v = (torch.randn(1, 2, 10, 4, requires_grad=True) for _ in range(3))
    q.register_hook(lambda _: events.append("query done"))
    with mock.patch.object(dist, "all_to_all_single", sending):
        with mock.patch.object(distributed.attention, "_attend", attending):
            out = distributed.sparse_attention(q, k, v, sharded)
        out.sum().backward()
    return events


def test_own_keys_are_attended_while_others_travel_in_both_directions(groups):
    forward, backward = ["send", "own", "wait", "fetched"], ["fetched", "send", "own", "query done", "wait"]
    assert groups[2].run(_order_of_events) == [forward + backward] * 2


def _bytes_moved(pattern):
    shards = distributed.split_pattern(pattern, dist.get_world_size())
    sharded = ShardedPattern(shards[dist.get_rank()])
    q, k, v = (torch.randn(2, h, len(sharded.rows), d, requires_grad=True) for h, d in ((4, 8), (2, 8), (2, 3)))
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
        distributed.sparse_attention(q, k, v, sharded).sum().backward()
    return [(call.args[1].nbytes, call.args[0].nbytes) for call in spy.call_args_list], sharded.keys_sent


def test_the_bytes_moved_are_those_that_traffic_reports(groups):
    pattern = patterns.window(60, 4, 2)
    report = distributed.traffic(distributed.split_pattern(pattern, 3), 2 * 2 * (8 + 3) * 4)
    moved, keys_sent = zip(*groups[3].run(_bytes_moved, pattern))
    assert list(moved) == [[(sent, got), (got, sent)] for sent, got in zip(report.sent, report.received)]
    assert keys_sent == ([0, 4, 0], [2, 0, 4], [0, 2, 0])


def _returned_gradients(device="cpu"):
    """Every rank lists rank 0's key. Added one at a time in bfloat16, 256 + 1 + 1 would stay 256."""
    size, rank = dist.get_world_size(), dist.get_rank()
    sent = [1] * size if rank == 0 else [0] * size
    route = exchange.Route(torch.zeros(sum(sent), dtype=torch.long, device=device), sent, [1] + [0] * (size - 1), None)
    source = torch.full((1, 2), 5.0 + rank, dtype=BF16, device=device, requires_grad=True)
    arrived = exchange.Transfer(route, source).wait()
    arrived.backward(torch.full_like(arrived, 256 if rank == 0 else 1))
    return arrived.tolist(), source.grad.tolist()


def test_returned_gradients_are_summed_in_float32(groups):
    assert groups[3].run(_returned_gradients) == [([[5, 5]], [[total, total]]) for total in (258, 0, 0)]


def _reproducible(counts, device="cpu"):
    problem = make_problem(Variant(F32), make_counts("hubs", sum(counts), sum(counts)), device, heads=2)
    arguments = local_arguments(problem.arguments, counts, counts)
    leaves = [arguments[name].requires_grad_() for name in ("query", "key", "value")]
    out = distributed.sparse_attention(**arguments)
    grad = problem.grad_out[:, :, share(counts)]
    first = torch.autograd.grad(out, leaves, grad, retain_graph=True)
    for again in (out, *(distributed.sparse_attention(**arguments) for _ in range(4))):
        assert all(map(torch.equal, first, torch.autograd.grad(again, leaves, grad)))


def test_gradients_are_the_same_on_every_run(groups):
    groups[3].run(_reproducible, [50, 70, 30])


def _two_layers(counts, how, device="cpu"):
    pattern = Pattern(*to_csr(make_counts("causal", sum(counts), sum(counts)))).to(device)
    sharded = shard(pattern, counts)
    whole = torch.randn(1, 2, sum(counts), 4, dtype=F64, device=device, requires_grad=True)
    local = whole.detach()[:, :, share(counts)].requires_grad_()

    def layer(x):
        return distributed.sparse_attention(x, x.sin(), x.cos(), sharded)

    def gradient(layer, x):
        (grad,) = torch.autograd.grad(layer(layer(x)).square().sum(), x, create_graph=how == "twice")
        return torch.autograd.grad(grad.square().sum(), x)[0] if how == "twice" else grad

    layers = {
        "checkpoint": lambda x: checkpoint(layer, x, use_reentrant=False),
        "compile": lambda x: torch.compile(layer, backend="eager")(x),
    }
    expected = gradient(lambda x: reference.attention(x, x.sin(), x.cos(), pattern)[0], whole)
    assert_close(gradient(layers.get(how, layer), local), expected[:, :, share(counts)])


@pytest.mark.parametrize("how", ["plain", "checkpoint", "twice", "compile"])
def test_two_layers_stay_in_step_with_an_empty_shard(groups, how):
    groups[3].run(_two_layers, [6, 0, 9], how)


def _modes():
    pattern, rows = patterns.window(16, 3, 3), share([5, 11])
    whole = [torch.randn(1, 2, 16, 8) for _ in range(3)]
    q, k, v = (t[:, :, rows] for t in whole)
    expected = reference.attention(*whole, pattern)[0][:, :, rows]
    with torch.inference_mode():
        sharded = shard(pattern, [5, 11])
        assert_close(distributed.sparse_attention(q, k, v, sharded), expected)
    for leaf in range(3):
        leaves = [t.clone().requires_grad_(i == leaf) for i, t in enumerate(whole)]
        reference.attention(*leaves, pattern)[0].sum().backward()
        local = [t.clone().requires_grad_(i == leaf) for i, t in enumerate((q, k, v))]
        distributed.sparse_attention(*local, sharded).sum().backward()
        assert_close(local[leaf].grad, leaves[leaf].grad[:, :, rows])
    with torch.autocast("cpu", BF16):
        out = distributed.sparse_attention(q, k, v.bfloat16(), sharded)
    assert_close(out, distributed.sparse_attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), sharded))


def test_inference_mode_frozen_inputs_and_autocast(groups):
    groups[2].run(_modes)


def _subgroup():
    group, pattern, whole = dist.new_group([1, 2]), patterns.full(6), torch.randn(1, 1, 6, 4)
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match="rank 0 is not in group"):
            ShardedPattern(pattern, group)
        return None
    rows = [slice(0, 2), slice(2, 6)][dist.get_rank(group)]
    sharded = ShardedPattern((pattern[rows].offset, pattern[rows].columns), group)
    out = distributed.sparse_attention(*[whole[:, :, rows]] * 3, sharded)
    assert_close(out, reference.attention(whole, whole, whole, pattern)[0][:, :, rows])
    return repr(sharded)


def test_a_group_other_than_the_default(groups):
    assert groups[3].run(_subgroup)[2] == (
        "ShardedPattern(shape=(1, 1, 6, 6), rows=range(2, 6), keys=range(2, 6), sends=4, receives=2, device='cpu')"
    )


def _pattern_left_on_the_cpu():
    with pytest.raises(ValueError, match="local_pattern is on cpu"):
        ShardedPattern(patterns.full(2))


@pytest.mark.gpu
def test_one_nccl_rank(nccl):
    assert nccl.run(_returned_gradients, "cuda") == [([[5, 5]], [[256, 256]])]  # sent to itself, through NCCL
    nccl.run(_pattern_left_on_the_cpu)
    nccl.run(_agrees, "band", [300], [300], Variant(BF16), device="cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("engine", ["staged", "gather", pytest.param("tile", marks=pytest.mark.tiles), "auto"])
def test_two_gloo_ranks_sharing_a_gpu(groups, engine):
    variant = Variant(F16) if engine in ("tile", "auto") else Variant(F32)
    for name, rows, keys in [
        ("band", [130, 170], [130, 170]),
        ("causal", [90, 140], [90, 140]),
        ("band", [0, 200], [80, 120]),
    ]:
        groups[2].run(_agrees, name, rows, keys, variant, device="cuda", engine=engine)


@pytest.mark.gpu
@pytest.mark.parametrize("variant", [Variant(F32, options=EVERYTHING), Variant(F16, options="masks bias")], ids=str)
def test_options_on_a_shared_gpu(groups, variant):
    groups[2].run(_agrees, "band", [70, 90], [100, 60], variant, pattern_heads=(2, 2), device="cuda")


@pytest.mark.gpu
def test_training_on_a_shared_gpu(groups):
    check_dropout(groups[2].run(_with_dropout, "cuda", F32))
    groups[2].run(_reproducible, [150, 130], "cuda")
    for how in ("checkpoint", "twice"):
        groups[2].run(_two_layers, [6, 9], how, "cuda")
