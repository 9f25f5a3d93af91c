"""Small random transformers models, over a pattern and with their own attention."""

import copy

import torch
import transformers
from torch.testing import assert_close

from csr_attention import patterns
from csr_attention.integrations.transformers import register

VOCABULARY, LENGTH = 50, 12
COMMON = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None}
LAYERS = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "initializer_range": 0.1}
DECODER = COMMON | LAYERS | {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16}
MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
SEQ2SEQ = COMMON | {"d_model": 64, "decoder_start_token_id": 1, "eos_token_id": 2, "forced_eos_token_id": None}
BART = {"layers": 1, "attention_heads": 4, "ffn_dim": 32}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
# So many heads that no two keys tie at a score of zero, after the indexer's ReLU.
INDEXER = {"index_topk": 4, "index_n_heads": 32, "index_head_dim": 16}
TOP_K = DECODER | LATENT | INDEXER | {"num_key_value_heads": 4, "head_dim": 8}
TOP_BLOCKS = {"index_n_heads": 2, "index_head_dim": 16, "index_block_size": 2, "index_topk_blocks": 2, "rotary_dim": 8}
MODELS = {
    "bert": ("BertForMaskedLM", COMMON | LAYERS | {"intermediate_size": 32}),
    "gpt2": ("GPT2LMHeadModel", COMMON | LAYERS),
    "llama": ("LlamaForCausalLM", DECODER),
    "mistral": ("MistralForCausalLM", DECODER | {"sliding_window": 4}),
    "qwen2": ("Qwen2ForCausalLM", DECODER | MIXED | {"use_sliding_window": True}),
    "qwen3": ("Qwen3ForCausalLM", DECODER | MIXED | {"use_sliding_window": True}),
    "gemma2": ("Gemma2ForCausalLM", DECODER | MIXED | {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 4}),
    "gemma3": ("Gemma3ForCausalLM", DECODER | MIXED),
    "llama4": (
        "Llama4ForCausalLM",
        DECODER | {"attention_chunk_size": 3, "no_rope_layers": [1, 0], "moe_layers": [], "intermediate_size_mlp": 32},
    ),
    "deepseek": ("DeepseekV32ForCausalLM", TOP_K),
    "glm": ("GlmMoeDsaForCausalLM", TOP_K | {"indexer_types": ["full", "shared"]}),
    "minimax": (
        "MiniMaxM3VLForCausalLM",
        DECODER
        | TOP_BLOCKS
        | {"layer_types": ["minimax_m3_sparse", "full_attention"]}
        | {"mlp_layer_types": ["dense"] * 2, "dense_intermediate_size": 32},
    ),
    "gpt_oss": (
        "GptOssForCausalLM",
        DECODER | MIXED | {"experts_implementation": "eager", "num_local_experts": 2, "num_experts_per_tok": 2},
    ),
    "modernbert": (
        "ModernBertForMaskedLM",
        COMMON | LAYERS | {"intermediate_size": 32, "local_attention": 4, "cls_token_id": 1, "sep_token_id": 2},
    ),
    "opt": ("OPTForCausalLM", COMMON | LAYERS | {"ffn_dim": 32, "word_embed_proj_dim": 64}),
    "bloom": ("BloomForCausalLM", COMMON | LAYERS),
    "t5": ("T5ForConditionalGeneration", SEQ2SEQ | {"d_kv": 16, "num_heads": 4, "d_ff": 32, "num_layers": 1}),
    "bart": (
        "BartForConditionalGeneration",
        SEQ2SEQ | {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in BART.items()},
    ),
}


def full(context):
    return patterns.full(context.num_queries, num_keys=context.num_keys)


def window_and_sink(context):
    sizes = {"num_keys": context.num_keys, "query_start": context.query_start, "device": context.device}
    sink = patterns.global_tokens(context.num_queries, 1, causal=True, **sizes)
    return patterns.window(context.num_queries, 2, **sizes) | sink


def build(kind, implementation, **options):
    """Every call with one `kind` gives the same parameters."""
    name, settings = MODELS[kind]
    model_class = getattr(transformers, name)
    config_class = transformers.MiniMaxM3VLTextConfig if kind == "minimax" else model_class.config_class
    config = config_class(**copy.deepcopy(settings) | options, attn_implementation=implementation)
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(1)
        return model_class(config).eval()


def sparse(kind, device, make_pattern=full, **options):
    register("tested", make_pattern)
    return build(kind, "tested", **options).to(device)


def own(kind, device="cpu", **options):
    """With no pattern but the model's."""
    register()
    return build(kind, "csr", **options).to(device)


def reference(kind):
    return build(kind, "sdpa").double()


def tokens(padding=None):
    ids, mask = torch.randint(3, VOCABULARY, (3, LENGTH)), torch.ones(3, LENGTH, dtype=torch.long)
    if padding is not None:
        mask[1, :4] = mask[2, :1] = 0
        mask = mask.flip(1) if padding == "right" else mask
    return {"input_ids": ids * mask, "attention_mask": mask}


def on(device, inputs):
    return {name: value.to(device) if torch.is_tensor(value) else value for name, value in inputs.items()}


def close(ours, expected):
    assert_close(ours.double().cpu(), expected.double().cpu(), atol=1e-4, rtol=1e-4)


def assert_same_step(ours, theirs, inputs, their_inputs=None, where=None):
    """Logits at the positions `where`, and the gradients of all parameters."""
    logits = ours(**on(ours.device, inputs)).logits.cpu()
    expected = theirs(**(their_inputs or inputs)).logits
    if where is not None:
        logits, expected = logits[where.bool()], expected[where.bool()]
    close(logits, expected)
    grad = torch.randn_like(logits) / 8
    logits.backward(grad)
    expected.backward(grad.to(expected.dtype))
    for found, wanted in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert (found.grad is None) == (wanted.grad is None)
        if wanted.grad is not None:  # an indexer gets none
            close(found.grad, wanted.grad)


def generate(model, inputs, **options):
    """The logits of each of six greedy steps."""
    options = {"max_new_tokens": 6, "do_sample": False, "disable_compile": True} | options
    result = model.generate(**on(model.device, inputs), output_logits=True, return_dict_in_generate=True, **options)
    return torch.stack(result.logits)
