"""The calls inside torch's own parallelism: DTensor and DDP. Functions that start with `_` run on every rank."""

import copy
import functools
import subprocess
import sys
from pathlib import Path

import pytest
import reference
import torch
import torch.distributed as dist
from compact_samples import is_compact
from problems import BF16, F64, Variant, make_counts, make_problem
from sharding import shard, share
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from csr_attention import Pattern, distributed, patterns, sparse_attention

EVERYTHING = Variant(F64, 5, 3, "masks bias edge_key edge_value")
BATCH, HEADS, WHOLE = Shard(0), Shard(1), Replicate()


@pytest.fixture
def ranks(groups):
    return groups[4]


@functools.cache
def mesh_of(dims, device="cpu"):
    every_rank = torch.arange(dist.get_world_size())
    return DeviceMesh(device, every_rank if dims == 1 else every_rank.view(2, -1))


def spread(tensor, placements):
    """A differentiable DTensor of a tensor that every rank holds whole."""
    mesh = mesh_of(len(placements), tensor.device.type)
    return DTensor.from_local(tensor, mesh, [WHOLE] * len(placements)).redistribute(placements=placements)


def _agrees(placements, batch, heads, kv_heads, pattern_heads, *, given="plain", variant=EVERYTHING, device="cpu"):
    counts = make_counts("thin", 20, 24, *pattern_heads)
    problem = make_problem(variant, counts, device, batch=batch, heads=heads, kv_heads=kv_heads)
    if given == "broadcast":
        bias, edge_key, attn_mask = (problem.arguments[name] for name in ("bias", "edge_key", "attn_mask"))
        problem = problem.having(bias=bias[0, 0], edge_key=edge_key[:1, :1], attn_mask=attn_mask[0, 0], query_start=3)

    def whole(**arguments):
        for name, x in arguments.items():
            if name in ("query", "key", "value") or (given == "dtensors" and isinstance(x, torch.Tensor)):
                arguments[name] = spread(x, [WHOLE if p.is_shard() and p.dim >= x.dim() else p for p in placements])
        if given == "pattern":
            arguments["offset"] = Pattern(arguments["offset"], arguments.pop("columns"), 24)
        results = sparse_attention(**arguments, return_lse=True)
        assert all(result.placements == tuple(placements) for result in results)
        return [result.full_tensor() for result in results]

    reference.assert_agrees(whole, *problem, few_elements=True)


LAYOUTS = {
    "batch": ([BATCH], 4, 2, 1, (4, 2)),
    "uneven batch with an empty shard": ([BATCH], 5, 2, 2, (5, 1)),
    "heads": ([HEADS], 2, 8, 4, (1, 8)),
    "fewer key heads than ranks": ([HEADS], 1, 8, 2, (1, 2)),
    "one key head": ([HEADS], 2, 4, 1, (2, 1)),
    "groups that straddle ranks": ([HEADS], 1, 12, 3, (1, 6)),
    "uneven heads with an empty shard": ([HEADS], 1, 6, 2, (1, 3)),
    "batch and heads": ([BATCH, HEADS], 3, 4, 2, (3, 4)),
    "heads twice": ([HEADS, HEADS], 1, 6, 6, (1, 2)),
    "replicas of heads": ([WHOLE, HEADS], 2, 4, 2, (1, 1)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dtensors_match_dense_float64(ranks, layout):
    for given in ("plain", "dtensors", "pattern", "broadcast"):
        ranks.run(_agrees, *LAYOUTS[layout], given=given)


def _compact(placements, batch, heads, kv_heads, pattern_heads, *, check):
    torch.manual_seed(0)
    table = torch.randint(-1, 3, (*pattern_heads, 3, 2))
    pattern, alike = (patterns.blocks(table, 8, num_keys=24, check=check) for _ in range(2))
    sizes = (heads, 24, 4), (kv_heads, 24, 4), (kv_heads, 24, 4), (heads, pattern.num_slots)
    *qkv, bias = inputs = [torch.randn(batch, *size, dtype=F64, requires_grad=True) for size in sizes]
    out = sparse_attention(*(spread(x, placements) for x in qkv), pattern, bias=bias, engine="chunked").full_tensor()
    expected = reference.attention(*qkv, alike, bias=bias)[0]
    assert_close(*[(each, torch.autograd.grad(each.square().sum(), inputs)) for each in (out, expected)])
    assert is_compact(pattern)


@pytest.mark.parametrize("check", [True, False])
def test_each_rank_takes_its_heads_of_a_compact_pattern_without_spelling_it_out(ranks, check):
    for layout in LAYOUTS.values():
        ranks.run(_compact, *layout, check=check)


def _collectives():
    q, k, v = (distribute_tensor(torch.randn(2, h, 9, 4), mesh_of(1), [HEADS]).requires_grad_() for h in (8, 4, 4))
    with CommDebugMode() as mode:
        sparse_attention(q, k, v, patterns.causal(9)).to_local().sum().backward()
    return mode.get_total_counts(), k.grad.placements


def test_operands_sharded_alike_need_no_communication(ranks):
    assert ranks.run(_collectives) == [(0, (HEADS,))] * 4


def _kept_by_dropout(compiled):
    q = spread(torch.zeros(1, 2, 32, 32), [WHOLE, HEADS])
    v = spread(torch.eye(32).expand(1, 2, 32, 32), [WHOLE, HEADS])
    attend = torch.compile(sparse_attention, backend="aot_eager", fullgraph=True) if compiled else sparse_attention
    return attend(q, q, v, patterns.full(32), dropout_p=0.5).to_local() != 0


@pytest.mark.parametrize("compiled", [False, True])
def test_dropout_differs_between_shards_and_not_between_replicas(ranks, compiled):
    first, second, first_again, second_again = ranks.run(_kept_by_dropout, compiled)
    assert torch.equal(first, first_again) and torch.equal(second, second_again)
    assert 0.4 < first.float().mean() < 0.6 and 0.4 < (first == second).float().mean() < 0.6


def _compiled():
    whole = torch.randn(2, 9, 8, 4, dtype=F64).transpose(1, 2)
    compiled = torch.compile(sparse_attention, backend="aot_eager", fullgraph=True, dynamic=False)
    pattern = Pattern.from_dense(torch.rand(1, 4, 9, 9) < 0.5)
    x = distribute_tensor(whole.transpose(1, 2), mesh_of(1), [Shard(2)]).transpose(1, 2).requires_grad_()
    out = compiled(x, x, x, pattern).full_tensor()
    expected = reference.attention(*[whole.requires_grad_()] * 3, pattern)[0]
    (out.square().sum() + expected.square().sum()).backward()
    assert_close((out, x.grad.full_tensor()), (expected, whole.grad))


def test_dtensors_in_compiled_code(groups):
    groups[2].run(_compiled)


def _misuse():
    whole, pattern = torch.ones(8, 4, 8, 4), patterns.full(8)
    x = spread(whole, [BATCH])
    with pytest.raises(ValueError, match="key must be replicated or sharded by .* csr_attention.distributed"):
        sparse_attention(x, spread(whole, [Shard(2)]), x, pattern)
    with pytest.raises(TypeError, match="must all be DTensors if one is, but query is a Tensor"):
        sparse_attention(whole, x, x, pattern)
    with pytest.raises(ValueError, match="value is on DeviceMesh.* use one mesh"):
        sparse_attention(x, x, spread(whole, [BATCH, WHOLE]), pattern)
    with pytest.raises(ValueError, match="key_padding_mask has batch size 2 but the call has 8 over all ranks"):
        sparse_attention(x, x, x, pattern, key_padding_mask=torch.ones(2, 8))
    with pytest.raises(ValueError, match=r"query must be \[batch, heads, length, dim\]"):
        sparse_attention(spread(whole[0], [BATCH]), x, x, pattern)


def test_misuse_of_dtensors(ranks):
    ranks.run(_misuse)


def test_importing_the_package_leaves_dtensor_alone():
    code = (
        "import sys, csr_attention; print({'torch.distributed.tensor', 'csr_attention.distributed'} & {*sys.modules})"
    )
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True, timeout=120) == "set()\n"


class Layer(torch.nn.Module):
    """Four heads of two channels."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.output = (torch.nn.Linear(8, 8, dtype=F64) for _ in range(4))

    def forward(self, x, attend):
        q, k, v = (linear(x).unflatten(2, (4, 2)).transpose(1, 2) for linear in (self.query, self.key, self.value))
        return self.output(attend(q, k, v).transpose(1, 2).flatten(2))


def _trains_like_one_process(how):
    pattern, x, layer = patterns.window(12, 3), torch.randn(4, 12, 8, dtype=F64), Layer()
    alone, rank = copy.deepcopy(layer), dist.get_rank()
    local, attend, weight = x, functools.partial(sparse_attention, offset=pattern), 4  # DDP averages over the ranks
    if how == "tensor parallel":
        plan = {name: ColwiseParallel(use_local_output=False) for name in ("query", "key", "value")}
        model, weight = parallelize_module(layer, mesh_of(1), {**plan, "output": RowwiseParallel()}), 1
    else:
        model, local = DistributedDataParallel(layer, bucket_cap_mb=1e-4), x[rank : rank + 1]
    if how == "ddp over rows":
        counts = [5, 0, 3, 4]
        local = x[:, share(counts)]
        attend = functools.partial(distributed.sparse_attention, sharded=shard(pattern, counts))

    for _ in range(3):  # DDP regroups its buckets after the first step
        (model(local, attend).square().sum() * weight).backward()
        alone(x, lambda *qkv: reference.attention(*qkv, pattern)[0]).square().sum().backward()
    for found, expected in zip(layer.parameters(), alone.parameters(), strict=True):
        assert_close(found.grad.full_tensor() if isinstance(found, DTensor) else found.grad, expected.grad)


@pytest.mark.parametrize("how", ["ddp", "ddp over rows", "tensor parallel"])
def test_a_layer_gets_the_gradients_of_one_process(ranks, how):
    ranks.run(_trains_like_one_process, how)


@pytest.mark.gpu
def test_cuda_dtensors_on_one_nccl_rank(nccl):
    nccl.run(_agrees, [HEADS], 2, 4, 2, (1, 2), variant=Variant(BF16), device="cuda")
