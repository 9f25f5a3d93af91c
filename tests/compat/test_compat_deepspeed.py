"""DeepSpeed's attention modules, and its conversion of BERT and RoBERTa."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from block_reference import assert_matches, element_mask, masked_softmax

import csr_attention
from csr_attention.compat import deepspeed as ds
from csr_attention.compat.deepspeed import SparseAttentionUtils as Utils
from csr_attention.compat.deepspeed import sparse_self_attention


@pytest.fixture
def calls(monkeypatch):
    """The arguments that reach `sparse_attention`."""
    seen = []

    def record(query, key, value, pattern, *args, bias):
        seen.append(SimpleNamespace(qkv=(query, key, value), pattern=pattern, bias=bias))
        return csr_attention.sparse_attention(query, key, value, pattern, *args, bias=bias)

    monkeypatch.setattr(sparse_self_attention, "sparse_attention", record)
    return seen


def bigbird(block=16, length=128, **options):
    return ds.SparseSelfAttention(ds.BigBirdSparsityConfig(2, block, True), max_seq_length=length, **options)


def dense_attention(module, q, k, v, add=0, keep=True):
    length = q.shape[2]
    stored = element_mask(module.master_layout.cpu(), module.sparsity_config.block)[:, :length, :length]
    return masked_softmax(q @ k.mT / q.shape[3] ** 0.5 + add, stored & keep) @ v


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64], ids=str)
@pytest.mark.parametrize("block", [16, 32, 64, 128])
def test_attention_over_the_corner_of_the_layout(device, block, dtype):
    module = bigbird(block, 8 * block).to(device)
    module.master_layout[1, 2] = 0
    qkv = torch.randn(3, 2, 2, 5 * block, 32)
    assert_matches(module, lambda *qkv: dense_attention(module, *qkv), qkv, device, dtype)


@pytest.mark.parametrize("modes", [("add", "add"), ("add", "mul"), ("mul", "add"), ("mul", "mul")], ids=str)
def test_rpe_and_masks(device, modes):
    module = bigbird(key_padding_mask_mode=modes[0], attn_mask_mode=modes[1])
    padding, mask = (torch.randn(s).double() * (torch.rand(s) < 0.7) for s in ((2, 1, 1, 96), (1, 96, 96)))
    mask[0, 5] = 0 if modes[1] == "mul" else -torch.inf

    def reference(q, k, v, rpe):
        add, keep = rpe, True
        for term, mode in zip((padding, mask), modes):
            add, keep = (add + term, keep) if mode == "add" else (add, keep & (term != 0))
        return dense_attention(module, q, k, v, add, keep)

    def ours(q, k, v, rpe):
        return module(q, k.mT, v, rpe, padding.to(device), mask.to(device))

    assert_matches(ours, reference, [*torch.randn(3, 2, 2, 96, 16), torch.randn(1, 2, 96, 96)], device)


@pytest.mark.parametrize(
    "config, value, as_boolean",
    [
        (ds.FixedSparsityConfig(2), -10000.0, True),
        (ds.FixedSparsityConfig(2), -2.0, False),
        (ds.LocalSlidingWindowSparsityConfig(2), -torch.inf, True),
        (ds.LocalSlidingWindowSparsityConfig(2), -10000.0, False),  # the last rows see nothing but padding
    ],
)
def test_an_additive_mask_becomes_boolean_only_where_that_is_exact(device, calls, config, value, as_boolean):
    module, padding = ds.SparseSelfAttention(config, max_seq_length=128), torch.zeros(2, 128)
    padding[1, 70:] = value
    assert_matches(
        lambda *qkv: module(*qkv, key_padding_mask=padding.to(device)),
        lambda *qkv: dense_attention(module, *qkv, padding[:, None, None]),
        torch.randn(3, 2, 2, 128, 16), device, stages=3,
    )  # fmt: skip
    assert (calls[0].bias is None) == as_boolean


def test_a_boolean_mask_in_add_mode_adds_one_and_warns():
    module, q, mask = bigbird(), torch.randn(1, 2, 64, 16).double(), torch.rand(1, 64) < 0.5
    with pytest.warns(UserWarning, match="key_padding_mask_mode='mul'"):
        out = module(q, q, q, key_padding_mask=mask)
    torch.testing.assert_close(out, dense_attention(module, q, q, q, mask.double()))


def test_patterns_are_built_once_and_shared_only_between_equal_layouts(device, calls):
    q = torch.randn(1, 4, 128, 16, device=device, dtype=torch.float64)
    first, second = ds.SparseSelfAttention(), ds.SparseSelfAttention()
    first(q, q, q)
    first.master_layout.copy_(first.master_layout.clone())
    first.to(device)(q, q, q)
    second(q, q, q)
    assert calls[0].pattern is calls[1].pattern is calls[2].pattern and calls[0].pattern.shape == (1, 1, 128, 128)
    second.master_layout[0, 0, 5] = 1
    for module in (second, first):
        torch.testing.assert_close(module(q, q, q).cpu(), dense_attention(module, *[q.cpu()] * 3))


@pytest.mark.gpu
def test_on_a_gpu_the_call_is_fused_and_never_waits(calls):
    module, q = bigbird(key_padding_mask_mode="mul").cuda(), torch.randn(2, 2, 128, 32, device="cuda").half()
    padding = torch.ones(2, 128, device="cuda")
    expected = module(q, q, q, key_padding_mask=padding)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = module(q, q, q, key_padding_mask=padding)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(out, expected) and csr_attention.explain(q, q, q, calls[0].pattern).engine != "staged"


def test_get_ops_gives_the_same_attention(device):
    module, q = bigbird(), torch.randn(2, 2, 96, 16, device=device, dtype=torch.float64)
    sdd, dsd, softmax = module.get_ops(2, 96)
    torch.testing.assert_close(dsd(softmax(sdd(q, q), scale=0.25), q), module(q, q, q))
    assert module.get_ops(2, 96)[0] is sdd and torch.equal(module.get_layout(96), module.master_layout[:, :6, :6])


def test_a_used_module_can_be_copied_compiled_and_reloaded(device):
    q = torch.randn(1, 2, 128, 16, device=device, dtype=torch.float64)
    module, other = bigbird().to(device), bigbird().to(device)
    expected = module(q, q, q)
    assert not torch.allclose(other(q, q, q), expected)
    other.load_state_dict(module.state_dict())
    for twin in (
        other,
        copy.deepcopy(module),
        pickle.loads(pickle.dumps(module)),
        torch.compile(module, backend="eager"),
    ):
        torch.testing.assert_close(twin(q, q, q), expected)


def test_every_process_takes_the_layout_of_rank_0(monkeypatch):
    module, q, sent = bigbird(), torch.randn(1, 2, 128, 16).double(), []
    module(q, q, q)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_backend", lambda: "gloo")
    monkeypatch.setattr(torch.distributed, "broadcast", lambda layout, src: sent.append((layout.fill_(1), src)))
    for _ in range(2):
        torch.testing.assert_close(module(q, q, q), (q @ q.mT / 4).softmax(3) @ q)
    assert [src for _, src in sent] == [0]


@pytest.mark.parametrize("max_seq_length", [128, 2048, 4096])
def test_bert_layer_loads_an_upstream_state_dict(device, max_seq_length):
    state = {f"{name}.weight": torch.randn(32, 32) / 6 for name in ("query", "key", "value")}
    state |= {f"{name}.bias": torch.randn(32) for name in ("query", "key", "value")}
    state["sparse_self_attention.master_layout"] = layout = (torch.rand(2, 128, 128) < 0.6).long()
    config = SimpleNamespace(hidden_size=32, num_attention_heads=2)
    layer = ds.BertSparseSelfAttention(config, ds.FixedSparsityConfig(2), max_seq_length=max_seq_length)
    layer.load_state_dict(state)
    mask = torch.randn(2, 1, 1, 96).double()

    def reference(x):
        q, k, v = (
            (x @ state[f"{name}.weight"].double().T + state[f"{name}.bias"]).view(2, 96, 2, 16).transpose(1, 2)
            for name in ("query", "key", "value")
        )
        weights = masked_softmax(q @ k.mT / 4 + mask, element_mask(layout[:, :6, :6], 16))
        return (weights @ v).transpose(1, 2).reshape(2, 96, 32)

    layer.to(device, torch.float64)
    assert_matches(lambda x: layer(x, mask.to(device)), reference, [torch.randn(2, 96, 32)], device)
    assert layer.sparse_self_attention.max_seq_length == max_seq_length


def tiny_model(family, **options):
    transformers = pytest.importorskip("transformers")
    config = getattr(transformers, f"{family}Config")(
        vocab_size=50, hidden_size=32, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32,
        max_position_embeddings=32 if family == "Bert" else 34, initializer_range=0.2, **options,
    )  # fmt: skip
    return getattr(transformers, f"{family}ForMaskedLM")(config).double().eval()


@pytest.mark.parametrize("whole_model", [True, False])
@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
@pytest.mark.parametrize("family", ["Bert", "Roberta"])
def test_converted_model_matches_the_dense_one_under_the_same_mask(device, calls, family, implementation, whole_model):
    dense = Utils.extend_position_embedding(tiny_model(family, attn_implementation=implementation).to(device), 112)
    model, config = copy.deepcopy(dense), ds.FixedSparsityConfig(2, num_local_blocks=2)
    if whole_model:
        Utils.replace_model_self_attention_with_sparse_self_attention(model, 112, config)
    else:
        layers = model.base_model.encoder.layer
        Utils.replace_self_attention_layer_with_sparse_self_attention_layer(model.config, layers, config)
    attention = model.base_model.encoder.layer[0].attention.self
    assert isinstance(attention, ds.BertSparseSelfAttention)

    ids, lengths = torch.randint(3, 50, (2, 100), device=device), torch.tensor([[100], [60]], device=device)
    mask = (torch.arange(100, device=device) < lengths).long()
    pad_len, ids, mask, *_ = Utils.pad_to_block_size(16, ids, mask, None, None, None, model.config.pad_token_id, None)
    stored = element_mask(attention.sparse_self_attention.get_layout(112)[:1], 16).to(device)[None]
    for padding, keep in ((mask, stored & mask.bool()[:, None, None]), (None, stored.expand(2, -1, -1, -1))):
        additive = torch.where(keep, 0, -torch.inf).double()
        outputs = model(ids, padding, labels=ids), dense(ids, additive, labels=ids)
        grads = [torch.autograd.grad(o.loss, m.get_input_embeddings().weight) for o, m in zip(outputs, (model, dense))]
        torch.testing.assert_close((outputs[0].logits, grads[0]), (outputs[1].logits, grads[1]))
    assert Utils.unpad_sequence_output(pad_len, outputs[0].logits).shape == (2, 100, 50)
    assert all(call.bias is None for call in calls)


@pytest.mark.parametrize("family, reserved", [("Bert", 0), ("Roberta", 2)])
def test_positions_repeat_and_short_inputs_are_unchanged(family, reserved):
    model, ids = tiny_model(family), torch.randint(3, 50, (1, 32))
    old, before = model.base_model.embeddings.position_embeddings.weight, model(ids).logits
    new = Utils.extend_position_embedding(model, 70).base_model.embeddings.position_embeddings.weight
    assert torch.equal(new, torch.cat([old, old[reserved:], old[reserved : reserved + 6]])) and new.requires_grad
    assert model.config.max_position_embeddings == 70 + reserved and torch.equal(model(ids).logits, before)
    with pytest.raises(ValueError, match="must exceed the model's 70"):
        Utils.extend_position_embedding(model, 70)


def test_padding_and_tokenizer_helpers():
    ones, table = torch.ones(1, 3, dtype=torch.long), torch.nn.Embedding(10, 4)
    pad_len, *padded, embeds = Utils.pad_to_block_size(4, ones, ones, ones, ones, table(ones), 7, table)
    assert pad_len == 1 and [t[0, 3] for t in padded] == [7, 0, 0, 7] and torch.equal(embeds, table(padded[0]))
    assert Utils.pad_to_block_size(3, ones, None, None, None, None, 7, None) == (0, ones, None, None, None, None)
    assert Utils.unpad_sequence_output(0, embeds) is embeds
    tokenizer = Utils.update_tokenizer_model_max_length(SimpleNamespace(init_kwargs={}), 99)
    assert tokenizer.model_max_length == tokenizer.init_kwargs["model_max_length"] == 99


def attend(*shape, **options):
    return bigbird()(*torch.zeros(3, *shape), **options)


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: attend(1, 2, 40, 8), ValueError, "pad_to_block_size"),
        (lambda: attend(1, 2, 144, 8), ValueError, "max_seq_length is 128"),
        (lambda: attend(1, 2, 32, 8, attn_mask=torch.ones(32, 16)), ValueError, "attn_mask must be"),
        (lambda: bigbird(length=2048)(*torch.zeros(3, 1, 4, 512, 8)), ValueError, "num_heads"),
        (lambda: bigbird()(*torch.zeros(2, 1, 2, 32, 8), torch.zeros(1, 2, 32, 4)), NotImplementedError, "one shape"),
        (lambda: bigbird(attn_mask_mode="mask"), ValueError, "attn_mask_mode"),
        (lambda: bigbird().load_state_dict(bigbird(length=64).state_dict()), RuntimeError, "size mismatch"),
        (lambda: ds.BertSparseSelfAttention(SimpleNamespace(hidden_size=9, num_attention_heads=2)), ValueError, "9"),
        (lambda: Utils.extend_position_embedding(torch.nn.Linear(1, 1), 64), ValueError, ".bert or .roberta"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_decoder_is_refused():
    with pytest.raises(ValueError, match="is_decoder"):
        Utils.replace_model_self_attention_with_sparse_self_attention(tiny_model("Bert", is_decoder=True), 32)


def test_an_attention_with_more_than_three_projections_is_refused():
    model = tiny_model("Bert")
    model.bert.encoder.layer[1].attention.self.distance_embedding = torch.nn.Embedding(3, 16)
    with pytest.raises(ValueError, match="distance_embedding.weight"):
        Utils.replace_model_self_attention_with_sparse_self_attention(model, 32)
    assert not any(isinstance(module, ds.SparseSelfAttention) for module in model.modules())


@pytest.mark.parametrize("family", ["Bert", "Roberta"])
def test_a_converted_model_drops_no_keyword_or_hook(family):
    model = Utils.replace_model_self_attention_with_sparse_self_attention(tiny_model(family), 32)
    ids = torch.randint(3, 50, (1, 32))
    for name, value in {"output_attentions": True, "head_mask": torch.zeros(2), "cu_seq_lens_q": ids[0, :2]}.items():
        with pytest.raises(NotImplementedError, match=name):
            model(ids, **{name: value})
    before = model(ids, output_hidden_states=True, output_attentions=False, special_tokens_mask=ids, head_mask=None)
    assert len(before.hidden_states) == 3
    attention = model.base_model.encoder.layer[0].attention.self.sparse_self_attention
    attention.register_forward_hook(lambda module, args, out: -out)
    assert not torch.allclose(model(ids).logits, before.logits)


@pytest.mark.parametrize("step", ["get_ops", "transpose_key_for_scores", "transpose_mask_for_sparse"])
def test_a_step_of_forward_that_would_never_run_is_refused(step):
    module = type("Mine", (ds.SparseSelfAttention,), {step: lambda *args: None})()
    with pytest.raises(NotImplementedError, match=f"never calls Mine.{step}"):
        module(*torch.zeros(3, 1, 4, 64, 8))


def test_a_step_of_make_layout_that_would_never_run_is_refused():
    class Mine(ds.FixedSparsityConfig):
        def set_global_layout(self, h, layout):
            return layout.fill_(1)

    class Calling(Mine):
        def make_layout(self, seq_len):
            return self.set_global_layout(0, super().make_layout(seq_len))

    with pytest.raises(NotImplementedError, match="override make_layout"):
        Mine(2).make_layout(128)
    with pytest.warns(UserWarning, match="never calls Calling.set_global_layout"):
        assert Calling(2).make_layout(128).all()


def test_a_mode_that_is_set_later_is_checked():
    module = bigbird()
    module.attn_mask_mode = "mask"
    with pytest.raises(ValueError, match="attn_mask_mode"):
        module(*torch.zeros(3, 1, 2, 64, 8), attn_mask=torch.ones(64, 64))
