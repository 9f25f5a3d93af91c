"""The model types for which the general rules are not enough: what their settings and inputs must be."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import DFlashCache

from .configs import VOCABULARY, WORDS, Settings
from .inputs import BATCH, FRAMES, TOKENS, Inputs, hidden, text


class Particular(NamedTuple):
    given: Settings = {}  # what the default configuration lacks, before it is shrunk
    kept: Settings = {}  # what must hold after that
    inputs: Callable[[Any], Inputs] | None = None  # from the configuration
    call: Callable[..., Any] = lambda model, **inputs: model(**inputs)
    model_class: str | None = None
    reference: str = "eager"


def _reader(model_class: str) -> Particular:
    """Without its backbone, which with random weights gives all columns of an image the same features."""

    def call(model: Any, noise: Tensor) -> Any:
        first = next(module for module in model.modules() if isinstance(module, torch.nn.Conv2d))
        return model(noise[:, : first.in_channels])

    return Particular(
        inputs=lambda c: {"noise": torch.randn(BATCH, 2048, 1, TOKENS)}, call=call, model_class=model_class
    )


def _blt_part(config: Any) -> Inputs:
    """Its parts make no mask, and are causal under `sdpa` but not under eager attention unless they are given one."""
    causal = torch.full((1, 1, TOKENS, TOKENS), torch.finfo(torch.float32).min).triu(1)
    return {"inputs_embeds": hidden(config), "attention_mask": causal}


def _blt_encoder(config: Any) -> Inputs:
    patches = {"num_patches": torch.tensor(TOKENS // 3), "patch_ids": torch.arange(TOKENS).expand(BATCH, -1) // 3}
    return _blt_part(config) | patches


def _blt_decoder(config: Any) -> Inputs:
    return _blt_part(config) | {"patch_embeds": torch.randn(BATCH, 4, config.hidden_size_global)}


def _denoise(model: Any, **words: Tensor) -> list[Tensor]:
    """Its decoder makes a mask only for padding."""
    canvas = words["input_ids"][:, : model.config.canvas_length]
    masks = None, torch.cat([words["attention_mask"], torch.ones_like(canvas)], 1)
    return [model(**words, decoder_input_ids=canvas, decoder_attention_mask=mask).logits for mask in masks]


def _draft(model: Any, context: Tensor, **inputs: Tensor) -> Any:
    """As speculative decoding calls it."""
    cache = DFlashCache(config=model.config)
    cache.set_previous_accepted_tokens(context.shape[1])
    context = context.repeat(1, 1, len(model.config.target_layer_ids))
    return model(context_hidden_states=context, past_key_values=cache, **inputs)


def _fold(model: Any, input_ids: Tensor, attention_mask: Tensor, ref_pos: Tensor) -> Any:
    """One chain, with one atom for each residue."""
    places, zeros = torch.arange(TOKENS).expand(BATCH, -1), torch.zeros_like(input_ids)
    names, is_real = zeros[..., None].repeat(1, 1, model.config.max_chars), attention_mask.bool()
    return model.fold(
        **dict.fromkeys(("token_index", "residue_index", "distogram_atom_idx", "ref_space_uid"), places),
        **dict.fromkeys(("asym_id", "sym_id", "entity_id", "mol_type", "ref_charge"), zeros),
        res_type=input_ids, input_ids=input_ids, attention_mask=is_real, atom_attention_mask=is_real,
        ref_pos=ref_pos, ref_element=input_ids, ref_atom_name_chars=names, atom_to_token=places,
        token_bonds=torch.zeros(BATCH, TOKENS, TOKENS, 1), num_loops=1, num_diffusion_samples=1, num_sampling_steps=3,
    )  # fmt: skip


def _track(model: Any, video: Tensor) -> list[Tensor]:
    """Follows a point of the first frame. Later frames attend to the memory of those before."""
    session_class = getattr(transformers, type(model).__name__.replace("Model", "InferenceSession"))
    session = session_class(video, *video.shape[2:], dtype=video.dtype)
    point = {"point_coords": torch.full((1, 1, 1, 2), 99.0), "point_labels": torch.ones(1, 1, 1, dtype=torch.int32)}
    session.add_point_inputs(session.obj_id_to_idx(1), 0, point)
    session.obj_with_new_inputs = [1]
    frames = [model(session, frame_idx=frame) for frame in range(len(video))]
    return [tensor for frame in frames for tensor in (frame.pred_masks, frame.object_score_logits)]


def _think_and_speak(model: Any, **words: Tensor) -> list[Tensor]:
    """It has no `forward`. Its talker's layers have model types of their own."""
    codes = words["input_ids"][:, None].expand(-1, model.config.code2wav_config.num_quantizers, -1)
    return [model.thinker(**words).logits, model.code2wav(codes)]


def _transform(model: Any, states: Tensor) -> list[Tensor]:
    """Its codebooks start as zeros, so nothing would pass through the whole codec."""
    return [part(states).last_hidden_state for part in (model.encoder_transformer, model.decoder_transformer)]


def _music(config: Any) -> Inputs:
    return text() | {"decoder_input_ids": text()["input_ids"].repeat_interleave(config.decoder.num_codebooks, 0)}


def _noisy_speech(config: Any) -> Inputs:
    frames = config.repeats * TOKENS
    widths = {
        "hidden_states": config.mel_dim,
        "condition_vector": config.mel_dim,
        "speaker_embedding": config.enc_emb_dim,
    }
    inputs = {name: torch.randn(BATCH, frames, width) for name, width in widths.items()}
    return inputs | {"quantized_code": text()["input_ids"], "time_step": torch.rand(BATCH)}


def _speech_codes(config: Any) -> Inputs:
    voice, sample = torch.randn(1, config.dit_config.enc_emb_dim), torch.randn(1, FRAMES, config.dit_config.mel_dim)
    return {"code": text()["input_ids"][:1], "conditioning": voice, "reference_mel": sample}


def _clip(config: Any) -> Inputs:
    return {"pixel_values_videos": torch.randn(BATCH, 4, 3, 32, 32)}


def _clip_with_sound(config: Any) -> Inputs:
    return _clip(config) | {"input_values": torch.randn(BATCH, 1, 8000)}


def _speech(config: Any) -> Inputs:
    return {"input_features": torch.randn(BATCH, 4 * FRAMES, getattr(config, "encoder_config", config).num_mel_bins)}


def _tracker(patch: int, **kept: Any) -> Particular:
    """Its memories have 64 channels, and what reads them must have a multiple."""
    size, wide = patch * 16, {"hidden_size": 256}
    kept |= {
        "image_size": size,
        "memory_attention_rope_feat_sizes": [16, 16],
        "vision_config": {"fpn_hidden_size": 256},
    }
    kept |= {"prompt_encoder_config": wide, "mask_decoder_config": wide}
    kept |= dict.fromkeys(("memory_attention_hidden_size", "memory_encoder_hidden_size"), 256)
    kept |= dict.fromkeys(("memory_fuser_embed_dim", "mask_downsampler_embed_dim"), 256)
    return Particular(kept=kept, inputs=lambda config: {"video": torch.randn(3, 3, size, size)}, call=_track)


_BLIP = Particular({"initializer_range": 0.02})  # its default is 1e-10
_EFFICIENTNET = {"depth_coefficient": 0.25, "image_size": 64}
_REPVIT = {"model_type": "timm_wrapper", "architecture": "repvit_m1"}
_EDGETAM = {"backbone_config": _REPVIT | {"model_args": {"features_only": True, "out_indices": [0, 1, 2, 3]}}}
"""The default would be downloaded."""
_CODEC = {"model_type": "encodec", "hidden_size": 64, "num_filters": 4}
_MUSICGEN = {"text_encoder": {"model_type": "t5"}, "audio_encoder": _CODEC, "decoder": {}}
_DIT = {"block_size": 4, "look_ahead_layers": [0], "look_backward_layers": [1]}
_VIT = {"vision_config": {"model_args": {"img_size": 32, "depth": 1, "embed_dim": 64}}}
_PE = {"video_config": _VIT, "audio_config": {"dac_config": {"encoder_hidden_size": 4, "decoder_hidden_size": 32}}}
_ATOMS = {"atom_encoder": {"num_uid_rope_pairs": 2, "output_dim": 64}}

PARTICULARS = {
    "align": Particular({"vision_config": _EFFICIENTNET}),
    "align_vision_model": Particular(_EFFICIENTNET),
    "blip_2_vision_model": _BLIP,
    "blt_global_transformer": Particular(inputs=_blt_part),
    "blt_local_decoder": Particular(inputs=_blt_decoder),
    "blt_local_encoder": Particular(inputs=_blt_encoder),
    "diffusion_gemma": Particular(
        {"vision_config": {}, "canvas_length": 4}, inputs=lambda config: text(), call=_denoise
    ),
    "edgetam": Particular({"vision_config": {"model_type": "sam2_vision_model"}}),
    "edgetam_video": _tracker(16, perceiver_resampler_attention_head_dim=64),
    "edgetam_vision_model": Particular(_EDGETAM),
    "efficientloftr": Particular(
        {"stage_num_blocks": [1] * 4, "initializer_range": 0.1},
        inputs=lambda config: {"pixel_values": torch.randn(BATCH, 2, 3, 128, 128)},
    ),
    "esmfold2": Particular(
        kept=_ATOMS | {"single_inputs_size": 64 + 67, "structure_head": {"diffusion_module": _ATOMS}},
        inputs=lambda config: text() | {"ref_pos": torch.randn(BATCH, TOKENS, 3)},
        call=_fold,
    ),
    "florence_vision": Particular(inputs=lambda config: {"hidden_states": torch.randn(BATCH, 3, 64, 64)}),
    "fun_asr_nano": Particular(kept={"adaptor_config": {"intermediate_size": 16}}),
    "gemma3n": Particular(
        kept={
            "vision_config": {"model_args": {"channel_multiplier": 0.125}, "vocab_offset": WORDS, "vocab_size": 8},
            "audio_config": {"vocab_offset": WORDS + 8, "vocab_size": VOCABULARY - WORDS - 8},
        }
    ),
    "granite4_vision": Particular({"text_config": {}, "downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0]]}),
    "instructblip_vision_model": _BLIP,
    "instructblipvideo_vision_model": _BLIP,
    "janus_vqgan": Particular({"num_patches": 4}),
    "llama4_vision_model": Particular(kept={"intermediate_size": 256, "vision_output_dim": 64}),
    "lw_detr": Particular({"projector_scale_factors": [1.0]}),
    "lw_detr_vit": Particular({"window_block_indices": [0]}, model_class="LwDetrViTBackbone"),
    "mimi": Particular(inputs=lambda config: {"states": hidden(config)}, call=_transform),
    "moshi_depth": Particular(
        {"num_codebooks": TOKENS, "max_position_embeddings": TOKENS},
        inputs=lambda config: text() | {"last_hidden_state": torch.randn(BATCH, 1, config.input_size)},
    ),
    "muse_glimmer_assistant": Particular(
        inputs=lambda config: {"noise_embeds": hidden(config), "context": hidden(config)[:, :5]}, call=_draft
    ),
    "musicgen": Particular(_MUSICGEN, inputs=_music),
    "musicgen_melody": Particular(_MUSICGEN, inputs=_music),
    "nemotron_asr_streaming": Particular(
        inputs=lambda config: _speech(config) | {"decoder_input_ids": text()["input_ids"]}
    ),
    "nemotron_asr_streaming_encoder": Particular(inputs=_speech),
    "neucodec": Particular({"encoder_hidden_size": 4}),
    "patchtsmixer": Particular({"self_attn": True}),
    "pe_audio_video": Particular(kept={"audio_video_config": _PE}, inputs=lambda c: text() | _clip_with_sound(c)),
    "pe_audio_video_encoder": Particular(kept=_PE, inputs=_clip_with_sound),
    "pe_video": Particular(kept={"video_config": _VIT}, inputs=lambda config: text() | _clip(config)),
    "pe_video_encoder": Particular(kept=_VIT, inputs=_clip),
    "pp_ocrv5_mobile_rec": _reader("PPOCRV5MobileRecEncoderWithSVTR"),
    "pp_ocrv5_server_rec": _reader("PPOCRV5ServerRecEncoderWithSVTR"),
    "pp_ocrv6_small_rec": _reader("PPOCRV6SmallRecEncoderWithSVTR"),
    "qwen2_5_omni_bigvgan": Particular(inputs=lambda config: {"mel_spectrogram": torch.randn(1, config.mel_dim, 8)}),
    "qwen2_5_omni_dit": Particular(_DIT, inputs=_noisy_speech, reference="sdpa"),  # it has no eager attention
    "qwen2_5_omni_token2wav": Particular({"dit_config": _DIT}, inputs=_speech_codes, reference="sdpa"),
    "qwen3_omni_moe": Particular(
        {"talker_config": {"spatial_merge_size": 2}, "code2wav_config": {"decoder_dim": 32, "codebook_size": WORDS}},
        inputs=lambda config: text(),
        call=_think_and_speak,
        model_class="Qwen3OmniMoeForConditionalGeneration",
    ),
    "recurrent_gemma": Particular(kept={"lru_width": 64}),
    "sam2_video": _tracker(16),
    "sam3_lite_text_text_model": Particular(kept={"num_hidden_layers": 3}),  # the first and the last only convolve
    "sam3_tracker_video": _tracker(14),
    "voxtral_realtime_text": Particular(inputs=lambda config: text() | {"t_cond": hidden(config)[:, :1]}),
    "xcodec2": Particular({"encoder_hidden_size": 4}),
}
