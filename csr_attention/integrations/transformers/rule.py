"""A transformers model's attention mask, kept as the rule that makes it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from ...runtime.cache import Cache
from ...runtime.private import indexing_by_scalars, unobserved
from .reach import ALL, MaskFunction, Reach, farthest


class Spans(NamedTuple):
    """`[B or 1, M]`: no query sees a key before its start, or from its stop on."""

    starts: Tensor
    stops: Tensor


@dataclass(eq=False)
class MaskRule:
    """One mask of one forward pass. Positions count from the start of the sequence, whatever the cache still holds."""

    function: MaskFunction
    reach: Reach
    batch: int
    num_queries: int
    num_keys: int  # as handed to the attention function
    device: torch.device
    query_start: Any = 0  # a tensor for a static cache, until `settled`
    key_start: int = 0  # above 0 once a sliding cache has dropped its oldest keys
    padding: Tensor | None = None  # [B, key_start + num_keys], False for padding
    needs_vmap: bool = False  # `function` takes one position at a time
    narrowed: Spans | None = None  # where they are not those of the band of `reach`
    document_starts: Tensor | None = None  # [B, M]

    @cached_property
    def derived(self) -> Cache[Any]:
        """What the layers of an eager pass share."""
        return Cache(256)

    def settled(self) -> "MaskRule":
        """With an integer for `query_start`, and padding only if some key has it. It may wait for the GPU, once."""
        return self if self.is_plain else self.derived.get("settled", self._settle)

    def _settle(self) -> "MaskRule":
        with unobserved():
            rule = replace(self, query_start=int(self.query_start))
            if rule.padding is not None and rule.padding[:, : rule.key_end].all():
                rule.padding = None
        return rule

    @property
    def is_plain(self) -> bool:
        """Whether the host knows where the queries are, and that no key is padding."""
        return self.padding is None and not isinstance(self.query_start, Tensor)

    @property
    def is_causal(self) -> bool:
        """Whether the rule is causality and nothing more."""
        return self.reach.is_band and self.function is masking_utils.causal_mask_function

    @property
    def is_bidirectional(self) -> bool:
        """Whether the rule hides nothing."""
        return self.reach.is_band and self.function is masking_utils.bidirectional_mask_function

    @property
    def key_end(self) -> int:
        """One past the last key that matters, which leaves out the unwritten end of a static cache."""
        end = self.key_start + self.num_keys
        return min(end, self.query_start + self.num_queries) if self.is_causal else end

    def held_padding(self, device: torch.device) -> Tensor | None:
        """`[B, N]`, for the keys that the cache holds."""
        if self.padding is None:
            return None
        return (self.padding[:, self.key_start :] if self.key_start else self.padding).to(device)

    def positions(self) -> Tensor:
        """`[M]`: those of the queries."""
        return torch.arange(self.num_queries, device=self.device) + self.query_start

    def spans(self) -> Spans:
        """If the rule `is_range`, a query sees every key of its span."""
        if self.narrowed is not None:
            return self.narrowed
        position = self.positions()[None]
        return Spans(position - self.reach.back, position + (self.reach.ahead + 1))

    def held_spans(self, device: torch.device) -> Spans:
        """The same, among the keys that the cache holds."""
        return Spans(*[(ends - self.key_start).clamp(0, self.num_keys).to(device) for ends in self.spans()])

    def searched(self) -> "MaskRule":
        """With the spans of a rule that `is_range`, found by asking its function about a few keys of each query."""
        position, keys = self.positions(), self.key_start + self.num_keys
        back = farthest(self.function, self.batch, position, position - self.key_start, -1, keys + self.num_queries)
        ahead: Any = self.reach.ahead
        if ahead:
            ahead = farthest(self.function, self.batch, position, keys - 1 - position, 1, keys)
        return replace(self, narrowed=Spans(position - back, (position + ahead + 1).expand_as(back)))

    def within(self, is_first: Tensor) -> "MaskRule":
        """This rule, among tokens of one document. `is_first`, `[B, M]`, begins one; cached keys are in the first."""
        position, (starts, stops) = self.positions(), self.spans()
        firsts = torch.where(is_first, position, 0).cummax(1).values
        following = torch.nn.functional.pad(torch.where(is_first, position, ALL)[:, 1:], (0, 1), value=ALL)
        narrowed = Spans(starts.maximum(firsts), stops.minimum(following.flip(1).cummin(1).values.flip(1)))
        # In torch 2.8, Dynamo cannot trace `_replace`.
        reach = Reach(self.reach.back, self.reach.ahead, False, self.reach.is_range)
        return replace(self, reach=reach, narrowed=narrowed, document_starts=firsts)

    def allows(self, rows: Tensor, keys: Tensor, batch: Tensor | None = None) -> Tensor:
        """The rule, but for padding, at rows and positions of keys that broadcast with `[B, 1, 1]`, or with `batch`."""
        batch = torch.arange(self.batch, device=keys.device)[:, None, None] if batch is None else batch
        starts, stops = (ends.to(keys.device) for ends in self.spans())
        first, last = (ends[batch, rows] if len(ends) > 1 else ends[0][rows] for ends in (starts, stops))
        allowed = (keys >= first) & (keys < last)
        return allowed if self.reach.is_range else allowed & self._ask(batch, rows + self.query_start, keys)

    def _ask(self, batch: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        head = batch.new_zeros(())  # transformers gives all heads one mask
        if not self.needs_vmap:
            return self.function(batch, head, queries, keys)
        positions = torch.broadcast_tensors(batch, head, queries, keys)
        with indexing_by_scalars():
            return torch.vmap(self.function)(*(t.flatten() for t in positions)).view(positions[0].shape)

    def dense(self) -> Tensor:
        """`[B, M, N]`, with the padding."""
        rows, keys = (torch.arange(size, device=self.device) for size in (self.num_queries, self.num_keys))
        allowed, padding = self.allows(rows[:, None], keys + self.key_start), self.held_padding(self.device)
        allowed = allowed if padding is None else allowed & padding[:, None]
        return allowed.expand(self.batch, self.num_queries, self.num_keys)
