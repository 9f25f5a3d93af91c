"""Builders of patterns. Each takes time and memory in proportion to its entries, or to its runs of consecutive keys.

`n` is the number of queries. For decoding, `query_start` is the first query's position among the keys (an integer,
or one per batch element), and `num_keys` defaults to `query_start + n`.
"""

from .pattern.builders.grids import axial, neighborhood
from .pattern.builders.joins import block_diagonal, stack_batch, stack_heads
from .pattern.builders.models import bigbird, longformer
from .pattern.builders.neighbours import knn
from .pattern.builders.ranges import blocks, ranges
from .pattern.builders.rules import from_rule
from .pattern.builders.sampling import random
from .pattern.builders.sequences import causal, documents, full, global_tokens, strided, window
from .pattern.builders.tables import top_k

__all__ = [
    "axial",
    "bigbird",
    "block_diagonal",
    "blocks",
    "causal",
    "documents",
    "from_rule",
    "full",
    "global_tokens",
    "knn",
    "longformer",
    "neighborhood",
    "random",
    "ranges",
    "stack_batch",
    "stack_heads",
    "strided",
    "top_k",
    "window",
]
