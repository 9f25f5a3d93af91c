"""Builders of patterns. Each takes time and memory in proportion to the entries that it makes.

`n` is the number of queries. For decoding, `query_start` is the first query's position among the keys (an integer,
or one per batch element), and `num_keys` defaults to `query_start + n`.
"""

from .sequences import causal, documents, full, global_tokens, strided, window
from .tables import top_k

__all__ = ["causal", "documents", "full", "global_tokens", "strided", "top_k", "window"]
