"""What a step of `staged` costs, as measured on two CPU cores with AVX2."""

from ...call.core import Call
from ..flops import cell_operations
from . import by_head

BY_HEAD, AT_ONCE = (10e-9, 0.1e-9), (18e-9, 0.12e-9)
"""Seconds for an entry, and for each feature of its key and value."""
OPTION_SECONDS, EDGE_FEATURE_SECONDS = 6e-9, 10e-9
OPERATION_SECONDS = 1.5e-9
ROW_FEATURE_SECONDS = 1.5e-9

BYTE_SECONDS, EXCESS_BYTE_SECONDS = 1.5e-9, 4e-9
"""What a byte held for the entries counts as, and once more if a dense mask would not need it.

`chunked` holds none, so it may be a little slower and still win.
"""
WEIGHT_BYTES, INDEX_BYTES = 4, 16
"""For an entry of each head of the call, and of the pattern, whose transpose is kept."""


def cpu_seconds(call: Call) -> float:
    (batch, heads, rows, dim), (b, h, _, keys), nnz = call.query.shape, call.pattern.shape, call.pattern.nnz
    features, entries = dim + call.value.shape[3], nnz * batch * heads / (b * h)
    entry, feature = BY_HEAD if by_head.suits(call) else AT_ONCE
    entry += features * feature + len(call.options) * OPTION_SECONDS + call.edge_features * EDGE_FEATURE_SECONDS
    entry += cell_operations(call) * OPERATION_SECONDS
    held = entries * WEIGHT_BYTES + nnz * INDEX_BYTES
    memory = held * BYTE_SECONDS + max(held - b * h * rows * keys * WEIGHT_BYTES, 0) * EXCESS_BYTE_SECONDS
    return entries * entry + batch * heads * rows * features * ROW_FEATURE_SECONDS + memory
