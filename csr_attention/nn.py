"""`torch.nn.MultiheadAttention` over a pattern, and the module that holds one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .call import checks
from .functional import attention_weights, sparse_attention
from .pattern import Pattern
from .pattern.buffer import PatternBuffer
from .pattern.checks import check_positive
from .runtime.private import assert_when_run, is_traced

__all__ = ["PatternBuffer", "SparseMultiheadAttention"]


class SparseMultiheadAttention(nn.Module):
    """Multi-head attention over a `Pattern`, batch first, with the parameters of `torch.nn.MultiheadAttention`.

    In torch's module True hides a key; here **True keeps it**. So that neither is taken for the other, the masks have
    other names, `keep_keys` and `keep_pairs`, and a boolean mask under torch's name raises.

    A subclass that supplies `pattern` can be the attention of torch's encoder and decoder layers.

    Args:
        embed_dim: The width of the queries and of the output.
        num_heads: The number of heads, which must divide `embed_dim`.
        dropout: The probability of dropping each attention weight while training.
        bias: Whether the projections have a bias.
        kdim: The width of the keys; `embed_dim` by default.
        vdim: The width of the values; `embed_dim` by default.
        batch_first: Must be True.
        engine: As in `sparse_attention`.
    """

    # torch's layers read both. Were the second True, they would run their own dense kernel on our parameters.
    batch_first = True
    _qkv_same_embed_dim = False

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        *,
        dropout: float = 0.0,
        bias: bool = True,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = True,
        engine: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embed_dim, self.num_heads, self.dropout, self.engine = embed_dim, num_heads, dropout, engine
        self.kdim, self.vdim = embed_dim if kdim is None else kdim, embed_dim if vdim is None else vdim
        self._check_options(batch_first)

        def parameter(*shape: int, exists: bool) -> nn.Parameter | None:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if exists else None

        packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = parameter(3 * embed_dim, embed_dim, exists=packed)
        self.q_proj_weight = parameter(embed_dim, embed_dim, exists=not packed)
        self.k_proj_weight = parameter(embed_dim, self.kdim, exists=not packed)
        self.v_proj_weight = parameter(embed_dim, self.vdim, exists=not packed)
        self.in_proj_bias = parameter(3 * embed_dim, exists=bias)
        self.out_proj = nn.Linear(embed_dim, embed_dim, bias=bias, device=device, dtype=dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Initialises the parameters from the same distributions as torch's module."""
        self.out_proj.reset_parameters()
        for weight in (self.in_proj_weight, self.q_proj_weight, self.k_proj_weight, self.v_proj_weight):
            if weight is not None:
                nn.init.xavier_uniform_(weight)
        if self.in_proj_bias is not None:
            nn.init.zeros_(self.in_proj_bias)
            nn.init.zeros_(self.out_proj.bias)

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        pattern: Pattern | None = None,
        *,
        keep_keys: Tensor | None = None,
        keep_pairs: Tensor | None = None,
        bias: Tensor | None = None,
        score_mod: Callable[..., Any] | None = None,
        is_causal: bool = False,
        query_start: int | Tensor | None = None,
        need_weights: bool = False,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Attends from `query` to the keys that `pattern` lists.

        Args:
            query: `[B, M, embed_dim]`, or for self-attention the nested tensor that `TransformerEncoder` makes.
            key: `[B, N, kdim]`; `query` by default.
            value: `[B, N, vdim]`; `key` by default.
            pattern: Which keys each query attends to. Required.
            keep_keys: `[B, N]`, bool. **True keeps** a key: pass `~key_padding_mask` for torch's mask.
            keep_pairs: `[M, N]` or `[B, H, M, N]`, bool. **True keeps** a pair: pass `~attn_mask` for torch's mask.
            bias: `[E]` or `[B, H, E]`, added to each entry's score.
            score_mod: `(score, b, h, i, j) -> score`, as in `sparse_attention`.
            is_causal: Also hides entries with `column > row + query_start`.
            query_start: The first query's position among the keys. Required if causal and `M != N`.
            need_weights: Whether to compute the weights.
            key_padding_mask: `[B, N]` of 0 and -inf, as torch's layers pass it. Checking that costs a host sync.
            attn_mask: The same, `[M, N]` or `[B * H, M, N]`.

        Returns:
            The output, `[B, M, embed_dim]`, and None or each entry's weight before dropout, `[B, H, E]`.
        """
        if pattern is None:
            raise TypeError(
                "pattern is required: call module(query, pattern=...) or module(query, key, value, pattern)"
            )
        key = query if key is None else key
        value = key if value is None else value
        lengths = None
        if any(isinstance(x, Tensor) and x.is_nested for x in (query, key, value)):
            lengths = _lengths(query, key, value)
            query = key = value = _padded(query, lengths, pattern)
        self._check_inputs(query, key, value)
        checks.check_pattern(pattern, query.device)
        shape = (max(query.shape[0], key.shape[0]), self.num_heads, query.shape[1], key.shape[1])
        _check_masks(keep_keys, keep_pairs, shape, query.device)
        if key_padding_mask is not None or attn_mask is not None:
            keys, pairs = _from_torch_masks(key_padding_mask, attn_mask, shape, query.device)
            keep_keys, keep_pairs = _both(keep_keys, keys), _both(keep_pairs, pairs)
        if lengths is not None:
            is_token = torch.arange(shape[3]) < torch.tensor(lengths)[:, None]
            keep_keys = _both(keep_keys, is_token.to(query.device))

        q, k, v = (x.unflatten(2, (self.num_heads, -1)).transpose(1, 2) for x in self._project(query, key, value))
        scoring: dict[str, Any] = {
            "key_padding_mask": keep_keys,
            "attn_mask": keep_pairs,
            "bias": bias,
            "score_mod": score_mod,
            "is_causal": is_causal,
            "query_start": query_start,
        }
        dropout_p = self.dropout if self.training else 0.0
        out = sparse_attention(q, k, v, pattern, dropout_p=dropout_p, engine=self.engine, **scoring)
        weights = attention_weights(q, k, pattern, **scoring) if need_weights else None
        out = self.out_proj(out.transpose(1, 2).flatten(2))
        if lengths is not None:
            out = torch.nested.as_nested_tensor([rows[:length] for rows, length in zip(out, lengths)])
        return out, weights

    def extra_repr(self) -> str:
        return f"embed_dim={self.embed_dim}, num_heads={self.num_heads}, dropout={self.dropout}"

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> Sequence[Tensor]:
        weights: Any
        if self.in_proj_weight is None:
            weights = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        elif query is key and key is value:
            return functional.linear(query, self.in_proj_weight, self.in_proj_bias).chunk(3, dim=2)
        else:
            weights = self.in_proj_weight.chunk(3)
        biases = (None, None, None) if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return list(map(functional.linear, (query, key, value), weights, biases))

    def _check_options(self, batch_first: bool) -> None:
        for name in ("embed_dim", "num_heads", "kdim", "vdim"):
            check_positive(name, getattr(self, name))
        if self.embed_dim % self.num_heads:
            raise ValueError(f"num_heads must divide embed_dim, got {self.num_heads} and {self.embed_dim}")
        checks.check_probability("dropout", self.dropout)
        if not batch_first:
            raise ValueError("batch_first must be True; pass x.transpose(0, 1) for [length, batch, width] inputs")

    def _check_inputs(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        for name, x, width in (("query", query, self.embed_dim), ("key", key, self.kdim), ("value", value, self.vdim)):
            if checks.check_float(name, x).dim() != 3 or x.shape[2] != width:
                remedy = f"; pass {name}[None] for a single sequence" if x.dim() == 2 else ""
                raise ValueError(f"{name} must be [batch, length, {width}], got {list(x.shape)}{remedy}")


def _lengths(query: Tensor, key: Tensor, value: Tensor) -> list[int]:
    if not (query is key is value and query.layout == torch.strided and query.dim() == 3):
        raise TypeError(
            "a nested query, key or value must be one strided [batch, length, width] tensor for all three; "
            "otherwise pad them, and pass keep_keys"
        )
    return [len(sequence) for sequence in query.unbind()]


def _padded(nested: Tensor, lengths: list[int], pattern: Pattern) -> Tensor:
    """The batch at its length before nesting, which only the pattern still knows."""
    checks.check_pattern(pattern, nested.device)
    return nested.to_padded_tensor(0.0, (len(lengths), max(pattern.shape[2], *lengths), nested.size(2)))


def _both(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return a if b is None else b if a is None else a & b


def _from_torch_masks(
    padding: Tensor | None, mask: Tensor | None, shape: Sequence[int], device: torch.device
) -> tuple[Tensor | None, Tensor | None]:
    keys = _kept("key_padding_mask", padding, "keep_keys", device)
    pairs = _kept("attn_mask", mask, "keep_pairs", device)
    if pairs is not None and pairs.dim() == 3 and len(pairs) == shape[0] * shape[1]:
        pairs = pairs.unflatten(0, shape[:2])
    _check_masks(keys, pairs, shape, device, names=("key_padding_mask", "attn_mask"))
    return keys, pairs


def _kept(name: str, mask: Tensor | None, ours: str, device: torch.device) -> Tensor | None:
    """True where a mask of 0 and -inf keeps. No other mask means the same in torch's module and in this package."""
    if mask is None:
        return None
    if not checks.check_tensor(name, mask, device).is_floating_point():
        raise TypeError(
            f"{name} is refused as {mask.dtype}, because True hides in torch.nn.MultiheadAttention but keeps in "
            f"csr_attention; pass {ours}=~{name} for a boolean mask made for torch, or give torch's layer "
            "torch.where(mask, -torch.inf, 0)"
        )
    message = (
        f"{name} may hold only 0 and -inf, and gets no gradient; pass {ours} to hide keys, "
        "or bias=pattern.gather(...) to add to the scores"
    )
    if mask.requires_grad:
        raise TypeError(message)
    keeps = mask == 0
    only_hides = (keeps | mask.isneginf()).all()
    if is_traced(mask) or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        assert_when_run(only_hides, message)
    elif not torch.func.debug_unwrap(only_hides).all():  # in every example of `vmap`
        raise TypeError(message)
    return keeps


def _check_masks(
    keys: Tensor | None,
    pairs: Tensor | None,
    shape: Sequence[int],
    device: torch.device,
    names: Sequence[str] = ("keep_keys", "keep_pairs"),
) -> None:
    for name, mask in zip(names, (keys, pairs)):
        if mask is not None and checks.check_tensor(name, mask, device).dtype != torch.bool:
            raise TypeError(
                f"{name} must be boolean, True where attention is allowed, got {mask.dtype}; "
                "pass mask == 1 for a mask of ones and zeros, or mask == 0 for one of 0 and -inf"
            )
    if keys is not None:
        checks.check_broadcasts(names[0], keys, (shape[0], shape[3]), "[batch, keys]")
    if pairs is not None:
        meaning = "[queries, keys] or [batch, heads, queries, keys]"
        checks.check_broadcasts(names[1], pairs, shape[2:] if pairs.dim() == 2 else shape, meaning)
