"""Converts the BERT and RoBERTa models of transformers to sparse attention over longer inputs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...pattern.checks import check_positive
from .bert_sparse_self_attention import TransformersSparseSelfAttention
from .sparse_self_attention import DEFAULT_LENGTH
from .sparsity_config import FixedSparsityConfig, SparsityConfig


class SparseAttentionUtils:
    """Static helpers. A `model` is one with a `.bert` or `.roberta` attribute, and is changed in place."""

    @staticmethod
    def extend_position_embedding(model: Any, max_position: int) -> Any:
        """Repeats the learned positions until they cover `max_position` tokens. Returns the model."""
        base, reserved = _base_of(model)
        embeddings = base.embeddings
        table = embeddings.position_embeddings
        old, device = table.weight, table.weight.device
        if check_positive("max_position", max_position) <= len(old) - reserved:
            raise ValueError(
                f"max_position must exceed the model's {len(old) - reserved} positions, got {max_position}"
            )
        repeated = torch.arange(max_position, device=device) % (len(old) - reserved) + reserved
        table.weight = nn.Parameter(torch.cat([old[:reserved], old[repeated]]).detach(), old.requires_grad)
        table.num_embeddings = model.config.max_position_embeddings = max_position + reserved
        embeddings.position_ids = torch.arange(table.num_embeddings, device=device)[None]
        embeddings.token_type_ids = torch.zeros_like(embeddings.position_ids)
        return model

    @staticmethod
    def update_tokenizer_model_max_length(tokenizer: Any, max_position: int) -> Any:
        tokenizer.model_max_length = tokenizer.init_kwargs["model_max_length"] = max_position
        return tokenizer

    @staticmethod
    def replace_model_self_attention_with_sparse_self_attention(
        model: Any, max_position: int, sparsity_config: SparsityConfig | None = None
    ) -> Any:
        """Makes every layer sparse, for up to `max_position` tokens. Returns the model."""
        base, reserved = _base_of(model)
        _replace(model.config, base.encoder.layer, sparsity_config, check_positive("max_position", max_position))
        model.config.max_position_embeddings = max_position + reserved
        base.register_forward_pre_hook(_keep_mask_small, with_kwargs=True)
        return model

    @staticmethod
    def replace_self_attention_layer_with_sparse_self_attention_layer(
        config: Any, layers: Sequence[Any], sparsity_config: SparsityConfig | None = None
    ) -> Sequence[Any]:
        """Swaps each `layer.attention.self` for a sparse one with the same projections. Returns the layers."""
        _replace(config, layers, sparsity_config, max(DEFAULT_LENGTH, getattr(config, "max_position_embeddings", 0)))
        return layers

    @staticmethod
    def pad_to_block_size(
        block_size: int,
        input_ids: Tensor | None,
        attention_mask: Tensor | None,
        token_type_ids: Tensor | None,
        position_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        pad_token_id: int,
        model_embeddings: Callable[[Tensor], Tensor] | None,
    ) -> tuple[Any, ...]:
        """Pads the inputs on the right to a multiple of `block_size`; None passes through.

        Returns:
            `(pad_len, input_ids, attention_mask, token_type_ids, position_ids, inputs_embeds)`.
        """
        tokens = inputs_embeds if input_ids is None else input_ids
        if tokens is None:
            raise ValueError("pass input_ids or inputs_embeds; both are None")
        pad_len = -tokens.shape[1] % check_positive("block_size", block_size)
        if pad_len and inputs_embeds is not None:
            if model_embeddings is None:
                raise ValueError("model_embeddings is needed to pad inputs_embeds; pass model.get_input_embeddings()")
            ids = torch.full((len(inputs_embeds), pad_len), pad_token_id, device=inputs_embeds.device)
            inputs_embeds = torch.cat([inputs_embeds, model_embeddings(ids)], 1)
        fills = ((input_ids, pad_token_id), (attention_mask, 0), (token_type_ids, 0), (position_ids, pad_token_id))
        padded = (t if t is None or not pad_len else nn.functional.pad(t, (0, pad_len), value=v) for t, v in fills)
        return pad_len, *padded, inputs_embeds

    @staticmethod
    def unpad_sequence_output(pad_len: int, sequence_output: Tensor) -> Tensor:
        return sequence_output[:, :-pad_len] if pad_len > 0 else sequence_output


def _base_of(model: Any) -> tuple[Any, int]:
    """The model under the task's head, and how many rows of its position table are not positions."""
    for name, reserved in (("bert", 0), ("roberta", 2)):
        if hasattr(model, name):
            return getattr(model, name), reserved
    raise ValueError(
        f"model must have a .bert or .roberta attribute, as BertForMaskedLM does, got a {type(model).__name__}"
    )


def _replace(config: Any, layers: Sequence[Any], sparsity_config: SparsityConfig | None, length: int) -> None:
    if getattr(config, "is_decoder", False):
        raise ValueError("config.is_decoder is set, but only encoders can be converted: the layers are not causal")
    for name, _ in (named for layer in layers for named in layer.attention.self.named_parameters()):
        if name.split(".")[0] not in ("query", "key", "value"):
            raise ValueError(f"a sparse layer has no place for the attention's {name}; convert a model without it")
    sparsity_config = FixedSparsityConfig(num_heads=4) if sparsity_config is None else sparsity_config
    length += -length % sparsity_config.block
    for layer in layers:
        dense = layer.attention.self
        sparse = TransformersSparseSelfAttention(config, sparsity_config, max_seq_length=length)
        sparse.to(dense.query.weight.device).train(dense.training)
        sparse.query, sparse.key, sparse.value = dense.query, dense.key, dense.value
        layer.attention.self = sparse


def _keep_mask_small(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """transformers expands a `[B, L]` padding mask to `L` by `L`, but hands a 4-D one to the layers as it is."""

    def small(mask: Any) -> Any:
        return mask.bool()[:, None, None] if isinstance(mask, Tensor) and mask.dim() == 2 else mask

    if len(args) > 1:
        return (args[0], small(args[1]), *args[2:]), kwargs
    return args, {**kwargs, "attention_mask": small(kwargs.get("attention_mask"))}
