"""The caller's dispatch modes see nothing of how a layer looks up, checks or plans its pattern."""

import functools
from types import SimpleNamespace

import pytest
import torch
from observer import Recorder, names
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from csr_attention import patterns
from csr_attention.compat import deepspeed, paddle, triton, xformers
from csr_attention.compat.blocks import layout, words
from csr_attention.nn import SparseMultiheadAttention

LAYOUT = torch.tensor([[[1, 0], [1, 1]], [[0, 1], [1, 0]]])
MASK = torch.ones(8, 8).tril()
PADDING = torch.tensor([[0.0] * 7 + [-10000]])

# Each makes a layer that has never run, as a function of one `[1, 2, 8, 4]` tensor.


def multihead():
    module, pattern = SparseMultiheadAttention(4, 2), patterns.window(8, 2)
    return lambda x: module(x[0], pattern=pattern, is_causal=True)[0]


def paddle_indices():
    csr = MASK.expand(1, 2, 8, 8).to_sparse_csr()
    offset, columns = csr.crow_indices(), csr.col_indices()
    return lambda x: paddle.sparse_attention(x, x, x, offset, columns)


def paddle_csr():
    csr = MASK.expand(2, 8, 8).to_sparse_csr()
    return lambda x: paddle.attention(x, x, x, csr)


def self_attention():
    module = deepspeed.SparseSelfAttention(deepspeed.FixedSparsityConfig(2, 1), max_seq_length=8)
    padding = PADDING
    return lambda x: module(x, x, x, key_padding_mask=padding)


def bert():
    config = SimpleNamespace(hidden_size=4, num_attention_heads=2)
    module = deepspeed.BertSparseSelfAttention(config, deepspeed.FixedSparsityConfig(2, 1), max_seq_length=8)
    return lambda x: module(x[0])


def deepspeed_operators():
    module = deepspeed.SparseSelfAttention(deepspeed.FixedSparsityConfig(2, 2), max_seq_length=8)

    def attend(x):
        sdd, dsd, softmax = module.get_ops(2, 8)
        return dsd(softmax(sdd(x, x)), x)

    return attend


def triton_operators():
    sdd, dsd = triton.matmul(LAYOUT, 4, "sdd", trans_b=True), triton.matmul(LAYOUT, 4, "dsd")
    return lambda x: dsd(triton.softmax(LAYOUT, 4)(sdd(x, x), is_causal=True), x)


def xformers_blocks():
    mask = xformers.BlockSparseTensor(torch.ones(1, 5, 4, 4), LAYOUT)
    return lambda x: xformers.masked_matmul(x, x.mT, mask).softmax(-1) @ x


def xformers_csr():
    dense = MASK.expand(2, 8, 8)
    mask = xformers.SparseCSRTensor.from_dense(dense)

    def attend(x):
        scores = xformers.masked_matmul(x[0], x[0].mT, mask) + xformers.SparseCSRTensor.from_dense(dense)
        return scores.softmax(-1).transpose(1, 2) @ x[0]

    return attend


LAYERS = [
    *(multihead, paddle_indices, paddle_csr, self_attention, bert, deepspeed_operators, triton_operators),
    *(xformers_blocks, xformers_csr),
]
pytestmark = pytest.mark.filterwarnings("ignore:Sparse CSR tensor support")


@pytest.mark.parametrize("make", LAYERS)
def test_a_first_step_looks_like_a_later_one(make):
    words._word_of.cache_clear()
    layer, steps = make(), []
    for _ in range(2):
        x = torch.randn(1, 2, 8, 4, requires_grad=True)
        with Recorder() as forward:
            loss = layer(x).sum()
        with Recorder() as backward:
            torch.autograd.grad(loss, x)
        steps.append((forward.seen, backward.seen))
    assert steps[0] == steps[1]
    assert not {"equal", "is_set_to", "_local_scalar_dense", "nonzero", "max", "all"} & names(steps[0][0])


@pytest.mark.parametrize("make", LAYERS)
def test_selective_checkpointing_of_a_first_call(make):
    def step(x):
        out = layer(x)
        return (out / out.detach().abs().max()).sin().sum()

    def policy(context, function, *args, **kwargs):
        is_saved = function.overloadpacket.__name__ in ("max", "sum", "all", "any", "equal", "_to_copy", "clone")
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

    layer, x = make(), torch.randn(1, 2, 8, 4, requires_grad=True)
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    found = torch.autograd.grad(checkpoint(step, x, use_reentrant=False, context_fn=contexts), x)
    torch.testing.assert_close(found, torch.autograd.grad(step(x), x))


@pytest.mark.parametrize("make", [m for m in LAYERS if m is not deepspeed_operators and "xformers" not in m.__name__])
def test_a_first_call_under_a_transform_or_inference_mode_leaves_a_layer_that_trains(make):
    x = torch.randn(1, 2, 8, 4, requires_grad=True)
    layer = make()
    found = torch.func.grad(lambda x: layer(x).sin().sum())(x.detach())
    torch.testing.assert_close((found,), torch.autograd.grad(layer(x).sin().sum(), x))
    torch.manual_seed(0)
    x, layer = torch.randn(1, 2, 8, 4, requires_grad=True), make()
    with torch.inference_mode():
        layer(x)
    torch.testing.assert_close((found,), torch.autograd.grad(layer(x).sin().sum(), x))


def test_a_trace_keeps_no_verdict_on_its_inputs():
    module, x = (
        deepspeed.SparseSelfAttention(deepspeed.FixedSparsityConfig(2, 1), max_seq_length=8),
        torch.randn(1, 2, 8, 4),
    )
    traced, added = make_fx(lambda x, mask: module(x, x, x, key_padding_mask=mask))(x, PADDING), torch.randn(1, 8)
    torch.testing.assert_close(traced(x, added), module(x, x, x, key_padding_mask=added))
    with pytest.raises(RuntimeError, match="tracing tensor"):
        make_fx(lambda matrix: xformers.SparseCSRTensor.from_dense(matrix).values())(MASK[None])


def test_a_layout_forgets_old_batch_sizes(monkeypatch):
    monkeypatch.setattr(layout, "CAPACITY", 2)
    product, x = triton.matmul(LAYOUT, 4, "sdd", trans_b=True), torch.randn(5, 2, 8, 4)
    expected = product(x, x)
    for batch in (1, 2, 3, 4, 5):
        torch.testing.assert_close(product(x[:batch], x[:batch]), expected[:batch])
    assert len(product._layout._stores) == 2
