"""`sparse_attention` as a contestant."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from csr_attention import Pattern, explain, sparse_attention

from .case import Contestant, by_autograd

ENGINES = ("auto", "staged", "chunked", "gather", "tile")
OURS = (*ENGINES, "new", "kept")
"""The last two are "auto" on a new pattern in every step where the case keeps one, and the other way round."""


def kept(
    qkv: Sequence[Tensor], pattern: Pattern, engine: str = "auto", *, learnt: Sequence[Tensor] = (), **options: Any
) -> Contestant:
    """Every step uses one pattern. Dropout is timed, but left out of the check."""
    attend = partial(sparse_attention, offset=pattern, engine=engine, **options)
    contestant = by_autograd(attend, qkv, checked=partial(attend, dropout_p=0.0), learnt=learnt)
    return contestant._replace(engine=explain(qkv[0], qkv[1], qkv[2], pattern, engine=engine, **options).engine)


def anew(qkv: Sequence[Tensor], build: Callable[[], Pattern], engine: str = "auto", **options: Any) -> Contestant:
    """Every step builds, checks and plans its pattern."""
    contestant = by_autograd(lambda q, k, v: sparse_attention(q, k, v, build(), engine=engine, **options), qkv)
    return contestant._replace(engine=explain(qkv[0], qkv[1], qkv[2], build(), engine=engine, **options).engine)


def weighed(qkv: Sequence[Tensor], build: Callable[[], Pattern], engine: str) -> Contestant:
    """As `anew`, with the size of the pattern."""
    pattern = build()
    kept(qkv, pattern, engine).step()
    return anew(qkv, build, engine)._replace(pattern_bytes=pattern.nbytes)
