"""Copies of the tensors whose rows the kernels cannot read where they lie."""

from collections.abc import Mapping

from torch import Tensor

from ...call.core import Call
from ...call.layouts import ROW_BYTES_LIMIT, VECTOR_BYTES, empty_rows, is_node_major, unshared
from ...call.options import FUNCTIONS
from .variants import ELEMENTS, has_scalar_keys


def needed(call: Call, inputs: Mapping[str, Tensor]) -> dict[int, Tensor]:
    """For the place of each input that must be copied, a meta tensor like the copy."""
    found, scalars = {}, ("query", "key") if has_scalar_keys(call) else ()
    for place, (name, tensor) in enumerate(inputs.items()):
        if name in scalars:
            # Heads that take an entry together find its keys in one sector, if those lie as its values do.
            is_apart = name == "key" and is_node_major(call.value) and not is_node_major(tensor)
            if is_apart or tensor.stride(2) * tensor.itemsize >= ROW_BYTES_LIMIT:
                found[place] = _layout(tensor, call.value if is_apart else tensor, 1)
        elif _holds_rows(name, tensor) and not is_aligned(tensor):
            dim, like = tensor.shape[3], inputs["out"] if name == "grad_out" else tensor
            found[place] = _layout(tensor, like, dim + -dim % (VECTOR_BYTES // tensor.itemsize))
        elif name == "bias" and tensor.stride(2) * tensor.itemsize >= ROW_BYTES_LIMIT:
            found[place] = tensor.new_empty(tensor.shape, device="meta")
    return found


def made(tensor: Tensor, layout: Tensor) -> Tensor:
    """Padded with zero channels."""
    tensor, layout, dim = unshared(tensor), unshared(layout), tensor.shape[-1]
    copy = tensor.new_empty_strided(layout.shape, layout.stride())
    if layout.shape[-1] == dim:
        return copy.copy_(tensor)
    copy[..., dim:], copy[..., :dim] = 0, tensor
    return copy


def _holds_rows(name: str, tensor: Tensor) -> bool:
    return tensor.dim() == 4 and tensor.dtype in ELEMENTS and name != "stats" and not name.startswith(FUNCTIONS)


def is_aligned(tensor: Tensor) -> bool:
    """Whether kernels can read its rows 16 bytes at a time."""
    size, dim = tensor.itemsize, tensor.shape[3]
    batch, head, row, channel = tensor.stride()
    aligned = (tensor.data_ptr() | (batch | head | row | dim) * size) % VECTOR_BYTES == 0
    return aligned and channel == 1 and row * size < ROW_BYTES_LIMIT


def _layout(tensor: Tensor, like: Tensor, dim: int) -> Tensor:
    rows = empty_rows(like, (*unshared(tensor).shape[:3], dim), tensor.dtype, "meta")
    return rows.expand(len(tensor), -1, -1, -1)
