"""Random inputs for any transformers model, made by the names of its arguments."""

import inspect
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from .configs import WORDS

Inputs = dict[str, Tensor]

BATCH, TOKENS, PADDING = 2, 12, 2
LARGEST_IMAGE = 512
"""Beyond it, eager attention needs gigabytes."""


def text(*, pad_left: bool = False) -> Inputs:
    mask = torch.ones(BATCH, TOKENS, dtype=torch.long)
    mask[1, -PADDING:] = 0
    return {"input_ids": torch.randint(3, WORDS // 4, mask.shape), "attention_mask": mask.flip(1) if pad_left else mask}


def candidates(model: PreTrainedModel) -> Iterator[Inputs]:
    """Inputs to try in turn, the fullest first."""
    names = inspect.signature(model.forward).parameters
    media = [inputs for make in (_images, _patches, _sounds, _states) for inputs in make(model.config, names)]
    words = text() if "input_ids" in names else {}
    for others, tokens in itertools.product([*media, {}], [words, {}] if words else [{}]):
        inputs = {name: value for name, value in (tokens | others).items() if name in names}
        if inputs and "decoder_input_ids" in names:
            yield inputs | {"decoder_input_ids": text()["input_ids"][:, :7]}
        if inputs:
            yield inputs


def _setting(config: Any, *names: str, default: Any) -> Any:
    """From the configuration, or else from one inside it."""
    configs = [config, *(getattr(config, name, None) for name in config.sub_configs)]
    return next((value for name in names for c in configs if (value := getattr(c, name, None))), default)


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[-2], size[-1])


def _images(config: Any, names: Any) -> Iterator[Inputs]:
    channels = _setting(config, "num_channels", default=3)
    size = _pair(_setting(config, "image_size", "crop_size", default=64))
    frames = _setting(config, "num_frames", default=2)
    for name in ("pixel_values", "pixel_values_videos"):
        if name in names and max(size) <= LARGEST_IMAGE:
            yield {name: torch.randn(BATCH, channels, *size)}
            yield {name: torch.randn(BATCH, frames, channels, *size)}


def _patches(config: Any, names: Any) -> Iterator[Inputs]:
    """Two images of different sizes, packed into one sequence."""
    (height, width), frames = _pair(_setting(config, "patch_size", default=14)), "temporal_patch_size"
    grid, name = torch.tensor([[1, 4, 4], [1, 4, 8]]), next(iter(names))
    patches = torch.randn(48, 3, _setting(config, frames, default=1), height, width)
    if "grid_thw" in names:
        for shaped in (patches.flatten(1), patches[:, :, 0], patches[None, :, :, 0]):
            yield {name: shaped, "grid_thw": grid}
    if "spatial_shapes" in names:
        mask = (torch.arange(24) < torch.tensor([[16], [24]])).long()
        masks = {"pixel_attention_mask": mask} if "pixel_attention_mask" in names else {"attention_mask": mask}
        yield {"pixel_values": patches.view(BATCH, 24, -1), "spatial_shapes": torch.tensor([[4, 4], [4, 6]]), **masks}


def _sounds(config: Any, names: Any) -> Iterator[Inputs]:
    bins = _setting(config, "num_mel_bins", "feature_projection_input_dim", "input_feat_per_channel", default=80)
    frames = 2 * _setting(config, "max_source_positions", default=32)
    if "input_features" in names:
        yield {"input_features": torch.randn(BATCH, 64, _setting(config, "input_dim", default=bins))}
        yield {"input_features": torch.randn(BATCH, bins, frames)}
    if "input_values" in names:
        for shape in ((4000,), (1, 8000), (_setting(config, "max_length", default=64), bins)):
            yield {"input_values": torch.randn(BATCH, *shape)}


def _states(config: Any, names: Any) -> Iterator[Inputs]:
    """For the inner parts of larger models."""
    states = torch.randn(BATCH, TOKENS, _setting(config, "hidden_size", "d_model", default=64))
    if (name := next(iter(names))) in ("hidden_states", "inputs_embeds", "query_embeds"):
        context = torch.randn(BATCH, 5, _setting(config, "encoder_hidden_size", default=states.shape[2]))
        yield {name: states, "encoder_hidden_states": context}
    if "past_values" in names:
        length, channels = _setting(config, "context_length", default=64), "num_input_channels"
        yield {"past_values": torch.randn(BATCH, length, _setting(config, channels, default=1))}
        yield {"past_values": torch.randn(BATCH, length), "freq": torch.zeros(BATCH, dtype=torch.long)}
