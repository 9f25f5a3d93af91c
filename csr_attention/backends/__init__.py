"""What runs the stages on each device.

Both backends offer `sddmm`, `spmm`, `softmax` and `softmax_backward` on contiguous tensors. The two products write
into their first argument, which for `sddmm` starts as zeros.
"""

from types import ModuleType

from torch import Tensor

from . import cpu, cuda


def backend_for(tensor: Tensor) -> ModuleType:
    return cuda if tensor.is_cuda else cpu
