"""What one rank gets wrong raises on all. Functions that start with `_` run on every rank."""

import datetime
import time
from unittest import mock

import pytest
import reference
import torch
import torch.distributed as dist
from observer import Recorder
from sharding import shard, share
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from csr_attention import distributed, patterns
from csr_attention.distributed import ShardedPattern, channel
from csr_attention.runtime.private import timeout_of


def _bad_patterns():
    """Rank 1 alone is wrong. Every rank raises, and the group is still usable afterwards."""
    good = patterns.full(6)[share([2, 2, 2])]
    wrong = dist.get_rank() == 1
    for error, message, arguments in [
        (TypeError, "local_pattern must be this rank's Pattern", {"local_pattern": good.to_dense()}),
        (TypeError, "columns must be a dense int32", {"local_pattern": (good.offset, good.columns.float())}),
        (ValueError, r"columns\[0, 0, 5\] is 6", {"local_pattern": (good.offset, good.columns + 1)}),
        (ValueError, "is for 2 keys but the ranks own 6", {"local_pattern": patterns.full(2)}),
        (ValueError, "is for 6 keys but the ranks own 7", {"num_local_keys": 3}),
        (ValueError, "num_local_keys must be between", {"num_local_keys": -1}),
        (TypeError, "num_local_keys must be an integer", {"num_local_keys": 2.0}),
        (ValueError, "local_pattern is on meta", {"local_pattern": good.to("meta")}),
    ]:
        with pytest.raises(error, match=message):
            ShardedPattern(**{"local_pattern": good, **(arguments if wrong else {})})


def test_a_bad_pattern_on_one_rank_raises_on_all(groups):
    groups[3].run(_bad_patterns)


def _bad_calls(group=None):
    """The last rank alone is wrong: in the first call, and in later ones when the others' calls are unchanged."""
    size, rank = dist.get_world_size(group), dist.get_rank(group)
    pattern, x = patterns.full(2 * size)[2 * rank : 2 * rank + 2], torch.ones(1, 2, 2, 4)
    sharded, another = ShardedPattern(pattern, group), ShardedPattern(pattern, group)
    good, dense = {"query": x, "key": x, "value": x, "sharded": sharded, "is_causal": True}, ("query", "key", "value")
    for error, message, arguments in [
        (TypeError, "sharded must be a ShardedPattern, got Pattern", {"sharded": pattern}),
        (ValueError, "the ShardedPattern, numbered", {"sharded": another}),
        (ValueError, r"key has length 6 .* key\[:, :, \d:\d\]", {"key": torch.ones(1, 2, 6, 4)}),
        (ValueError, rf"bias must be .*{4 * size}\]", {"bias": torch.ones(36)}),
        (ValueError, rf"attn_mask must be .* \[2, {2 * size}\]", {"attn_mask": torch.ones(2, 2)}),
        (ValueError, "engine must be", {"engine": "fast"}),
        (TypeError, "dtypes must match", {"value": x.double()}),
        (ValueError, "dtype of key must be the same", dict.fromkeys(dense, x.double())),
        (ValueError, r"\[batch, heads, dim\] of key", dict.fromkeys(dense, torch.ones(3, 2, 2, 4))),
        (ValueError, "number of query heads", {"query": torch.ones(1, 4, 2, 4)}),
        (ValueError, f"dim of value must be the same .* 4 on rank 0 and 3 on rank {size - 1}", {"value": x[..., :3]}),
        (ValueError, "whether key_padding_mask is given", {"key_padding_mask": torch.ones(1, 2)}),
        (ValueError, "whether key or value needs a gradient", {"key": x.clone().requires_grad_()}),
        (ValueError, "scale must be the same", {"scale": 1.0}),
        (ValueError, "dropout_p must be the same", {"dropout_p": 0.1}),
        (ValueError, "is_causal must be the same", {"is_causal": False}),
        (ValueError, "query_start must be the same .* added for you", {"query_start": 2 * rank}),
        (ValueError, "query_start must be the same", {"query_start": torch.tensor([1])}),
    ]:
        with pytest.raises(error, match=message):
            distributed.sparse_attention(**good | (arguments if rank == size - 1 else {}))
        assert_close(distributed.sparse_attention(**good), x)


def test_a_bad_call_on_one_rank_raises_on_all(groups):
    groups[3].run(_bad_calls)


def _overlapping_subgroups():
    """The ranks belong to different numbers of groups, and a plain pattern does not say which one is waiting."""
    for ranks in ([0, 1], [1, 2]):
        group = dist.new_group(ranks)
        if dist.get_rank() in ranks:
            _bad_calls(group)
    with mock.patch.object(channel, "SEARCH_SECONDS", 0.1), pytest.raises(TypeError, match="got NoneType"):
        shard(patterns.full(3), [1, 1, 1])
        distributed.sparse_attention(*[torch.ones(1, 1, 1, 4)] * 3, None)


def test_subgroups_agree_among_themselves(groups):
    groups[3].run(_overlapping_subgroups)


def _without_gloo():
    group, connect = dist.new_group(), dist.ProcessGroupGloo

    def failing_on_one_rank(*arguments):
        backend = connect(*arguments)
        if dist.get_rank() == 1:
            raise RuntimeError("no route")
        return backend

    with mock.patch.object(dist, "ProcessGroupGloo", failing_on_one_rank), pytest.warns(match="no route.*IFNAME"):
        _bad_calls(group)
    dist.destroy_process_group(group)


def test_ranks_that_gloo_cannot_join_agree_through_their_group(groups):
    groups[2].run(_without_gloo)


def _late_rank():
    group = dist.new_group(timeout=datetime.timedelta(seconds=77))
    assert timeout_of(group).seconds == 77
    with mock.patch.object(channel, "CONNECT_WITHIN", datetime.timedelta(seconds=1)):
        line = channel.channel_of(group)
    time.sleep(1.3 * dist.get_rank())
    assert line.is_unanimous(5)
    dist.destroy_process_group(group)


def test_a_rank_may_be_as_late_as_its_group_allows(groups):
    groups[2].run(_late_rank)


def _allowed_differences(device="cpu"):
    """One call, spelled differently on each rank. Nothing that would wait for a GPU runs."""
    pattern, rows, whole = patterns.full(4).to(device), share([2, 2]), torch.randn(1, 2, 4, 4, device=device)
    x, sharded = whole[:, :, rows], shard(pattern, [2, 2])
    start, zeros = torch.zeros(1, dtype=torch.long, device=device), torch.zeros(8, device=device)
    options = {"query_start": start, "scale": 0.5, "bias": zeros, "engine": "staged"} if dist.get_rank() else {}
    with mock.patch.object(dist, "all_gather_object", side_effect=AssertionError):
        out = distributed.sparse_attention(x, x, x, sharded, is_causal=True, **options)
    assert_close(out, reference.attention(whole, whole, whole, patterns.causal(4).to(device))[0][:, :, rows])
    start += 1
    with pytest.raises(ValueError, match="query_start must be the same"):
        distributed.sparse_attention(x, x, x, sharded, is_causal=True, **options)


def test_ranks_may_differ_in_what_is_their_own(groups, device):
    groups[2].run(_allowed_differences, device)


def _refused_halo():
    sharded, x, choose = shard(patterns.full(4), [2, 2]), torch.ones(1, 2, 2, 4), distributed.attention.choose

    def refusing(call, name):
        if call.pattern is sharded.halo.part.pattern and dist.get_rank() == 1:
            raise ValueError("not this halo")
        return choose(call, name)

    with mock.patch.object(distributed.attention, "choose", refusing), pytest.raises(ValueError, match="not this halo"):
        distributed.sparse_attention(x, x, x, sharded, engine="staged")


def test_an_engine_that_refuses_one_ranks_halo(groups):
    groups[2].run(_refused_halo)


def _under_modes():
    x = torch.randn(1, 2, 4, 4, requires_grad=True)
    options = {"is_causal": True, "query_start": torch.tensor([1]), "engine": "staged"}

    def on_a_new_pattern():
        sharded = shard(patterns.window(8, 2, 2), [4, 4])
        return lambda x: distributed.sparse_attention(x, x.sin(), x.cos(), sharded, **options).sin().max()

    step = on_a_new_pattern()
    with Recorder() as first:
        step(x)
    with Recorder() as second:
        step(x)
    assert first.seen == second.seen
    saved = [torch.ops.aten.max.default, torch.ops.aten.index_select.default]
    loss = checkpoint(
        on_a_new_pattern(), x, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(saved)
    )
    assert_close(torch.autograd.grad(loss, x), torch.autograd.grad(step(x), x))


def test_dispatch_modes_see_nothing_of_the_comparison(groups):
    groups[2].run(_under_modes)


def _oblong():
    oblong, x = shard(patterns.full(6)[:3], [1, 1, 1], [2, 2, 2]), torch.ones(1, 2, 2, 4)
    with pytest.raises(ValueError, match="3 queries and 6 keys: pass query_start=3"):
        distributed.sparse_attention(x[:, :, :1], x, x, oblong, is_causal=True)


def test_causality_needs_a_start_by_the_sizes_of_the_whole(groups):
    groups[3].run(_oblong)


def test_misuse_without_a_group():
    x = torch.ones(1, 1, 2, 4)
    with pytest.raises(RuntimeError, match="init_process_group"):
        ShardedPattern(patterns.full(2))
    with pytest.raises(TypeError, match="sharded must be a ShardedPattern"):
        distributed.sparse_attention(x, x, x, patterns.full(2))


def _without_a_sync():
    sharded = ShardedPattern(patterns.window(64, 3, device="cuda"))
    x, start = torch.randn(1, 2, 64, 16, device="cuda"), torch.ones(1, dtype=torch.long, device="cuda")
    distributed.sparse_attention(x, x, x, sharded, is_causal=True, query_start=start)
    torch.cuda.set_sync_debug_mode("error")
    try:
        distributed.sparse_attention(x, x, x, sharded, is_causal=True, query_start=start)
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_a_repeated_call_does_not_wait_for_the_gpu(nccl):
    nccl.run(_without_a_sync)
