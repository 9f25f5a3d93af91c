"""What an engine is. The choice and the dispatch know no more of one than this."""

import math
from collections.abc import Callable, Collection
from typing import NamedTuple, Protocol

from torch import Tensor

from ..call.core import Call, Forward, Gradients


class Estimate(NamedTuple):
    seconds: float  # for a forward and a backward; infinite for an engine that should be the last resort
    remark: str | None = None  # for `explain`
    fill: float | None = None  # the share of tile cells that are entries, if tiles were counted


LAST_RESORT = Estimate(math.inf)

PLAIN_OPTIONS = (
    *("key_padding_mask", "attn_mask", "is_causal", "query_start", "bias", "sink_logits", "dropout_p"),
    *("edge_key", "edge_value", "edge_key_projection", "edge_value_projection"),
    *("score_mod", "product_mod", "uncompiled_function"),
)
"""What the two engines in plain PyTorch serve."""


class Engine(Protocol):
    @property
    def name(self) -> str:
        """The value of `engine=`."""

    @property
    def options(self) -> Collection[str]:
        """The names in `call.options.OPTIONS` that it serves. It is never given a call with another."""

    @property
    def composite(self) -> Callable[[Call], tuple[Tensor, Tensor]] | None:
        """The output and log-sum-exp by operations that autograd itself differentiates, if it has that form."""

    def refusal(self, call: Call) -> str | None:
        """Why it cannot serve the call, as far as the device, dtype and sizes tell."""

    def estimate(self, call: Call, to_beat: float) -> Estimate:
        """A pure function of the pattern's statistics, the shapes and the device.

        `to_beat` is the best time so far, in seconds, which may not be worth a costly look at the pattern.
        """

    def plan_refusal(self, call: Call) -> str | None:
        """A reason that only planning shows. It is asked only of an engine that would otherwise be chosen."""

    def forward(self, call: Call, *, training: bool) -> Forward: ...

    def backward(self, call: Call, saved: Forward, grad_out: Tensor, grad_lse: Tensor | None) -> Gradients: ...
