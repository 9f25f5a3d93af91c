"""Random inputs for any transformers model, made by the names of its arguments."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .configs import IMAGE, LATENTS, WORDS

Inputs = dict[str, Tensor]

BATCH, TOKENS, PADDING, FRAMES = 2, 12, 2, 64
SAMPLES = 320
"""Of a sound, in each frame of its features."""
LARGEST_IMAGE, LONGEST_SOUND = 512, 3000
"""Beyond them, eager attention needs gigabytes."""


def text(*, pad_left: bool = False) -> Inputs:
    mask = torch.ones(BATCH, TOKENS, dtype=torch.long)
    mask[1, -PADDING:] = 0
    return {"input_ids": torch.randint(3, WORDS // 4, mask.shape), "attention_mask": mask.flip(1) if pad_left else mask}


def candidates(model: PreTrainedModel) -> Iterator[Inputs]:
    """Inputs to try in turn, the fullest first."""
    names = inspect.signature(model.forward).parameters
    media = [inputs for make in (_images, _patches, _sounds, _states) for inputs in make(model, names)]
    words = text() if "input_ids" in names else {}
    for others, tokens in itertools.product([*media, {}], [words, {}] if words else [{}]):
        given = {name: value for name, value in (others | tokens).items() if name in names}
        if not given:
            continue
        extras = {name: value for name, value in _companions(model.config, given).items() if name in names}
        for inputs in [given, extras | given] if extras else [given]:
            if "decoder_input_ids" in names:
                yield inputs | {"decoder_input_ids": text()["input_ids"][:, :7]}
            yield inputs
    if words and "inputs_embeds" in names:
        yield {"inputs_embeds": hidden(model.config), "attention_mask": words["attention_mask"]}
    if books := _setting(model.config, "num_codebooks", default=None):
        yield {"input_ids": text()["input_ids"].repeat_interleave(books, 0), "attention_mask": text()["attention_mask"]}
        yield {"input_ids": text()["input_ids"][:, :, None].repeat(1, 1, books + 1)}


def _companions(config: Any, given: Inputs) -> Inputs:
    """What some models need beside these inputs."""
    words, ones = text(), torch.ones(BATCH, dtype=torch.long)
    extras = {"qformer_input_ids": words["input_ids"], "qformer_attention_mask": words["attention_mask"]}
    extras |= {"lang_ids": ones - 1, "bbox": torch.rand(BATCH, TOKENS, 4).sort().values, "merge_sizes": ones}
    extras |= {"aspect_ratio_ids": ones[:, None], "image_attention_mask": torch.ones(BATCH, TOKENS, 2).bool()}
    extras["encoder_hidden_states"] = hidden(config)[:, :5]
    extras["aspect_ratio_mask"] = ones[:, None, None].repeat(1, 1, _setting(config, "max_num_tiles", default=1))
    extras["image_embeds_position_mask"] = torch.arange(TOKENS).expand(BATCH, -1) < LATENTS
    for name in ("input_features", "audio_mel", "hidden_states"):
        if name in given and given[name].dim() == 3:
            frames = FRAMES if given[name].shape[1] == FRAMES else given[name].shape[2]
            extras |= dict.fromkeys(("input_features_mask", "mask"), torch.ones(BATCH, frames, dtype=torch.long))
            extras["audio_mel_mask"] = torch.zeros(BATCH, frames, dtype=torch.bool)
            extras["input_values"] = torch.randn(BATCH, 1, SAMPLES * frames - 1)
    return extras


def hidden(config: Any) -> Tensor:
    return torch.randn(BATCH, TOKENS, _setting(config, "hidden_size", "d_model", default=64))


def _input_width(model: PreTrainedModel) -> int:
    """Of its first linear layer."""
    return next((module.in_features for module in model.modules() if isinstance(module, torch.nn.Linear)), 1)


def _setting(config: Any, *names: str, default: Any) -> Any:
    """From the configuration, or else from one inside it."""
    configs = [config, *(getattr(config, name, None) for name in config.sub_configs)]
    return next((value for name in names for c in configs if (value := getattr(c, name, None))), default)


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[-2], size[-1])


def _images(model: PreTrainedModel, names: Any) -> Iterator[Inputs]:
    config = model.config
    channels = _setting(config, "num_channels", default=3)
    size = _pair(_setting(config, "image_size", "crop_size", default=64))
    frames, tiles = _setting(config, "num_frames", default=2), _setting(config, "max_num_tiles", default=None)
    batches = [(BATCH, 1, tiles)] if tiles else [(BATCH,), (BATCH, frames), (BATCH * frames,)]
    for name in ("pixel_values", "pixel_values_videos", "image"):
        if name in names and max(size) <= LARGEST_IMAGE:
            yield from ({name: torch.randn(*batch, channels, *size)} for batch in batches)
            yield {name: torch.randn(BATCH, channels, IMAGE, IMAGE)}


def _patches(model: PreTrainedModel, names: Any) -> Iterator[Inputs]:
    """Two images of different sizes, packed into one sequence or padded."""
    config = model.config
    (height, width), frames = _pair(_setting(config, "patch_size", default=14)), "temporal_patch_size"
    grid, name = torch.tensor([[1, 4, 4], [1, 4, 8]]), next(iter(names))
    patches = torch.randn(48, 3, _setting(config, frames, default=1), height, width)
    flat, mask = torch.randn(BATCH, 36, _input_width(model)), (torch.arange(36) < torch.tensor([[18], [36]])).long()
    places = torch.cartesian_prod(torch.arange(6), torch.arange(6)).expand(BATCH, -1, -1)
    if "grid_thw" in names:
        for shaped in (patches.flatten(1), patches[:, :, 0], patches[None, :, :, 0], flat.flatten(0, 1)[:48]):
            yield {name: shaped, "grid_thw": grid}
    if "target_sizes" in names:
        yield {name: torch.randn(1, 3, height, 48 * width), "target_sizes": grid[:, 1:]}
    if "spatial_shapes" in names:
        masks = {"pixel_attention_mask": mask} if "pixel_attention_mask" in names else {"attention_mask": mask}
        yield {
            "pixel_values": torch.randn(BATCH, 36, 3 * height * width),
            "spatial_shapes": torch.tensor([[3, 6], [6, 6]]),
            **masks,
        }
    if "pixel_position_ids" in names:
        yield {name: flat, "pixel_position_ids": places.where(mask[..., None] > 0, -1)}
    if "flattened_patches" in names:
        yield {"flattened_patches": torch.cat([places, flat], 2), "attention_mask": mask}


def _sounds(model: PreTrainedModel, names: Any) -> Iterator[Inputs]:
    config = model.config
    bins = _setting(config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", default=80)
    frames = min(2 * _setting(config, "max_source_positions", default=32), LONGEST_SOUND)
    if "feature_lens" in names:
        yield {"input_features": torch.randn(bins, 500), "feature_lens": torch.tensor([320, 180])}
    for name in ("input_features", "audio_mel"):
        if name in names:
            shapes = [(FRAMES, _setting(config, "input_dim", default=bins)), (bins, frames), (1, FRAMES, bins)]
            shapes += [(FRAMES, width) for width in (_input_width(model), 128, 160)] + [(bins, 8 * TOKENS), (bins, 200)]
            yield from ({name: torch.randn(BATCH, *shape)} for shape in shapes)
    if "input_values" in names:
        for shape in ((4000,), (1, 8000), (_setting(config, "max_length", default=64), bins)):
            yield {"input_values": torch.randn(BATCH, *shape)}


def _states(model: PreTrainedModel, names: Any) -> Iterator[Inputs]:
    """For the inner parts of larger models, and for series."""
    config, name = model.config, next(iter(names))
    states = hidden(config)
    if name in ("hidden_states", "inputs_embeds", "query_embeds", "context"):
        context = torch.randn(BATCH, 5, _setting(config, "encoder_hidden_size", default=states.shape[2]))
        yield {name: states, "encoder_hidden_states": context}
        yield {name: states, "attention_mask": text()["attention_mask"]}
        yield {name: torch.randn(BATCH, FRAMES, _setting(config, "input_size", default=80))}
    if "past_time_features" in names:
        past = torch.randn(BATCH, config.context_length + max(config.lags_sequence))
        future = torch.randn(BATCH, config.prediction_length)
        times = {"past_time_features": torch.ones(*past.shape, 0), "future_time_features": torch.ones(*future.shape, 0)}
        yield {"past_values": past, "past_observed_mask": torch.ones_like(past), "future_values": future, **times}
    elif "past_values" in names:
        length, channels = _setting(config, "context_length", default=64), "num_input_channels"
        yield {"past_values": torch.randn(BATCH, length, _setting(config, channels, default=1))}
        yield {"past_values": torch.randn(BATCH, length), "freq": torch.zeros(BATCH, dtype=torch.long)}
