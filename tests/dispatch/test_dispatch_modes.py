"""The caller's dispatch modes see nothing of how a call looks up, checks or plans its pattern."""

import functools

import pytest
import torch
from observer import Recorder, names
from problems import EVERY_OPTION, SCORE_OPTIONS, Target, make_counts
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from csr_attention import Pattern, attention_weights, sddmm, softmax, spmm
from csr_attention.nn import SparseMultiheadAttention

# Each makes a layer on a pattern that has never run, and the query that it takes.


def raw(target, options="", counts=None):
    counts = make_counts("ragged", 20, 30, 2, 2) if counts is None else counts
    arguments = target.problem(counts, options, heads=4, kv_heads=2).arguments
    return lambda query: target.attend(**{**arguments, "query": query}), arguments["query"]


def with_options(target):
    return raw(target, SCORE_OPTIONS if target.engine == "tile" else EVERY_OPTION)


def few_keys_of_many(target):
    return raw(target, counts=make_counts("diagonal", 3, 100))


def built_inside(target):
    query, key, value, *csr = target.problem(make_counts("ragged", 20, 30), heads=2).arguments.values()
    return lambda query: target.attend(query, key, value, Pattern(*csr, 30), is_causal=True, query_start=9), query


def stages(target):
    query, key, value, *csr, mask = list(target.problem(make_counts("repeats", 20, 30, 2), "masks").arguments.values())[
        :6
    ]
    pattern = Pattern(*csr, 30)

    def layer(query):
        weights = softmax(sddmm(query, key, pattern), pattern, mask)
        return spmm(weights + attention_weights(query, key, *csr, mask.float()), pattern, value)

    return layer, query


def module(target):
    query, _, _, *csr = target.problem(make_counts("ragged", 20, 20)).arguments.values()
    attention, pattern = SparseMultiheadAttention(32, 1, dropout=0.25, device=target.device), Pattern(*csr)
    return lambda query: attention(query[0], pattern=pattern, need_weights=True)[0], query


def assert_steps_look_alike(layer, query):
    query.requires_grad_()
    steps = []
    for _ in range(2):
        with Recorder() as recorder:
            torch.autograd.grad(layer(query).sum(), query)
            with torch.no_grad():
                layer(query)
        steps.append(recorder.seen)
    assert steps[0] == steps[1]
    assert not {"equal", "nonzero", "sort", "cumsum", "max", "_local_scalar_dense"} & names(steps[0])


def assert_checkpoints(layer, query):
    """Whichever of our operations are saved, a replay that skipped or added one would be handed another's result."""

    def step(query):
        out = layer(query).float()
        return (out / out.detach().abs().max()).sin().sum()

    def policy(context, function, *args, **kwargs):
        is_saved = function.overloadpacket.__name__ in ("max", "sum", "any", "equal", "_to_copy", "clone", "index")
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    gradients = []
    for run in (functools.partial(checkpoint, step, use_reentrant=False, context_fn=contexts), step):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(run(query.requires_grad_()), query))
    torch.testing.assert_close(*gradients)


checks = pytest.mark.parametrize("check", [assert_steps_look_alike, assert_checkpoints])


@checks
@pytest.mark.parametrize("make", [raw, with_options, few_keys_of_many, built_inside])
def test_attention(target, make, check):
    check(*make(target))


@checks
@pytest.mark.parametrize("make", [stages, module])
def test_stages_and_modules(device, make, check):
    check(*make(Target(device, "auto")))
