"""The sparse tensors of xFormers, `masked_matmul`, and its attention patterns."""

from . import attention_patterns, ops, sparse, sparsity_config
from .ops import masked_matmul
from .sparse import BlockSparseTensor, SparseCSRTensor

__all__ = [
    "BlockSparseTensor",
    "SparseCSRTensor",
    "attention_patterns",
    "masked_matmul",
    "ops",
    "sparse",
    "sparsity_config",
]
