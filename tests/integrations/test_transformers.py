"""Small random models over a pattern, against the same models with transformers' own attention in float64."""

import pytest
import torch

from csr_attention import Pattern, patterns

transformers = pytest.importorskip("transformers")

from small_models import (  # noqa: E402
    LAYERS,
    LENGTH,
    VOCABULARY,
    assert_same_step,
    build,
    close,
    full,
    generate,
    on,
    reference,
    sparse,
    tokens,
    window_and_sink,
)
from transformers import masking_utils  # noqa: E402

from csr_attention.integrations.transformers import context as context_module  # noqa: E402
from csr_attention.integrations.transformers import register  # noqa: E402


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama", "mistral", "qwen2"])
def test_a_full_pattern_matches_sdpa(device, kind, padding):
    inputs = tokens(padding)
    assert_same_step(sparse(kind, device), reference(kind), inputs, where=inputs["attention_mask"])


@pytest.mark.parametrize("kind", ["bert", "llama", "mistral"])
def test_a_query_sees_what_both_pattern_and_model_allow(device, kind):
    listed = (torch.rand(3, 4, LENGTH, LENGTH) < 0.4) | torch.eye(LENGTH, dtype=torch.bool)
    inputs = tokens("right")
    allowed = {"bert": listed, "llama": listed.tril(), "mistral": listed.tril().triu(-3)}[kind]
    dense = inputs | {"attention_mask": allowed & inputs["attention_mask"].bool()[:, None, None]}
    ours = sparse(kind, device, lambda context: Pattern.from_dense(listed))
    assert_same_step(ours, reference(kind), inputs, dense, where=inputs["attention_mask"])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["gpt2", "llama", "mistral", "qwen2"])
def test_generate_matches_sdpa(device, kind, cache):
    inputs = tokens("left")
    close(generate(sparse(kind, device), inputs, cache_implementation=cache), generate(reference(kind), inputs))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_cache_does_not_change_what_a_pattern_means(device, kind, cache):
    """The sliding cache drops the sink, and the oldest key it still holds must not take that role."""
    model, inputs = sparse(kind, device, window_and_sink), tokens()
    close(generate(model, inputs, cache_implementation=cache), generate(model, inputs, use_cache=False))


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_a_prompt_can_be_read_in_chunks(device, kind):
    model, ids = sparse(kind, device, window_and_sink), tokens()["input_ids"].to(device)
    first = model(ids[:, :7], use_cache=True)
    close(model(ids[:, 7:], past_key_values=first.past_key_values).logits, model(ids).logits[:, 7:])


def test_beam_search_matches_sdpa(device):
    inputs = tokens("left")
    close(generate(sparse("llama", device), inputs, num_beams=2), generate(reference("llama"), inputs, num_beams=2))


def test_a_compiled_model_follows_each_new_mask(device):
    model = sparse("llama", device, num_hidden_layers=1)
    compiled = torch.compile(model, backend="eager")
    for padding in ("left", "right"):
        inputs = on(device, tokens(padding))
        close(compiled(**inputs).logits, model(**inputs).logits)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_packed_sequences_do_not_see_each_other(device, kind):
    model, ids = sparse(kind, device), tokens()["input_ids"][:2]
    positions = torch.stack([torch.cat([torch.arange(n), torch.arange(LENGTH - n)]) for n in (5, 9)])
    logits = model(ids.to(device), position_ids=positions.to(device), use_cache=False).logits
    close(logits[0, 5:], reference(kind)(ids[:1, 5:]).logits[0])
    close(logits[1, 9:], reference(kind)(ids[1:, 9:]).logits[0])


@pytest.mark.parametrize("extras", [{}, {"position_ids": torch.arange(6).repeat(1, 2)}], ids=list)
def test_flash_style_lengths_are_honoured(device, extras):
    model, ids = sparse("llama", device), tokens()["input_ids"][:1]
    packed = {"input_ids": ids, "cu_seq_lens_q": torch.tensor([0, 6, 12]), "use_cache": False}
    logits = model(**on(device, packed | extras)).logits
    close(logits.view(2, 6, -1), reference("llama")(ids.view(2, 6)).logits)


def test_a_rule_written_for_single_positions_is_honoured(device):
    def logits(model):
        prefix = torch.tensor([2, 5, 0], device=model.device)
        embeddings = model.get_input_embeddings()(ids.to(model.device))
        mask = masking_utils.create_causal_mask(
            model.config, embeddings, None, None, or_mask_function=lambda b, h, i, j: torch.stack([j < prefix[b]]).all()
        )
        return model(inputs_embeds=embeddings, attention_mask=mask).logits

    ids = tokens()["input_ids"]
    close(logits(sparse("llama", device)), logits(reference("llama")))


@pytest.mark.parametrize("additive", [False, True])
def test_a_four_dimensional_mask_is_honoured(device, additive):
    keep = (torch.rand(3, 1, LENGTH, LENGTH) < 0.5) | torch.eye(LENGTH, dtype=torch.bool)
    mask = torch.randn(keep.shape).masked_fill(~keep, torch.finfo(torch.float32).min) if additive else keep
    inputs = tokens() | {"attention_mask": mask}
    dense = inputs | {"attention_mask": mask.double() if additive else mask}
    assert_same_step(sparse("llama", device), reference("llama"), inputs, dense)


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_encoder_decoders_match_sdpa(device, kind):
    inputs = tokens("right")
    decoder = {"decoder_input_ids": torch.randint(3, VOCABULARY, (3, 7))}
    assert_same_step(sparse(kind, device), reference(kind), inputs | decoder)
    close(generate(sparse(kind, device), inputs), generate(reference(kind), inputs))


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_cross_attention_has_no_query_position_even_at_equal_lengths(kind):
    starts = []
    model = sparse(kind, "cpu", lambda context: starts.append(context.query_start) or full(context))
    model(**tokens(), decoder_input_ids=tokens()["input_ids"])
    assert starts[-1] is None
    assert set(starts[:-1]) == {0}


def test_learnt_sinks_match_eager(device):
    assert_same_step(sparse("gpt_oss", device), build("gpt_oss", "eager"), tokens())


def test_a_model_that_makes_no_mask(device):
    def logits(implementation, device):
        config = transformers.Dinov2Config(**LAYERS, image_size=16, patch_size=4, attn_implementation=implementation)
        torch.manual_seed(1)
        return transformers.Dinov2Model(config).eval().to(device)(torch.randn(2, 3, 16, 16).to(device)).pooler_output

    register("tested", full)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        close(logits("tested", device), logits("sdpa", "cpu"))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_with_dropout(device, reentrant):
    def gradients(checkpointed):
        model = sparse("gpt2", device, attn_pdrop=0.3).train()
        if checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        torch.manual_seed(2)
        model(**inputs, labels=inputs["input_ids"], use_cache=False).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    inputs = on(device, tokens("right"))
    for found, expected in zip(gradients(True), gradients(False)):
        close(found, expected)


def test_attention_dropout_applies_only_while_training(device):
    model, inputs = sparse("llama", device, attention_dropout=0.5), tokens()
    evaluated = model(**on(device, inputs)).logits
    close(evaluated, reference("llama")(**inputs).logits)
    assert not torch.allclose(model.train()(**on(device, inputs)).logits, evaluated, atol=0.01)


def test_equal_contexts_build_once(device):
    contexts = []
    model = sparse("llama", device, lambda context: contexts.append(context) or full(context))
    for padding in (None, "left", None, "right", "left"):
        model(**on(device, tokens(padding)))
    assert [context[:4] for context in contexts] == [(LENGTH, LENGTH, 0, 0), (LENGTH, LENGTH, 0, 1)] * 3
    assert contexts[0].key_padding_mask is None
    assert torch.equal(contexts[2].key_padding_mask.cpu(), tokens("left")["attention_mask"].bool())
    assert contexts[0].device == model.device


def test_layers_can_share_one_build():
    contexts = []
    register("tested", lambda context: contexts.append(context) or full(context), per_layer=False)
    generate(build("llama", "tested"), tokens(), max_new_tokens=2, cache_implementation="static")
    assert [context[:4] for context in contexts] == [(LENGTH, LENGTH, 0, None), (1, LENGTH + 1, LENGTH, None)]


def test_layers_share_equal_patterns_and_old_ones_are_forgotten(monkeypatch):
    monkeypatch.setattr(context_module, "MOST_ENTRIES", 100)
    cache = context_module.PatternCache(lambda context: patterns.window(context.num_queries, context.layer % 2))

    def get(n, layer):
        return cache.get(context_module.Context(n, n, 0, layer, torch.device("cpu"), None), None)

    first = get(50, 0)
    assert get(50, 2) is first
    assert get(50, 1).nnz == 99
    recent = [get(n, 0) for n in range(51, 55)]
    assert all(get(n, 0) is pattern for n, pattern in zip(range(51, 55), recent))
    assert get(50, 0) is not first


def test_no_mask_of_queries_by_keys_is_built(device):
    """One would take 64 GiB."""
    n = 1 << 18
    sizes = {"hidden_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 1}
    model = sparse("mistral", device, window_and_sink, **sizes)
    ids = torch.randint(VOCABULARY, (1, n), device=device)
    with torch.no_grad():
        logits = model(ids, attention_mask=torch.arange(n, device=device)[None] > 1, use_cache=False).logits
        tail = model(ids[:, -8:], position_ids=torch.arange(n - 8, n, device=device)[None]).logits
    close(logits[:, -4:], tail[:, -4:])


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llama", {"output_attentions": True}, "output_attentions"),
        ("bloom", {}, "computes with its attention mask"),
    ],
)
def test_what_cannot_be_honoured_raises(kind, options, message):
    with pytest.raises(NotImplementedError, match=message):
        sparse(kind, "cpu")(**tokens("left"), **options)


def test_a_model_with_attention_code_of_its_own_names_a_remedy_that_works():
    register()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

    def git(implementation):
        config = transformers.GitConfig(**sizes, vocab_size=VOCABULARY, vision_config=sizes)
        return transformers.AutoModel.from_config(config, attn_implementation=implementation)

    with pytest.raises(NotImplementedError, match="GitConfig have attention code of their own"):
        git("csr")
    assert git({"": "eager", "vision_config": "csr"}).image_encoder.config._attn_implementation == "csr"


def test_a_mask_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match="one value for each key"):
        sparse("bert", "cpu")(tokens()["input_ids"], attention_mask=torch.ones(3, LENGTH - 1))


def test_bad_builders_are_explained():
    with pytest.raises(TypeError, match="must return a Pattern"):
        sparse("llama", "cpu", lambda context: torch.eye(LENGTH))(**tokens())
    with pytest.raises(ValueError, match="num_keys=context.num_keys"):
        generate(sparse("llama", "cpu", lambda context: patterns.causal(context.num_queries)), tokens())
    with pytest.raises(TypeError, match="make_pattern must be a function"):
        register("tested", patterns.full(4))


@pytest.mark.parametrize("name", ["sdpa", "eager", "my_flash", "owner/repository", ""])
def test_names_that_transformers_interprets_are_refused(name):
    with pytest.raises(ValueError, match="choose another"):
        register(name, full)
