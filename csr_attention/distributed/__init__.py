"""Attention across the ranks of a process group, moving only the keys and values that the pattern names."""

from .attention import sparse_attention
from .planning import Traffic, split_pattern, traffic
from .sharded import ShardedPattern

__all__ = ["ShardedPattern", "Traffic", "sparse_attention", "split_pattern", "traffic"]
