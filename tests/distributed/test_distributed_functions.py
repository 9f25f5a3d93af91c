"""Functions, sinks and projections in sharded calls. Functions that start with `_` run on every rank."""

import pytest
import reference
import torch
import torch.distributed as dist
from closures import with_words
from problems import F64, Variant, make_counts, make_problem
from reference import leaves_of, with_leaves
from sharding import assert_sharded_agrees, shard
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from csr_attention import EdgeProjection, distributed, patterns, sparse_attention

WORDS = [
    ("masks bias", "hiding sinks"),
    ("", "ends gatv2 projected_key shared_edges"),
    ("edge_key", "relative shared_edges"),
    ("", "projected_key projected_value"),
]


def problem_of(options, words, counts, heads=4):
    return with_words(make_problem(Variant(F64, 3, 3, options), counts, "cpu", batch=2, heads=heads), words)


def _sharded(options, words, rows, keys, engine):
    problem = problem_of(options, words, make_counts("thin", sum(rows), sum(keys), 2))
    assert_sharded_agrees(problem, rows, keys, engine)


@pytest.mark.parametrize("options, words", WORDS)
@pytest.mark.parametrize("engine", ["staged", "chunked"])
def test_indices_are_global_and_a_sink_counts_once(groups, engine, options, words):
    for rows, keys in (([10, 25, 5], [22, 1, 30]), ([15, 0, 25], [15, 0, 25]), ([30, 0, 0], [0, 11, 20])):
        groups[3].run(_sharded, options, words, rows, keys, engine)


def _heads_that_differ():
    counts = (torch.arange(12) % 2 == torch.arange(2)[:, None, None]).expand(1, 2, 12, 12).to(torch.int8)
    assert_sharded_agrees(problem_of("", "projected_key shared_edges", counts), [5, 7], [5, 7])


def test_a_projection_where_heads_have_patterns_of_their_own(groups):
    groups[2].run(_heads_that_differ)


def _uncompiled():
    problem = problem_of("", "", make_counts("thin", 20, 20))
    with pytest.warns(UserWarning, match="score_mod uses i0"):
        function = reference.Closure(lambda s, b, h, i, j, t: s + torch.i0(t[i] - t[j]), torch.rand(20, dtype=F64))
        assert_sharded_agrees(problem.having(score_mod=function), [8, 12], [11, 9])


def test_a_function_that_kernels_cannot_hold(groups):
    groups[2].run(_uncompiled)


def _bad_on_one_rank():
    x, sharded, is_first = torch.randn(1, 2, 4, 3), shard(patterns.full(8), [4, 4]), dist.get_rank() == 0
    with pytest.raises(TypeError, match="torch.where"):
        distributed.sparse_attention(x, x, x, sharded, score_mod=lambda s, b, h, i, j: s if is_first or i > j else -s)
    with pytest.raises(ValueError, match="sink_logits must be the same on every rank"):
        distributed.sparse_attention(x, x, x, sharded, sink_logits=torch.ones(2) if is_first else None)


def test_a_fault_on_one_rank_raises_on_all(groups):
    groups[2].run(_bad_on_one_rank)


def _on_dtensors(options, words, placements, heads, *, spreads_all, is_compiled=False):
    mesh = DeviceMesh("cpu", torch.arange(dist.get_world_size()).view(*[2] * (len(placements) - 1), -1))
    attend = torch.compile(sparse_attention, backend="aot_eager", fullgraph=True) if is_compiled else sparse_attention

    def spread(name, tensor):
        whole = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
        if name in ("query", "key", "value"):
            return whole.redistribute(placements=placements)
        return (
            whole.redistribute(placements=[Shard(0) if tensor.dim() else Replicate()] * mesh.ndim)
            if spreads_all
            else tensor
        )

    def whole(**arguments):
        arguments = with_leaves(arguments, {name: spread(name, t) for name, t in leaves_of(arguments).items()})
        return [result.full_tensor() for result in attend(**arguments, return_lse=True)]

    reference.assert_agrees(whole, *problem_of(options, words, make_counts("thin", 12, 14), heads), few_elements=True)


@pytest.mark.parametrize("options, words", WORDS)
@pytest.mark.parametrize("spreads_all", [False, True])
def test_dtensors(groups, spreads_all, options, words):
    for placements, heads in (([Shard(0), Shard(1)], 4), ([Shard(1)], 6)):  # the second leaves a rank empty
        groups[4].run(_on_dtensors, options, words, placements, heads, spreads_all=spreads_all)


def test_dtensors_in_compiled_code(groups):
    groups[2].run(_on_dtensors, "", "relative gatv2 sinks", [Shard(1)], 4, spreads_all=False, is_compiled=True)


def _local_sizes():
    mesh = DeviceMesh("cpu", torch.arange(2))
    x, pattern = DTensor.from_local(torch.ones(1, 2, 3, 4), mesh, [Shard(1)]), patterns.causal(3)
    with pytest.raises(ValueError, match=r"sink_logits must be \[heads\], here \[4\]"):
        sparse_attention(x, x, x, pattern, sink_logits=torch.ones(2))
    with pytest.raises(ValueError, match="17 outputs for 4 heads"):
        sparse_attention(x, x, x, pattern, edge_key=EdgeProjection(torch.ones(6, 5), torch.ones(17, 5)))


def test_plain_tensors_describe_the_whole_call(groups):
    groups[2].run(_local_sizes)
