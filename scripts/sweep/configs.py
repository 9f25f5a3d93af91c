"""Small configurations of any transformers model, made from its default one by the names of its settings."""

import copy
import dataclasses
import re
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig

Settings = dict[str, Any]

WORDS, VOCABULARY = 100, 256
"""Inputs use the first numbers, and special tokens the rest."""

IMAGE, LATENTS = 256, 2

DEPTH = re.compile(r"(\w+_)?(num_hidden_layers|n_layers?|num_layers|num_decoder_layers|(en|de)coder_layers)|depth")
COUNTS = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"\w*(intermediate_(size|dim)\w*|ffn_dim|ffn_hidden_size|mlp_dim)|d_ff": 32,
    r"\w*num_(local_)?experts|n_routed_experts|zero_expert_num": 8,
    r"num_experts_per_tok\w*|moe_top_?k|moe_k|top_k_experts|n_group|topk_group": 2,
    r"sliding_window(_size)?|attention_chunk_size|local_attention": 6,
    r"index_topk": 4,
    r"index_block_size|index_topk_blocks|index_kpool": 2,
    r"(mamba_)?chunk_size|num_queries": 16,
    r"latent_query_num": LATENTS,
    r"\w+_group_vocab": VOCABULARY,
    r"base_channels|upsample_initial_channel": 64,
}
"""The most of each. These seldom have to fit another setting, and the windows are short enough to matter."""

WIDTHS = {
    r"(?!conv|mamba)(\w+_)?(hidden_size|hidden_dim|embed_dim|d_model)(_global)?|n_embd|embedding_size|dim": 64,
    r"(?!index|mamba|linear)\w*(attention_heads|num_heads|n_heads?|key_value_heads|kv_heads)": 4,
    r"(?!qk_|mamba)(\w+_)?head_dim|d_kv|kv_channels|qk_nope_head_dim|\w+_lora_rank": 16,
    r"qk_rope_head_dim|rotary_dim|linear_num_\w+_heads|mamba_d_state|ssm_state_size": 8,
    r"num_pos_feats": 32,
    r"quantization_dim": 128,
    r"image_size": IMAGE,
    r"image_embedding_size": IMAGE // 16,
}

TIED = re.compile(r"(?<!encoder_in)_channel|_groups$|_dim")

UNSET = {
    **{"head_dim": 16, "num_key_value_heads": 2, "vocab_size": VOCABULARY, "pad_token_id": 0, "vocabulary_map": {}},
    **{"num_experts_per_tok": 2, "n_routed_experts": 8, "n_shared_experts": 1, "prediction_length": 4},
    **{"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32, "attn_layer_indices": [1]},
    **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 4},
    **{"indexer_compress_ratio": 2, "sliding_window": 6, "image_token_index": WORDS},
    **{"video_token_index": WORDS + 1, "clip_qkv": 8.0},
}
"""For default configurations that leave out what their model needs."""

ABSENT = {
    **{"dropout_rate": 0.0, "initializer_range": 0.02, "num_hidden_layers": 2, "num_key_value_heads": 4},
    **{"rope_theta": 1e4, "shared_expert_intermediate_size": 32, "vision_start_token_id": WORDS + 2},
}
"""For configurations that do not even have a setting which their model reads, but get it from a checkpoint."""


def small_configs(config_class: type[PreTrainedConfig], given: Settings, kept: Settings) -> Iterator[Settings]:
    """Settings to try in turn, since some models need their depth or their width. See `Particular` for the rest."""
    default, tried = config_class(**copy.deepcopy(given)), []
    for usual in (default.to_dict(), _chosen(default)):
        for narrow, shallow in ((True, True), (True, False), (False, True)):
            small = _shrunk(usual, narrow, shallow)
            for settings in (small, _filled(small), _tied(_filled(small), _narrowed(usual, small))):
                if settings not in tried:
                    tried.append(settings)
                    yield _merged(settings, kept)


def _merged(settings: Any, changes: Any) -> Any:
    if not (isinstance(settings, dict) and isinstance(changes, dict)):
        return changes
    return settings | {name: _merged(settings.get(name), value) for name, value in changes.items()}


def _chosen(config: PreTrainedConfig) -> Settings:
    """Without the numbers that the configuration works out for itself."""
    defaults = {field.name: field.default for field in dataclasses.fields(config)}
    return {
        name: _chosen(part) if isinstance(part := vars(config).get(name), PreTrainedConfig) else value
        for name, value in config.to_dict().items()
        if name == "model_type" or (name in defaults and not (defaults[name] is None and type(value) is int))
    }


def _narrowed(usual: Settings, small: Settings) -> dict[int, int]:
    """What became of each width."""
    parts = [_narrowed(usual[name], part) for name, part in small.items() if isinstance(part, dict) and usual.get(name)]
    own = {usual[name]: small[name] for name in ("hidden_size", "d_model") if usual.get(name)}
    return {old: new for widths in (*parts, own) for old, new in widths.items()}


def _tied(settings: Settings, widths: dict[int, int]) -> Settings:
    """Whatever was as large as a width still is."""

    def follow(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [follow(name, item) for item in value]
        if isinstance(value, dict):
            return _tied(value, widths)
        return widths.get(value, value) if type(value) is int and TIED.search(str(name)) else value

    return {name: follow(name, value) for name, value in settings.items()}


def _filled(settings: Settings) -> Settings:
    depth = settings.get("num_hidden_layers") or 0
    kinds = settings.get("layer_types") or []
    if set(kinds) == {"linear_attention"}:
        settings = settings | {"layer_types": [*kinds[:-1], "full_attention"]}
    if settings.get("rope_parameters") == {}:
        rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}
        settings = settings | {"rope_parameters": dict.fromkeys(kinds, rope)}
    unset = UNSET | {"layer_types": ["full_attention"] * depth, "mlp_layer_types": ["dense"] * depth}
    return {
        name: _filled(value) if isinstance(value, dict) else unset.get(name) if value is None else value
        for name, value in settings.items()
    }


def _shrunk(settings: Settings, narrow: bool, shallow: bool) -> Settings:
    limits = COUNTS | WIDTHS if narrow else COUNTS
    small = _shallow(settings) if shallow else dict(settings)
    for name, value in small.items():
        most = next((most for names, most in limits.items() if re.fullmatch(names, str(name))), None)
        if isinstance(value, dict):
            small[name] = _shrunk(value, narrow, shallow)
        elif most and type(value) is int:
            small[name] = min(value, most)
        elif most and isinstance(value, list) and all(type(item) is int for item in value):
            small[name] = [min(item, most) for item in value]
        elif re.search(r"token_(id|index)$", str(name)) and type(value) is int and value >= WORDS:
            small[name] = WORDS + value % (VOCABULARY - WORDS)
    return _fitted(small, settings) if narrow else small


def _shallow(settings: Settings) -> Settings:
    """Keeps the first two layers, and the first of each other kind."""
    small = dict(settings)
    for name, depth in settings.items():
        if DEPTH.fullmatch(str(name)) and type(depth) is int and depth > 2:
            lists = {key: value for key, value in settings.items() if isinstance(value, list) and len(value) == depth}
            kinds = [[values[layer] for values in lists.values()] for layer in range(depth)]
            kept = sorted({0, 1, *map(kinds.index, kinds)})
            if settings.get("num_kv_shared_layers"):  # each needs an earlier layer of its kind
                small["num_kv_shared_layers"], kept = len(kept), kept * 2
            if own := settings.get("per_layer_config"):
                by_layer = {int(layer): values for layer, values in own.items()}
                small["per_layer_config"] = {new: by_layer[old] for new, old in enumerate(kept) if old in by_layer}
            if settings.get("out_features"):
                small |= dict.fromkeys(("out_features", "out_indices"))
            small |= {name: len(kept)} | {key: [values[layer] for layer in kept] for key, values in lists.items()}
    return small


def _fitted(small: Settings, usual: Settings) -> Settings:
    """Mends the settings that follow from others."""
    if 2 < (usual.get("num_key_value_heads") or 0) < usual.get("num_attention_heads", 0):
        small["num_key_value_heads"] = 2
    if small.get("mamba_d_head") and small.get("mamba_n_heads"):
        small |= {"mamba_n_heads": 8, "mamba_d_head": small["hidden_size"] * small.get("mamba_expand", 2) // 8}
    if small.get("mamba_d_ssm"):
        small["mamba_d_ssm"] = small["mamba_n_heads"] * small["mamba_d_head"]
    if small.get("image_size") == IMAGE != usual["image_size"] and small.get("patch_size") == 14:
        small["image_size"] = 14 * (IMAGE // 16)
    if "backbone_feature_sizes" in small:
        small["backbone_feature_sizes"] = [[IMAGE // stride] * 2 for stride in (4, 8, 16)]
    if small.get("qk_rope_head_dim"):
        small.pop("qk_head_dim", None)
        if usual.get("head_dim") == usual["qk_rope_head_dim"]:
            small["head_dim"] = small["qk_rope_head_dim"]
    if isinstance(rope := small.get("rope_parameters"), dict) and rope.get("rope_type"):
        half = int((small.get("head_dim") or 16) * rope.get("partial_rotary_factor", 1)) // 2
        rope["mrope_section"] = [half // 3, half // 3, half - half // 3 * 2]  # which most models ignore
    return small
