"""Forward and backward on one pattern with random inputs, checked and measured beside dense masked attention."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..functional import explain, sparse_attention
from ..pattern import Pattern
from .measure import median_ms, peak_bytes
from .reference import TOLERANCE, SampledReference

SECONDS_PER_MEDIAN = 0.3
MOST_DENSE_FLOPS = {"cpu": 2e11, "cuda": 5e13}
"""Keeps a dense step to a few seconds."""
MOST_CPU_MASK_BYTES = 2**30


def run(pattern: Pattern, *, heads: int, dim: int, dtype: torch.dtype, engine: str) -> bool:
    """Prints the findings as they come, and returns whether the results were right."""
    batch, _, rows, keys = pattern.shape
    torch.manual_seed(0)
    *qkv, grad_out = (
        torch.randn(batch, heads, length, dim, dtype=dtype, device=pattern.device)
        for length in (rows, keys, keys, rows)
    )
    query, key, value = (tensor.requires_grad_() for tensor in qkv)
    place = torch.cuda.get_device_name(pattern.device) if query.is_cuda else "the CPU"
    _say("inputs", f"{heads} heads of dimension {dim} in {str(dtype).removeprefix('torch.')}, on {place}")
    explanation = explain(query, key, value, pattern, engine=engine)
    _say("engine", f"{explanation.engine} ({explanation.reason})")

    sparse = partial(sparse_attention, offset=pattern, engine=engine)
    reference = SampledReference(query, key, value, pattern)
    errors = reference.errors(_step(sparse, qkv, reference.grad_out()))
    is_right = max(errors.values()) <= TOLERANCE[dtype]
    listing = ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
    _say("error", f"{listing} (relative, against float64 on {len(reference.rows)} rows)")
    if not is_right:
        _say("WRONG", f"the limit for this dtype is {TOLERANCE[dtype]:.1e}")

    print(f"\n{'':<18}{'forward ms':>12}{'with backward':>15}{'peak MiB':>10}")
    sparse_ms = _measure("sparse_attention", sparse, qkv, grad_out, pattern.nbytes)
    if _dense_fits(pattern, query):
        mask = _additive_mask(pattern, query)
        dense = partial(scaled_dot_product_attention, attn_mask=mask)
        ratio = _measure("dense, masked", dense, qkv, grad_out, mask.nbytes) / sparse_ms
        print(f"\nWith backward, dense masked attention takes {ratio:.2f} times as long.")
    else:
        print(f"\nDense masked attention was left out: {rows:,} x {keys:,} scores a head are too many.")
    return is_right


def _say(label: str, text: str) -> None:
    print(f"{label + ':':<8}{text}", flush=True)


def _step(attend: Callable[..., Tensor], qkv: Sequence[Tensor], grad_out: Tensor) -> tuple[Tensor, ...]:
    out = attend(*qkv)
    return out, *torch.autograd.grad(out, qkv, grad_out)


def _measure(name: str, attend: Callable[..., Tensor], qkv: Sequence[Tensor], grad_out: Tensor, held: int) -> float:
    """Prints a line of the table and returns the step's time. `held` counts the bytes of the pattern or the mask."""
    step, device = partial(_step, attend, qkv, grad_out), grad_out.device
    with torch.no_grad():
        forward_ms = median_ms(lambda: attend(*qkv), device, seconds=SECONDS_PER_MEDIAN)
    step_ms = median_ms(step, device, seconds=SECONDS_PER_MEDIAN)
    peak = held + sum(tensor.nbytes for tensor in (*qkv, grad_out)) + peak_bytes(step, device)
    print(f"{name:<18}{forward_ms:>12,.2f}{step_ms:>15,.2f}{peak / 2**20:>10,.1f}", flush=True)
    return step_ms


def _dense_fits(pattern: Pattern, query: Tensor) -> bool:
    batch, patterns, rows, keys = pattern.shape
    _, heads, _, dim = query.shape
    stores_scores = query.is_cuda and (query.dtype == torch.float64 or dim % 8 > 0)  # no fused kernel takes these
    nbytes = batch * (heads if patterns > 1 or stores_scores else 1) * rows * keys * query.element_size()
    room = torch.cuda.mem_get_info(query.device)[0] // 6 if query.is_cuda else MOST_CPU_MASK_BYTES
    return nbytes <= room and 12 * batch * heads * rows * keys * dim <= MOST_DENSE_FLOPS[query.device.type]


def _additive_mask(pattern: Pattern, query: Tensor) -> Tensor:
    listed = pattern.to_dense()
    if pattern.shape[1] > 1:
        listed = listed.repeat_interleave(query.shape[1] // pattern.shape[1], dim=1)
    return torch.full_like(listed, -torch.inf, dtype=query.dtype).masked_fill_(listed, 0)
