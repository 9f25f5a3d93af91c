"""DeepSpeed's masks and relative position terms, as 4-D tensors that broadcast to the scores' `(B, H, M, N)`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...call import checks
from ...pattern.storage.csr import unexpanded
from ...runtime.private import is_traced
from ..eager import bookkeeping

NEGLIGIBLE = -9000.0
"""An added value up to this leaves no weight beside an unmasked key. BERT's -10000 is -9984 in bfloat16."""


def check_mode(name: str, mode: Any) -> str:
    if mode not in ("add", "mul"):
        raise ValueError(f"{name} must be 'add' or 'mul', got {mode!r}")
    return mode


def as_rpe(rpe: Tensor, shape: Sequence[int]) -> Tensor:
    return _matrices("rpe", rpe, shape)


def as_attn_mask(mask: Tensor, shape: Sequence[int]) -> Tensor:
    return _matrices("attn_mask", mask, shape)


def as_key_padding(mask: Tensor, shape: Sequence[int]) -> Tensor:
    if mask.dim() > 2:
        mask = mask.squeeze(tuple(range(1, mask.dim() - 1)))
    checks.check_broadcasts("key_padding_mask", mask, (shape[0], shape[3]), "[batch, keys]")
    return mask[:, None, None]


def _matrices(name: str, term: Tensor, shape: Sequence[int]) -> Tensor:
    if term.dim() != 4 and term.dim() >= 2 and term.shape[:-2].numel() == 1:
        term = term.reshape(1, 1, *term.shape[-2:])
    checks.check_broadcasts(name, term, shape, "[queries, keys] or [batch, heads, queries, keys]")
    return term


@bookkeeping
def only_hides(mask: Tensor, stored: Tensor | None) -> bool:
    """Whether adding `mask` comes to the same as hiding where it is not zero. It costs one host sync.

    Zero and -inf always do. So does a negligible value in a key padding mask, if every row sees an unmasked key:
    pass the layout as `stored`, unless something else may take that key away.
    """
    if mask.requires_grad or is_traced(mask) or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
        return False
    values = unexpanded(mask)
    keeps = values == 0
    verdict = (keeps | values.isneginf()).all()
    if stored is not None and keeps.shape[3] > 1:
        has_key = keeps.unflatten(3, (stored.shape[2], -1)).any(4)
        verdict |= (keeps | (values <= NEGLIGIBLE)).all() & (stored & has_key).any(3).all()
    return bool(verdict)
