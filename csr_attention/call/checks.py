"""Argument checks shared by `sparse_attention` and the three operators. Each error names the argument and a remedy."""

import math
import numbers
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ..pattern import Pattern
from ..pattern.checks import MAX_SIZE
from ..pattern.storage.csr import unexpanded
from ..runtime.private import is_traced, listing_through_wrappers
from ..runtime.tracers import refuse_jit_trace

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NUMBERS: Any = (float, int, torch.SymFloat, torch.SymInt, numbers.Real)  # the slow, abstract one last

_VIEWS = {
    2: "pass {0}[None, None] for [length, dim]",
    3: "pass {0}[None] for [heads, length, dim], {0}[:, None] for [batch, length, dim], "
    "or {0}.transpose(0, 1)[None] for [length, heads, dim]",
}


def check_tensor(name: str, tensor: Any, device: torch.device | None = None) -> Tensor:
    """A dense tensor, on the device of the call's first tensor."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}; use torch.as_tensor({name})")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be an ordinary dense tensor, not a sparse or nested one")
    if device is not None:
        check_device(name, tensor.device, device)
    return tensor


def check_device(name: str, found: torch.device, device: torch.device) -> None:
    if found != device:
        raise ValueError(f"{name} is on {found} but the call's other tensors are on {device}; use .to('{device}')")


def check_float(name: str, tensor: Any, device: torch.device | None = None) -> Tensor:
    if check_tensor(name, tensor, device).dtype not in FLOATS:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}; use {name}.float()")
    return tensor


def check_dense(name: str, tensor: Any, device: torch.device | None = None) -> Tensor:
    """A floating `[batch, heads, length, dim]` tensor."""
    if check_float(name, tensor, device).dim() != 4:
        remedy = _VIEWS.get(tensor.dim(), "reshape it").format(name)
        raise ValueError(f"{name} must be [batch, heads, length, dim], got {list(tensor.shape)}; {remedy}")
    return tensor


def autocast_kind(tensor: Tensor) -> str:
    """The device type whose autocast applies. The usual two are told without making a `torch.device`."""
    return "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu or tensor.is_meta else tensor.device.type


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which autocast would hand `tensor` to a matrix product."""
    kind = autocast_kind(tensor)
    is_cast = torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype


def autocast(*tensors: Tensor) -> Sequence[Tensor]:
    return [tensor.to(autocast_dtype(tensor)) for tensor in tensors]


def check_same_dtype(**tensors: Tensor) -> None:
    check_dtypes({name: tensor.dtype for name, tensor in tensors.items()})


def check_dtypes(dtypes: Mapping[str, torch.dtype]) -> None:
    if len(set(dtypes.values())) > 1:
        found = ", ".join(f"{name} is {dtype}" for name, dtype in dtypes.items())
        raise TypeError(f"dtypes must match, but {found}; cast them to one dtype, or call under torch.autocast")


def common_size(what: str, **sizes: int) -> int:
    """The size that all of `sizes` broadcast to."""
    common = 1
    for size in sizes.values():
        if common != 1 and size != 1 and size != common:
            found = ", ".join(f"{name} has {size}" for name, size in sizes.items())
            raise ValueError(f"{what} must be equal or 1, but {found}")
        common = common if size == 1 else size
    return common


def check_divides(name: str, count: int, heads: int) -> None:
    if count != heads and (count == 0 or heads % count):
        raise ValueError(f"{name} has {count} heads, which must divide the call's {heads}: consecutive heads share one")


def check_broadcasts(name: str, tensor: Tensor, shape: Sequence[int], meaning: str) -> None:
    if tensor.dim() != len(shape) or any(got != 1 and got != size for got, size in zip(tensor.shape, shape)):
        raise ValueError(f"{name} must be {meaning}, here {list(shape)} (1 broadcasts), got {list(tensor.shape)}")


def check_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, _NUMBERS):
        raise TypeError(f"{name} must be a Python number, got {type(value).__name__}")
    if not -math.inf < value < math.inf:
        raise ValueError(f"{name} must be finite, got {value}")
    return float(value)


def check_probability(name: str, value: Any) -> None:
    if not 0 <= check_number(name, value) <= 1:
        raise ValueError(f"{name} must be between 0 and 1, got {value}")


def check_pattern_fits(
    name: str, shape: Sequence[int], batch: int, heads: int, rows: int, keys: int, *, shares_keys: bool = False
) -> None:
    """`shape` is the pattern's `(b, h, M, N)`; the rest are the call's sizes. Keys that the batch shares count once."""
    b, h, m, n = shape
    if b != 1 and b != batch:
        raise ValueError(f"{name} has batch size {b} but the call has {batch}; it must be that or 1")
    check_divides(name, h, heads)
    if m != rows:
        raise ValueError(f"{name} describes {m} rows but the call has {rows}; offset needs {rows + 1} values per head")
    if n > keys:
        raise ValueError(
            f"{name} is for {n} keys but the call has only {keys}; pass all the keys, "
            f"or build it as Pattern(offset, columns, num_keys={keys})"
        )
    if (size := heads * max(batch * m, n if shares_keys else batch * n)) > MAX_SIZE:
        raise ValueError(
            f"the call is too large: batch x heads x length is {size:,}, and the limit is "
            f"{MAX_SIZE:,}; split query, key and value by batch or heads"
        )


def check_pattern(pattern: Any, device: torch.device) -> Pattern:
    refuse_jit_trace()
    if not isinstance(pattern, Pattern):
        raise TypeError(f"pattern must be a Pattern, got {type(pattern).__name__}; use Pattern(offset, columns)")
    check_device("pattern", pattern.device, device)
    return pattern


def keep_mask(name: str, mask: Tensor) -> Tensor:
    """True where `mask` is not zero. Floating masks are screened for the look of an additive one."""
    if mask.dtype == torch.bool:
        return mask
    mask = unexpanded(mask.detach())
    if not mask.is_floating_point():
        return mask != 0
    return _screen_when_run(name, mask) if is_traced(mask) else _screen(name, mask)


def _screen(name: str, mask: Tensor) -> Tensor:
    keep = mask != 0
    found = [torch.func.debug_unwrap(each).any() for each in (mask < 0, keep)]  # in any example of `vmap`
    with listing_through_wrappers():
        negative, keeps_any = torch.stack(found).tolist()
    if negative:
        raise ValueError(
            f"{name} has negative values, so it looks additive, but here 0 hides and anything else keeps; "
            f"pass {name} == 0 to hide those places, or add values to the scores with bias"
        )
    if mask.numel() and not keeps_any:
        warnings.warn(
            f"{name} is all zeros, which hides everything; if it is an additive mask, pass {name} == 0 or use bias",
            stacklevel=2,
        )
    return keep


@torch.library.custom_op("csr_attention::screen_mask", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _screen_when_run(name: str, mask: Tensor) -> Tensor:
    return _screen(name, mask).contiguous()


_screen_when_run.register_fake(lambda name, mask: mask.new_empty(mask.shape, dtype=torch.bool))
