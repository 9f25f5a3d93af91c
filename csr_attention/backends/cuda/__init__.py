"""The CUDA backend: cuSPARSE, our own kernels, and the means to compile and launch them. CuPy loads on first use."""

from .cusparse import sddmm, spmm
from .warp_softmax import softmax, softmax_backward

__all__ = ["sddmm", "softmax", "softmax_backward", "spmm"]
