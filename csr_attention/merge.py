"""Combines attention over disjoint sets of keys."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import checks


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The `(out, lse)` of attending over all the parts' keys at once, differentiably.

    Args:
        outs: Each part's output, `[B, H, M, Dv]`.
        lses: Each part's log-sum-exp, `[B, H, M]`, from `return_lse=True`.

    A row that is empty in every part gives zeros, an `lse` of -inf, and zero gradients.
    """
    _check_parts(outs, lses)
    stacked = torch.stack(list(lses))
    stacked = stacked.to(torch.promote_types(stacked.dtype, torch.float32))
    absent = stacked == -torch.inf
    empty = absent.all(0)
    stacked = torch.where(empty, 0, stacked)  # keeps -inf - -inf out of both directions
    peak = stacked.detach().amax(0)  # taken out by hand, or the gradient of `logsumexp` drowns in huge values
    shares = stacked.softmax(0)[..., None]
    out = torch.where(absent[0, ..., None], 0, outs[0]) * shares[0]
    for part in range(1, len(outs)):
        out = out + torch.where(absent[part, ..., None], 0, outs[part]) * shares[part]
    return out.to(outs[0].dtype), torch.where(empty, -torch.inf, peak + (stacked - peak).logsumexp(0))


def _check_parts(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    if len(outs) != len(lses) or len(outs) == 0:
        raise ValueError(f"outs and lses need one tensor for each part, at least one; got {len(outs)} and {len(lses)}")
    first = checks.check_dense("outs[0]", outs[0])
    for part, (out, lse) in enumerate(zip(outs, lses)):
        for name, tensor, shape in ((f"outs[{part}]", out, first.shape), (f"lses[{part}]", lse, first.shape[:3])):
            if checks.check_float(name, tensor, first.device).shape != shape:
                raise ValueError(f"{name} must be {list(shape)} to match outs[0], got {list(tensor.shape)}")
        checks.check_same_dtype(**{"outs[0]": first, f"outs[{part}]": out})
