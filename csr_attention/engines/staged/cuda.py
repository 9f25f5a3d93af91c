"""The three stages on CUDA."""

from .cusparse import sddmm, spmm
from .warp_softmax import softmax, softmax_backward

__all__ = ["sddmm", "softmax", "softmax_backward", "spmm"]
