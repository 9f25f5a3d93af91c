"""DeepSpeed's attention module, as one call of `sparse_attention`."""

import functools
import warnings
import weakref
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ...call import checks
from ...call.layouts import working_dtype
from ...functional import sparse_attention
from ...pattern import Pattern
from ...pattern.storage.csr import unexpanded
from ...runtime.cache import Cache
from ...runtime.private import unobserved, version_of
from ..eager import bookkeeping
from .masks import as_attn_mask, as_key_padding, as_rpe, check_mode, only_hides
from .matmul import MatMul
from .overrides import check_overrides
from .softmax import Softmax
from .sparsity_config import FixedSparsityConfig, SparsityConfig

Value = TypeVar("Value")

DEFAULT_LENGTH = 2048

CAPACITY = 32
"""A module keeps the patterns and operators of this many of the latest lengths."""

_MASKS = ("key_padding_mask", "attn_mask")
_STEPS = ("get_ops", "transpose_key_for_scores", "transpose_mask_for_sparse")

_patterns: weakref.WeakValueDictionary[Hashable, Pattern] = weakref.WeakValueDictionary()
"""By layout, so that the layers of a model share a pattern and its plans."""


class SparseSelfAttention(nn.Module):
    """Attention over the blocks of a layout, with scale `D ** -0.5` and no dropout.

    Args:
        sparsity_config: Makes the layout; by default `FixedSparsityConfig(num_heads=4)`.
        key_padding_mask_mode, attn_mask_mode: "add" adds the mask to the scores; with "mul", zero hides.
        max_seq_length: The length of the buffer `master_layout`. Shorter inputs use its top-left corner.
    """

    master_layout: Tensor

    def __init__(
        self,
        sparsity_config: SparsityConfig | None = None,
        key_padding_mask_mode: str = "add",
        attn_mask_mode: str = "mul",
        max_seq_length: int = DEFAULT_LENGTH,
    ) -> None:
        super().__init__()
        self.sparsity_config = FixedSparsityConfig(num_heads=4) if sparsity_config is None else sparsity_config
        self.key_padding_mask_mode = check_mode("key_padding_mask_mode", key_padding_mask_mode)
        self.attn_mask_mode = check_mode("attn_mask_mode", attn_mask_mode)
        with unobserved():
            self.register_buffer("master_layout", self.sparsity_config.make_layout(max_seq_length))
        self._is_broadcast = False
        self._derived = _Derived()

    @property
    def max_seq_length(self) -> int:
        return self.master_layout.shape[2] * self.sparsity_config.block

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        rpe: Tensor | None = None,
        key_padding_mask: Tensor | None = None,
        attn_mask: Tensor | None = None,
        *,
        _modes: tuple[str, str] | None = None,
    ) -> Tensor:
        """Attends with `[B, H, L, D]` tensors; `rpe` is `[B, H, L, L]`, and the masks are `[B, L]` and `[L, L]`."""
        masks, modes = (key_padding_mask, attn_mask), _modes or (self.key_padding_mask_mode, self.attn_mask_mode)
        batch, heads, length, _ = checks.check_dense("query", query).shape
        if checks.check_dense("key", key).shape[2] != length:
            key = key.mT
        if not query.shape == key.shape == checks.check_dense("value", value).shape:
            raise NotImplementedError(
                f"query, key and value must have one shape, got {[list(t.shape) for t in (query, key, value)]}; "
                "csr_attention.sparse_attention takes other shapes"
            )
        device, shape = query.device, (batch, heads, length, length)
        pattern, stored = self._remembered((heads, length, device), lambda: self._pattern(heads, length, device))

        terms = [] if rpe is None else [as_rpe(checks.check_float("rpe", rpe, device), shape)]
        keep: dict[str, Tensor] = {}
        is_padding_alone = rpe is None and masks[1] is None
        for name, shaped, mask, mode in zip(_MASKS, (as_key_padding, as_attn_mask), masks, modes):
            if mask is None:
                continue
            mask = unexpanded(shaped(checks.check_tensor(name, mask, device), shape))
            if check_mode(f"{name}_mode", mode) == "mul":
                keep[name] = mask.bool()
                continue
            if mask.dtype == torch.bool:
                warnings.warn(f"a boolean {name} in 'add' mode hides nothing; use {name}_mode='mul'", stacklevel=2)
            mask = mask.to(query.dtype)
            if only_hides(mask, stored if is_padding_alone else None):
                keep[name] = mask == 0
            else:
                terms.append(mask)

        padding, attn_mask = (keep.get(name) for name in _MASKS)
        dtype = working_dtype(query.dtype)
        bias = functools.reduce(torch.add, (pattern.gather(t).to(dtype) for t in terms)) if terms else None
        padding = None if padding is None else padding[:, 0, 0]
        return sparse_attention(query, key, value, pattern, None, padding, attn_mask, bias=bias)

    def get_layout(self, L: int) -> Tensor:
        """The top-left corner of `master_layout` that covers `L` tokens, on the CPU."""
        block = self.sparsity_config.block
        if L < 0 or L % block:
            raise ValueError(f"the length must be a multiple of the block size {block}, got {L}; see pad_to_block_size")
        if self.max_seq_length < L:
            raise ValueError(f"the length is {L}, but max_seq_length is {self.max_seq_length}; pass a larger one")
        self._broadcast_once()
        return self.master_layout[:, : L // block, : L // block].cpu()

    def get_ops(self, H: int, L: int) -> tuple[MatMul, MatMul, Softmax]:
        """The stand-alone operators `(sdd, dsd, softmax)` for `H` heads and `L` tokens."""

        def build() -> tuple[MatMul, MatMul, Softmax]:
            layout, block = self._layout_for(H, L).expand(H, -1, -1), self.sparsity_config.block
            return MatMul(layout, block, "sdd", trans_b=True), MatMul(layout, block, "dsd"), Softmax(layout, block)

        return self._remembered((H, L), build)

    def _layout_for(self, heads: int, length: int) -> Tensor:
        """With a single head if all are alike."""
        layout = self.get_layout(length)
        if (layout == layout[:1]).all():
            return layout[:1]
        if len(layout) != heads:
            raise ValueError(f"sparsity_config has {len(layout)} heads but the call has {heads}; set its num_heads")
        return layout

    def _pattern(self, heads: int, length: int, device: torch.device) -> tuple[Pattern, Tensor]:
        """The pattern, and its layout as booleans on the same device."""
        check_overrides(self, SparseSelfAttention, _STEPS, ("forward",))
        stored, block = self._layout_for(heads, length) != 0, self.sparsity_config.block
        key = (stored.shape, stored.numpy().tobytes(), block, device)
        stored = stored.to(device)
        return _patterns.get(key) or _patterns.setdefault(key, Pattern.from_block_layout(stored, block)), stored

    @bookkeeping
    def _remembered(self, key: Hashable, build: Callable[[], Value]) -> Value:
        self._broadcast_once()
        return self._derived.get(self.master_layout, key, build)

    def _broadcast_once(self) -> None:
        """Gives every process rank 0's layout, since each drew its own random blocks."""
        dist = torch.distributed
        if not self._is_broadcast and dist.is_available() and dist.is_initialized():
            with unobserved():
                layout = self.master_layout.to("cuda" if dist.get_backend() == "nccl" else self.master_layout.device)
                layout = layout.clone()
                dist.broadcast(layout, src=0)
                self.master_layout = layout.to(self.master_layout.device)
            self._is_broadcast = True

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        """DeepSpeed's BERT layers save a layout of the default length, whatever the model's: it becomes the corner."""
        name, own = f"{prefix}master_layout", self.master_layout
        n = DEFAULT_LENGTH // self.sparsity_config.block
        if isinstance(saved := state_dict.get(name), Tensor) and own.shape != saved.shape == (len(own), n, n):
            side = min(n, own.shape[2])
            state_dict[name] = own.clone()
            state_dict[name][:, :side, :side] = saved[:, :side, :side]
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class _Derived:
    """Values that hold while a layout keeps its contents. A copy or a pickle starts empty."""

    def __init__(self) -> None:
        self._values: Cache[Any] = Cache(CAPACITY)
        self._source: Tensor | None = None
        self._version: int | None = None
        self._contents = torch.empty(0, device="cpu")

    def get(self, layout: Tensor, key: Hashable, build: Callable[[], Value]) -> Value:
        version = version_of(layout)
        if version is None or self._source is not layout or self._version != version:
            # DistributedDataParallel rewrites buffers on every step, so a new version need not be a new layout.
            contents = layout.to("cpu", copy=True)
            if not torch.equal(contents, self._contents):
                self._values, self._contents = Cache(CAPACITY), contents
            self._source, self._version = layout, version
        return self._values.get(key, build)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Derived, ()
