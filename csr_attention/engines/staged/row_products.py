"""The two products on CUDA for a pattern made with `check=False`. See kernels/staged/products.cu.

cuSPARSE has to be told the number of entries, for which the host would wait.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...call.layouts import unshared
from ...pattern import Pattern
from ...runtime.launch import Kernel
from ...runtime.structs import View
from .warp_softmax import REALS, THREADS, Rows, rows_of

LANES = 32


class Dense(NamedTuple):
    lines: View
    heads_per_key: int
    dim: int


@functools.cache
def kernel(name: str, dtype: torch.dtype) -> Kernel:
    return Kernel("staged/products.cu", name, {"REAL": REALS[dtype], "LANES": LANES}, (Dense, Rows))


def sample(a: Tensor, b: Tensor, pattern: Pattern) -> Tensor:
    values = a.new_zeros(*a.shape[:2], pattern.num_slots)
    _launch("sample", values, a.contiguous(), b, pattern)
    return values


def combine(values: Tensor, dense: Tensor, pattern: Pattern, skip_zeros: bool) -> Tensor:
    out = dense.new_empty(*values.shape[:2], pattern.shape[2], dense.shape[3])
    _launch("combine", values.contiguous(), out, dense, pattern, skip_zeros=int(skip_zeros))
    return out


def _launch(name: str, values: Tensor, by_row: Tensor, by_key: Tensor, pattern: Pattern, **more: Any) -> None:
    by_key = unshared(by_key).contiguous().expand_as(by_key)
    dense = Dense(View(by_key, *by_key.stride()[:3]), values.shape[1] // by_key.shape[1], by_key.shape[3])
    blocks, rows = -(-by_row.shape[:3].numel() * LANES // THREADS), rows_of(pattern, values.shape)
    kernel(name, values.dtype)(
        values.device, blocks, THREADS, values=values, by_row=by_row, dense=dense, rows=rows, **more
    )
