"""`score_mod` and `product_mod`: from a Python function to a `Program`, and from that to PyTorch or CUDA."""

from .function import Function
from .program import PRODUCT, SCORE, SIGNATURES, Program, Signature
from .tape import tape_of
from .tracing import renumbered, taped, trace, translated

__all__ = [
    "PRODUCT",
    "SCORE",
    "SIGNATURES",
    "Function",
    "Program",
    "Signature",
    "renumbered",
    "tape_of",
    "taped",
    "trace",
    "translated",
]
