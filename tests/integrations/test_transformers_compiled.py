"""Models that follow their own mask compile into one graph."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

from small_models import LENGTH, build, close, generate, on, own, tokens  # noqa: E402

POSITIONS = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 5, 6]])


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()


def counting(graphs):
    return lambda graph, inputs: graphs.append(graph) or graph


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gemma3", "gpt_oss", "deepseek", "glm", "minimax", "t5"])
def test_generate_with_a_static_cache(device, kind):
    """`generate` makes the masks outside the graph. Our steps need no more graphs than eager attention's."""
    counts, results, inputs = [], [], tokens(None if kind == "minimax" else "left")
    options = {"experts_implementation": "batched_mm"} if kind == "gpt_oss" else {}
    for model in (own(kind, device, **options), build(kind, "eager", **options)):
        torch.compiler.reset()
        config = transformers.CompileConfig(fullgraph=True, backend=counting(graphs := []), mode=None)
        config._compile_all_devices = True
        results.append(
            generate(model, inputs, cache_implementation="static", compile_config=config, disable_compile=False)
        )
        counts.append(len(graphs))
    close(*results)
    assert 0 < counts[0] <= counts[1]


@pytest.mark.parametrize("kind", ["llama", "mistral", "llama4", "deepseek", "minimax"])
def test_a_prompt_and_its_steps_with_the_masks_inside_the_graph(device, kind):
    model, inputs = own(kind, device), on(device, tokens("right"))
    compiled, ids, keep = torch.compile(model, fullgraph=True, backend="eager"), *inputs.values()
    cache, parts = transformers.StaticCache(model.config, LENGTH), []
    with torch.no_grad():
        for part in (slice(0, 9), slice(9, 10), slice(10, 11), slice(11, 12)):
            parts.append(compiled(ids[:, part], attention_mask=keep, past_key_values=cache).logits)
        close(torch.cat(parts, dim=1)[keep.bool()], model(**inputs).logits[keep.bool()])


@pytest.mark.parametrize(
    ("kind", "packing"),
    [
        ("gemma2", {"position_ids": POSITIONS}),
        ("gemma3", {"position_ids": POSITIONS}),
        ("deepseek", {"position_ids": POSITIONS}),
        ("llama", {"cu_seq_lens_q": torch.tensor([0, 5, 12]), "cu_seq_lens_k": torch.tensor([0, 5, 12])}),
    ],
)
def test_a_packed_training_step(device, kind, packing):
    model, ids = own(kind, device), tokens()["input_ids"][:1]
    inputs = on(device, {"input_ids": ids, "labels": ids, "use_cache": False} | packing)
    losses = torch.compile(model, fullgraph=True, backend="aot_eager")(**inputs).loss, model(**inputs).loss
    close(*losses)
    close(*(torch.autograd.grad(loss, model.get_input_embeddings().weight)[0] for loss in losses))


@pytest.mark.parametrize("kind", ["modernbert", "deepseek"])
def test_a_model_that_hands_its_positions_to_nothing_still_keeps_documents_apart(kind):
    model, inputs = own(kind), {"input_ids": tokens()["input_ids"], "position_ids": POSITIONS, "use_cache": True}
    close(torch.compile(model, backend="eager")(**inputs).logits, model(**inputs).logits)


def test_keys_that_were_chosen_across_documents_are_refused():
    compiled = torch.compile(own("deepseek"), fullgraph=True, backend="eager")
    with pytest.raises(RuntimeError, match="without knowing where documents begin"):
        compiled(tokens()["input_ids"][:1], cu_seq_lens_q=torch.tensor([0, 5, 12]), use_cache=False)
