"""What a pattern builder is told, and the memory of what it answered."""

import math
import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...pattern import Pattern
from ...runtime.cache import Cache

MOST_PASSES = 256
MOST_ENTRIES = 1 << 24
"""Past either limit, the patterns of the least recently used sizes and padding are forgotten."""

ALWAYS_KEPT = 4
"""However large they are, so that the few masks of one model never push each other out."""


class _Fields(NamedTuple):
    num_queries: int
    num_keys: int
    query_start: int | None
    layer: int | None
    device: torch.device
    key_padding_mask: Tensor | None


class Context(_Fields):
    """The attention call that a pattern is wanted for. Positions count from the sequence's start, padding included.

    It is a named tuple of all its attributes but the last.

    Attributes:
        num_queries: The rows that the pattern needs.
        num_keys: The keys so far, cached ones included. Those that a sliding cache has dropped stay hidden.
        query_start: The first query's position among the keys. None where the model does not say: in cross-attention,
            and with a 4-D mask of your own once there are more keys than queries.
        layer: The layer's index. None if the model does not number its layers, or with `per_layer=False`.
        device: Where the call runs.
        key_padding_mask: `[B, num_keys]`, False for padding, or None if there is none. It is applied for you.
        document_starts: `[B, num_queries]`, the position at which each query's document begins, or None unless the
            input is packed. Documents are kept apart for you.
    """

    document_starts: Tensor | None = None

    def __new__(
        cls,
        num_queries: int,
        num_keys: int,
        query_start: int | None,
        layer: int | None,
        device: torch.device,
        key_padding_mask: Tensor | None,
        document_starts: Tensor | None = None,
    ) -> "Context":
        context = super().__new__(cls, num_queries, num_keys, query_start, layer, device, key_padding_mask)
        context.document_starts = document_starts
        return context

    def _replace(self, **changes: Any) -> "Context":  # type: ignore[override]
        fields: dict[str, Any] = {**self._asdict(), "document_starts": self.document_starts, **changes}
        return Context(**fields)


class PatternCache:
    """Calls `make_pattern` once for equal contexts. Layers that get equal patterns share one, and so its plans."""

    def __init__(self, make_pattern: Callable[[Context], Pattern | None]) -> None:
        self._make_pattern = make_pattern
        self._passes: Cache[dict[int | None, Pattern | None]] = Cache(MOST_PASSES)
        self._lock = threading.RLock()

    def get(self, context: Context, contents: Hashable) -> Pattern | None:
        """`contents` stand for the context's tensors."""
        key = (context.num_queries, context.num_keys, context.query_start, context.device, contents)
        with self._lock:
            layers = self._passes.get(key, self._new_pass)
            if context.layer not in layers:
                built = self._build(context)
                twins = (old for old in _distinct(layers) if built is not None and old.equal(built))
                layers[context.layer] = next(twins, built)
            return layers[context.layer]

    def _build(self, context: Context) -> Pattern | None:
        pattern = self._make_pattern(context)
        if pattern is None:
            return None
        if not isinstance(pattern, Pattern):
            raise TypeError(f"make_pattern must return a Pattern or None, got {type(pattern).__name__}")
        rows, keys = pattern.shape[2:]
        written = None if context.query_start is None else context.query_start + rows  # a static cache has more keys
        if rows != context.num_queries or keys not in (context.num_keys, written):
            raise ValueError(
                f"make_pattern returned a pattern of {rows} queries and {keys} keys, but the "
                f"context has {context.num_queries} and {context.num_keys}; pass the builder context.num_queries, "
                "num_keys=context.num_keys and query_start=context.query_start"
            )
        return pattern.to(context.device)

    def _new_pass(self) -> dict[int | None, Pattern | None]:
        """Makes room for a pass's patterns, which it returns by layer."""
        sizes = [sum(map(_slots, _distinct(layers))) for layers in self._passes.values()]
        while len(sizes) >= ALWAYS_KEPT and sum(sizes) > MOST_ENTRIES:
            self._passes.discard_oldest()
            del sizes[0]
        return {}


def _slots(pattern: Pattern) -> int:
    return math.prod(pattern.shape[:2]) * pattern.num_slots


def _distinct(layers: dict[int | None, Pattern | None]) -> set[Pattern]:
    return {pattern for pattern in layers.values() if pattern is not None}
