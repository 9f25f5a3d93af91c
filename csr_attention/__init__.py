"""Attention over any CSR pattern for PyTorch, forward and backward."""

import sys as _sys

from . import functional, nn, patterns
from .call.projection import EdgeProjection
from .functional import attention_weights, explain, merge_attention, sddmm, softmax, sparse_attention, spmm
from .pattern import Pattern

__version__ = "0.2.0"
__all__ = [
    "EdgeProjection",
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

# A pickle names a function by the module that defined it. These modules of 0.1.0 lead to their functions' public home.
_FORMER_MODULES = {
    functional: "attention merge ops",
    patterns: "patterns.grids patterns.joins patterns.models patterns.rules patterns.sampling patterns.sequences "
    "patterns.tables",
}
_sys.modules.update({f"{__name__}.{old}": home for home, names in _FORMER_MODULES.items() for old in names.split()})
