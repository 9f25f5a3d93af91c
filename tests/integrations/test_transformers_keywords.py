"""Each keyword that reaches the attention function is honoured or refused."""

import pytest
import torch
from observer import checkpointed, operations

transformers = pytest.importorskip("transformers")

from small_models import LENGTH, build, close, on, reference, sparse, tokens, window_and_sink  # noqa: E402


def attend(model, query, **keywords):
    function = transformers.AttentionInterface()["tested"]
    return function(model.model.layers[0].self_attn, query, query, query, None, **keywords)[0].transpose(1, 2)


@pytest.mark.parametrize("name", ["s_aux", "sinks"])
def test_sinks_under_either_name(device, name):
    query, sinks = torch.randn(2, 4, LENGTH, 16, dtype=torch.float64), torch.randn(4, dtype=torch.float64) + 4
    scores = (query @ query.mT / 4).masked_fill(~torch.ones(LENGTH, LENGTH).tril().bool(), -torch.inf)
    weights = torch.cat([scores, sinks[:, None, None].expand(2, 4, LENGTH, 1)], dim=3).softmax(3)[..., :-1]
    close(
        attend(sparse("llama", device), query.float().to(device), **{name: sinks.float().to(device)}), weights @ query
    )


def test_a_window_without_a_mask_is_refused_only_in_a_causal_layer():
    """DiffusionGemma's decoder names one, and sees all of its cache and canvas."""
    model, query = sparse("llama", "cpu"), torch.randn(2, 4, LENGTH, 16)
    close(attend(model, query, sliding_window=2, is_causal=False), (query @ query.mT / 4).softmax(3) @ query)
    with pytest.raises(NotImplementedError, match="no mask that places them"):
        attend(model, query, sliding_window=2)


@pytest.mark.parametrize(
    "keywords", [{"alibi_slopes": torch.ones(4)}, {"gates": (torch.ones(1), None)}, {"score_mod": abs}], ids=list
)
def test_an_unknown_tensor_or_a_known_change_is_refused(keywords):
    with pytest.raises(NotImplementedError, match=next(iter(keywords))):
        sparse("llama", "cpu")(**tokens(), **keywords)


def test_a_number_that_the_models_own_attention_takes_is_refused(monkeypatch):
    model = sparse("llama", "cpu")
    monkeypatch.setitem(globals(), "eager_attention_forward", lambda *inputs, temperature: None)
    layer = model.model.layers[0].self_attn
    layer.__class__ = type("Tempered", (type(layer),), {})
    with pytest.raises(NotImplementedError, match="temperature"):
        model(**tokens(), temperature=2.0)


def test_what_is_meant_for_other_parts_passes():
    inputs, zeros = tokens(), torch.zeros(3, LENGTH, dtype=torch.long)
    extras = {"num_items_in_batch": torch.tensor(9), "token_type_ids": zeros, "shift_labels": zeros, "step": 3}
    close(sparse("llama", "cpu")(**inputs, **extras, unused=None).logits, reference("llama")(**inputs).logits)


@pytest.mark.parametrize("extras", ["none", "use_cache", "attention_mask"])
@pytest.mark.parametrize("kind", ["gpt_oss", "opt", "llama", "bert", "modernbert"])
def test_each_packed_document_gives_what_it_gives_alone(device, kind, extras):
    ids, lengths = tokens()["input_ids"][:2], [[1, 6, 5], [9, 3]]
    positions = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in lengths])
    inputs = {"input_ids": ids, "position_ids": positions, "use_cache": extras == "use_cache"}
    inputs |= {"attention_mask": torch.ones_like(ids)} if extras == "attention_mask" else {}
    logits, alone = sparse(kind, device)(**on(device, inputs)).logits, build(kind, "eager")
    for row, sizes in enumerate(lengths):
        close(logits[row], torch.cat([alone(document[None]).logits[0] for document in ids[row].split(sizes)]))


def test_padding_neither_ends_a_document_nor_joins_two(device):
    ids, keep = tokens()["input_ids"][:1, :8], torch.tensor([[0, 1, 1, 0, 1, 0, 1, 1]]).bool()
    inputs = {"input_ids": ids, "attention_mask": keep, "position_ids": torch.tensor([[1, 0, 1, 0, 2, 0, 0, 1]])}
    logits = sparse("llama", device)(**on(device, inputs)).logits.cpu()
    close(logits[keep], torch.cat([reference("llama")(part[None]).logits[0] for part in ids[keep].split([3, 2])]))


@pytest.mark.parametrize(("kind", "positions"), [("llama", [0, 1, 1, 1, 2, 7]), ("modernbert", [3, 0, 5, 1, 4, 2])])
def test_positions_that_repeat_skip_or_are_shuffled_are_one_document(kind, positions):
    inputs = {"input_ids": tokens()["input_ids"][:, :6], "position_ids": torch.tensor([positions])}
    close(sparse(kind, "cpu")(**inputs).logits, reference(kind)(**inputs).logits)


def test_sequence_numbers_mark_documents():
    ids = tokens()["input_ids"][:1]
    logits = sparse("llama", "cpu")(ids, seq_idx=torch.arange(LENGTH)[None] // 6).logits
    close(logits.view(2, 6, -1), reference("llama")(ids.view(2, 6)).logits)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_documents_after_cached_tokens(device, kind):
    model, ids = sparse(kind, device), tokens()["input_ids"].to(device)
    positions = torch.tensor([[0, 1, 2, 3, 4, 5, 6, 0, 1, 2, 3]], device=device)
    cache = model(ids[:, :5]).past_key_values
    logits = model(ids[:, 5:11], position_ids=positions[:, 5:], past_key_values=cache).logits
    close(logits, torch.cat([model(ids[:, :7]).logits[:, 5:], model(ids[:, 7:11]).logits], dim=1))
    with pytest.warns(UserWarning, match="cached tokens"):
        model(ids[:, 11:], position_ids=positions[:, 4:5], past_key_values=cache)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_dispatch_modes_see_nothing_of_the_patterns(device, kind):
    inputs = on(device, tokens("right") | {"position_ids": torch.arange(LENGTH)[None] % 6, "use_cache": False})
    embeddings = torch.randn(*inputs.pop("input_ids").shape, 64, device=device, requires_grad=True)

    def on_a_new_model():
        model = sparse(kind, device, window_and_sink)
        return lambda x: model(inputs_embeds=x, **inputs).logits.sin().sum()

    step = on_a_new_model()
    assert operations(lambda: step(embeddings)) == operations(lambda: step(embeddings))
    losses = step(embeddings), checkpointed(on_a_new_model(), embeddings)
    close(*(torch.autograd.grad(loss, embeddings)[0] for loss in losses))
