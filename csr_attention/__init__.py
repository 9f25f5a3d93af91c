"""Attention over any CSR pattern for PyTorch, forward and backward."""

from . import nn, patterns
from .functional import attention_weights, explain, merge_attention, sddmm, softmax, sparse_attention, spmm
from .pattern import Pattern

__version__ = "0.1.0"
__all__ = [
    "Pattern",
    "attention_weights",
    "explain",
    "merge_attention",
    "nn",
    "patterns",
    "sddmm",
    "softmax",
    "sparse_attention",
    "spmm",
]
