"""`register()` with no pattern: small random models against their own eager attention."""

import gc
import pickle
import weakref

import pytest
import torch
from observer import checkpointed, operations

import csr_attention
from csr_attention import Pattern, patterns

transformers = pytest.importorskip("transformers")

from small_models import (  # noqa: E402
    LENGTH,
    VOCABULARY,
    assert_same_step,
    build,
    close,
    full,
    generate,
    on,
    own,
    sparse,
    tokens,
)
from transformers import masking_utils  # noqa: E402

from csr_attention.integrations.transformers import Context, attention, register  # noqa: E402

SPARSE = ["deepseek", "glm", "minimax"]
DECODERS = ["gemma2", "gemma3", "gpt_oss", "qwen3", "mistral", "llama4", *SPARSE]
LENGTHS = [[1, 6, 5], [9, 3]]
POSITIONS = torch.stack([torch.cat([torch.arange(n) for n in row]) for row in LENGTHS])
BOUNDS = torch.tensor([0, 1, 7, 12, 21, 24], dtype=torch.int32)
PACKINGS = {
    "positions": {"position_ids": POSITIONS, "use_cache": False},
    "cached": {"position_ids": POSITIONS, "use_cache": True},
    "lengths": {"cu_seq_lens_q": BOUNDS, "cu_seq_lens_k": BOUNDS, "max_length_q": 9, "max_length_k": 9},
}


@pytest.fixture
def patterns_used(monkeypatch):
    used, attend = [], attention.sparse_attention
    monkeypatch.setattr(attention, "sparse_attention", lambda *a, **k: used.append(a[3]) or attend(*a, **k))
    return used


@pytest.mark.parametrize("padding", [None, "left", "right"])
@pytest.mark.parametrize("kind", [*DECODERS, "modernbert"])
def test_logits_and_gradients(device, kind, padding):
    inputs = tokens(padding)
    assert_same_step(own(kind, device), build(kind, "eager"), inputs, where=inputs["attention_mask"])


@pytest.mark.parametrize("kind", ["gemma3", "modernbert", "deepseek"])
def test_a_step_leaves_nothing_to_the_garbage_collector(kind, patterns_used):
    model, inputs = own(kind), tokens()
    model(**inputs)
    gc.disable()
    try:
        embedded = model.get_input_embeddings()(inputs["input_ids"])
        model(inputs_embeds=embedded, use_cache=False)[0].sum().backward()
        held = [weakref.ref(embedded)] + [weakref.ref(patterns_used[-1])] * (kind in SPARSE)
        del embedded, patterns_used[:]
        assert [each() for each in held] == [None] * len(held)
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_encoder_decoders(device, kind):
    inputs = tokens("right") | {"decoder_input_ids": torch.randint(3, VOCABULARY, (3, 7))}
    assert_same_step(own(kind, device), build(kind, "eager"), inputs)


@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("kind", [*DECODERS, "t5"])
def test_generate(device, kind, cache, padding):
    inputs = tokens(padding)
    if kind == "minimax" and padding:  # its indexer would choose blocks of nothing but padding
        inputs = tokens() | {"attention_mask": (torch.arange(LENGTH) > 0).long().expand(3, -1)}
    if (kind, cache) == ("llama4", "static"):
        pytest.skip("transformers cannot generate with chunks and a static cache")
    expected = generate(build(kind, "eager"), inputs, cache_implementation=cache)
    close(generate(own(kind, device), inputs, cache_implementation=cache), expected)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_a_named_engine_decodes_over_one_pattern_for_all_layers(device, cache, patterns_used):
    register("tested", engine="staged")
    inputs = tokens("left")
    found = generate(build("mistral", "tested").to(device), inputs, cache_implementation=cache)
    close(found, generate(build("mistral", "eager"), inputs))
    assert len(patterns_used) == 12 and all(a is b for a, b in zip(patterns_used[::2], patterns_used[1::2]))


@pytest.mark.parametrize("kind", ["mistral", "llama4", "deepseek"])
def test_a_prompt_can_be_read_in_chunks(device, kind):
    model, ids = own(kind, device), tokens()["input_ids"].to(device)
    first = model(ids[:, :7], use_cache=True)
    close(model(ids[:, 7:], past_key_values=first.past_key_values).logits, model(ids).logits[:, 7:])


def each_alone(kind, ids):
    model = build(kind, "eager")
    rows = [[model(part[None]).logits[0] for part in row.split(sizes)] for row, sizes in zip(ids, LENGTHS)]
    return torch.stack([torch.cat(row) for row in rows])


@pytest.mark.parametrize("packing", PACKINGS)
@pytest.mark.parametrize("kind", ["gemma2", "gemma3", "gpt_oss", "qwen3", "mistral", "modernbert", "deepseek", "glm"])
def test_each_packed_document_gives_what_it_gives_alone(device, kind, packing):
    ids = tokens()["input_ids"][:2]
    close(own(kind, device)(**on(device, {"input_ids": ids} | PACKINGS[packing])).logits, each_alone(kind, ids))


@pytest.mark.parametrize("bounds", [[0, 3, 12, 20], [0, 3, 12, 16, 24]], ids=["without padding", "with it"])
def test_lengths_may_count_the_padding_or_not(bounds):
    ids, keep = tokens()["input_ids"][:2], torch.arange(LENGTH) >= torch.tensor([[0], [4]])
    logits = own("llama")(ids, attention_mask=keep, cu_seq_lens_q=torch.tensor(bounds)).logits
    alone = build("llama", "eager")
    close(logits[keep], torch.cat([alone(part[None]).logits[0] for part in ids[keep].split([3, 9, 8])]))


@pytest.mark.parametrize(
    ("kind", "inputs", "message"),
    [
        ("minimax", PACKINGS["positions"], "give each document a row"),
        ("llama", {"cu_seq_lens_q": BOUNDS * 2}, "must rise to the number of tokens"),
        ("llama", {"cu_seq_lens_q": BOUNDS, "cu_seq_lens_k": torch.tensor([0, 12, 24])}, "same lengths for both"),
        ("llama", {"cu_seq_lens_k": BOUNDS}, "same lengths for both"),
        ("llama", {"block_indices": torch.zeros(2, 1, LENGTH, 1, dtype=torch.long)}, "index_block_size"),
    ],
)
def test_what_cannot_be_honoured_raises(kind, inputs, message):
    with pytest.raises(NotImplementedError, match=message):
        own(kind)(tokens()["input_ids"][:2], **inputs)


def test_chosen_keys_of_the_wrong_shape_are_refused():
    with pytest.raises(ValueError, match=r"indices must be integers, \[3, 12, chosen\]"):
        own("llama")(**tokens(), indices=torch.zeros(3, 5, 2, dtype=torch.long))


def test_layers_that_share_a_choice_share_its_pattern(patterns_used):
    own("glm")(**tokens())
    assert patterns_used[0] is patterns_used[1]


PREFIX = torch.tensor([2, 5, 0])
IMAGES = torch.tensor([[-1, 0, 0, 0, -1, -1, 1, 1, -1, 0, -1, -1]]).expand(3, -1)
WHOLE_IMAGES = torch.tensor([[-1, 0, 0, 0, -1, -1, 1, 1, 2, 2, 2, 2]]).expand(3, -1)
RULES = {
    "prefix": {"or_mask_function": lambda b, h, i, j: j < PREFIX[b]},
    "even": {"and_mask_function": lambda b, h, i, j: (i - j) % 2 == 0},
    "window": {"and_mask_function": masking_utils.sliding_window_overlay(2)},
    "interleaved": {"and_mask_function": masking_utils.packed_sequence_mask_function(IMAGES)},
    "images in pieces": {"block_sequence_ids": IMAGES},
    "images": {"block_sequence_ids": WHOLE_IMAGES},
    "images in a window": {
        "or_mask_function": masking_utils.blockwise_overlay(WHOLE_IMAGES),
        "and_mask_function": masking_utils.sliding_window_overlay(2),
    },
    "documents": {"and_mask_function": masking_utils.packed_sequence_mask_function(WHOLE_IMAGES.cummax(1).values)},
    "either window": {"or_mask_function": masking_utils.sliding_window_bidirectional_overlay(2)},
}


@pytest.mark.parametrize("create", [masking_utils.create_causal_mask, masking_utils.create_sliding_window_causal_mask])
@pytest.mark.parametrize("rule", RULES)
def test_other_mask_functions(create, rule):
    def logits(model):
        embeddings = model.get_input_embeddings()(ids)
        mask = create(model.config, embeddings, None, None, **RULES[rule])
        return model(inputs_embeds=embeddings, attention_mask=mask).logits

    ids = tokens()["input_ids"]
    close(logits(own("mistral")), logits(build("mistral", "eager")))


@pytest.mark.parametrize("rule", ["window", "even"])
def test_chosen_blocks_under_other_mask_functions(rule):
    model, query, blocks = own("minimax"), torch.randn(3, 4, LENGTH, 16), torch.randint(-1, 6, (3, 1, LENGTH, 3))
    mask = masking_utils.create_causal_mask(model.config, query[:, 0], None, None, **RULES[rule])
    attend = transformers.AttentionInterface()[model.config._attn_implementation]
    out, _ = attend(model.model.layers[0].self_attn, query, query, query, mask, block_indices=blocks)
    i, j = torch.arange(LENGTH)[:, None], torch.arange(LENGTH)
    keep = (blocks[..., None] == j // 2).any(3) & (j <= i) & RULES[rule]["and_mask_function"](0, 0, i, j)
    close(out.transpose(1, 2), torch.nn.functional.scaled_dot_product_attention(*[query.double()] * 3, keep))


@pytest.mark.parametrize("make_pattern", [None, full])
@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_four_dimensional_mask(kind, additive, make_pattern):
    """Gemma 2 caps its scores before it adds the mask."""
    keep = (torch.rand(3, 1, LENGTH, LENGTH) < 0.5) | torch.eye(LENGTH, dtype=torch.bool)
    added = (torch.randn(keep.shape) * additive).masked_fill(~keep, torch.finfo(torch.float32).min)
    ids = tokens()["input_ids"]
    expected = build(kind, "eager")(ids, attention_mask=added).logits
    close(sparse(kind, "cpu", make_pattern)(ids, attention_mask=added if additive else keep).logits, expected)


def test_a_mask_that_does_not_cover_the_scores_is_refused():
    with pytest.raises(ValueError, match=r"attention_mask must broadcast to the scores, \[3, 4, 12, 12\]"):
        own("llama")(tokens()["input_ids"], attention_mask=torch.zeros(3, 1, LENGTH, LENGTH - 1))


@pytest.mark.parametrize("padding", [None, "right"])
def test_a_bidirectional_mask_made_for_one_query_serves_all(padding):
    """As BridgeTower makes it."""

    def states(model):
        embeddings = model.bert.embeddings(ids)
        mask = masking_utils.create_bidirectional_mask(model.config, embeddings[:, :1], keep if padding else None)
        return model.bert.encoder(embeddings, attention_mask=mask).last_hidden_state

    ids, keep = tokens(padding).values()
    close(states(own("bert")), states(build("bert", "eager")))


def test_a_position_bias_is_read_in_place(monkeypatch):
    monkeypatch.delattr(Pattern, "gather")
    inputs = tokens() | {"decoder_input_ids": torch.randint(3, VOCABULARY, (3, 7))}
    assert_same_step(own("t5"), build("t5", "eager"), inputs)


@pytest.mark.parametrize(
    ("kind", "inputs"),
    [("gemma3", "padded"), ("llama4", "padded"), ("modernbert", "padded"), ("qwen3", "packed"), ("bert", "packed")],
)
def test_masks_become_compact_patterns(kind, inputs, monkeypatch):
    """A mask of queries by keys would take 16 GiB."""
    n, used = 1 << 17, []
    monkeypatch.setattr(attention, "sparse_attention", lambda q, k, v, pattern, **_: used.append(pattern) or q)
    sizes = {"hidden_size": 16, "num_attention_heads": 1, "max_position_embeddings": n}
    sizes |= {} if "bert" in kind else {"num_key_value_heads": 1}
    place = torch.arange(n)[None]
    inputs = {"attention_mask": place > 1} if inputs == "padded" else {"position_ids": place % 5000, "use_cache": False}
    with torch.no_grad():
        own(kind, **sizes).base_model(place % VOCABULARY, **inputs)
    assert len(used) == 2 and max(pattern.nbytes for pattern in used) < 16 * n


def test_images_need_no_question_about_every_pair(monkeypatch, patterns_used):
    monkeypatch.delattr(patterns, "from_rule")
    model = own("llama")
    embeddings = model.get_input_embeddings()(tokens()["input_ids"])
    mask = masking_utils.create_causal_mask(model.config, embeddings, None, None, **RULES["images in a window"])
    model(inputs_embeds=embeddings, attention_mask=mask)
    assert patterns_used[0].to_dense()[0, 0, 9].nonzero().flatten().tolist() == [8, 9, 10, 11]


def test_a_token_outside_every_image_may_see_nothing(patterns_used):
    model, only_images = own("llama"), masking_utils.blockwise_overlay(WHOLE_IMAGES)
    embeddings = model.get_input_embeddings()(tokens()["input_ids"])
    mask = masking_utils.create_causal_mask(model.config, embeddings, None, None, and_mask_function=only_images)
    model(inputs_embeds=embeddings, attention_mask=mask)
    assert torch.equal(patterns_used[0].to_dense()[0, 0].any(1), WHOLE_IMAGES[0] >= 0)


def test_passes_of_one_size_share_their_patterns(patterns_used):
    model = own("gemma3")
    for padding in (None, "left"):
        model(**tokens(padding))
    assert patterns_used[:2] == patterns_used[2:] and patterns_used[0] is not patterns_used[1]


def test_none_leaves_a_layer_as_it_is(device):
    def narrow_first(context):
        return None if context.layer else patterns.window(context.num_queries, 3)

    inputs = tokens()
    ours = sparse("qwen3", device, narrow_first, layer_types=["full_attention"] * 2)
    assert_same_step(ours, build("qwen3", "eager"), inputs)


@pytest.mark.parametrize("kind", SPARSE)
def test_a_pattern_narrows_a_models_choice(kind):
    inputs = tokens()
    close(generate(sparse(kind, "cpu", full), inputs, cache_implementation="static"), generate(own(kind), inputs))
    alone = sparse(kind, "cpu", lambda context: patterns.window(LENGTH, 0))
    assert not torch.allclose(alone(**inputs).logits, own(kind)(**inputs).logits, atol=0.01)


def test_a_pattern_can_restart_in_each_document(device):
    def window_and_sink(context):
        row = torch.arange(context.num_queries, device=context.device)[None]
        first = row * 0 if context.document_starts is None else context.document_starts
        starts = torch.stack([first, (row - 1).clamp(min=0).expand_as(first)], dim=2)
        stops = torch.stack([first + 1, (row + 1).expand_as(first)], dim=2)
        return patterns.ranges(starts[:, None], stops[:, None])

    model, ids = sparse("llama", device, window_and_sink), tokens()["input_ids"][:2].to(device)
    for order in ([0, 1], [1, 0]):
        logits = model(ids[order], position_ids=POSITIONS[order].to(device)).logits[order]
        for found, row, sizes in zip(logits, ids, LENGTHS):
            close(found, torch.cat([model(part[None]).logits[0] for part in row.split(sizes)]))


def test_a_context_is_still_a_tuple_of_six():
    fields = (1, 2, 1, 0, torch.device("cpu"), None)
    context = Context(*fields, document_starts=torch.tensor([[1]]))
    assert context == fields and Context(*fields).document_starts is None
    for copy in (context._replace(layer=3), pickle.loads(pickle.dumps(context))):
        assert len(copy) == 6 and copy.document_starts.tolist() == [[1]]


@pytest.mark.parametrize("kind", ["mistral", "deepseek"])
def test_selective_checkpointing(device, kind):
    inputs = on(device, {"position_ids": POSITIONS, "use_cache": False})
    embeddings, model = torch.randn(2, LENGTH, 64, device=device, requires_grad=True), own(kind, device)

    def step(x):
        return model(inputs_embeds=x, **inputs).logits.sin().sum()

    close(*(torch.autograd.grad(loss, embeddings)[0] for loss in (step(embeddings), checkpointed(step, embeddings))))


@pytest.mark.parametrize("window", [None, 4])
def test_a_decoded_token_reads_no_value_on_the_host(window):
    model = own("mistral", sliding_window=window)
    with torch.no_grad():
        cache, token = model(**tokens()).past_key_values, torch.ones(3, 1, dtype=torch.long)
        seen = str(operations(lambda: model(token, past_key_values=cache)))
    assert "scaled_dot_product" in seen and "_local_scalar_dense" not in seen and "is_nonzero" not in seen


@pytest.mark.gpu
def test_a_decoded_token_in_half_precision_needs_no_plan_of_cudnns():
    model, ids = own("mistral", "cuda").half(), tokens()["input_ids"].cuda()
    with torch.no_grad():
        cache, logits = model(ids[:, :-1]).past_key_values, []
        seen = str(operations(lambda: logits.append(model(ids[:, -1:], past_key_values=cache).logits)))
        expected = build("mistral", "eager").double()(ids.cpu()).logits[:, -1:]
    assert "cudnn" not in seen
    assert (logits[0].cpu() - expected).abs().max() < 0.01 * expected.abs().max()


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "is_static"), [("llama", True), ("mistral", True), ("deepseek", False)])
def test_a_decoded_token_does_not_wait_for_the_gpu(kind, is_static):
    model, (ids, keep) = own(kind, "cuda"), on("cuda", tokens("left")).values()
    cache = transformers.StaticCache(model.config, LENGTH) if is_static else None
    with torch.no_grad():
        cache = model(ids[:, :-2], attention_mask=keep[:, :-2], past_key_values=cache).past_key_values
        model(ids[:, -2:-1], attention_mask=keep[:, :-1], past_key_values=cache)
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with pytest.warns(UserWarning, match="synchronizing") as waits:
                logits = model(ids[:, -1:], attention_mask=keep, past_key_values=cache).logits
                logits.cpu()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        ours = [wait for wait in waits if wait.filename.startswith(csr_attention.__path__[0])]
        assert not ours  # a full sliding cache waits in transformers' own code
        close(logits, model(ids, attention_mask=keep).logits[:, -1:])
