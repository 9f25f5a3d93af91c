"""Moves rows between ranks in two steps, so that work placed between them overlaps the transfer in both directions.

    transfer = Transfer(route, rows)    # forward: start sending       backward: wait, and sum what came back
    ...                                 # other work                   its backward
    arrived = transfer.wait()           # forward: wait                backward: start sending gradients back

Of the nodes that are ready, autograd runs the newest first, which gives the backward that mirrored order.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..call.layouts import working_dtype


class Route(NamedTuple):
    """Which rows of a tensor go to which rank."""

    rows: Tensor  # those for rank 0, then those for rank 1, and so on; no rank gets a row twice
    sent: list[int]  # how many go to each rank
    received: list[int]  # how many come from each rank
    group: dist.ProcessGroup | None


class Transfer:
    """Starts sending rows of `source` along `route`, differentiably. Every rank of the group must do so."""

    def __init__(self, route: Route, source: Tensor) -> None:
        self._link = _Link(route.sent, route.received, route.group)
        self._arriving = _Start.apply(_Spread.apply(source, route), self._link)

    def wait(self) -> Tensor:
        """The rows from rank 0, then those from rank 1, and so on."""
        return _Wait.apply(self._arriving, self._link)


def all_to_all(rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup | None) -> Tensor:
    """Sends `sent[r]` consecutive rows to each rank `r` and waits for theirs, differentiably."""
    link = _Link(sent, received, group)
    return _Wait.apply(_Start.apply(rows, link), link)


class _Link:
    """What the two ends of one all-to-all share: its sizes, and whichever direction is under way."""

    def __init__(self, sent: list[int], received: list[int], group: dist.ProcessGroup | None) -> None:
        self.sent, self.received, self.group = sent, received, group
        self._pending: tuple[Any, Tensor, Tensor] | None = None

    def start(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """The buffer that the rows will arrive in."""
        with torch.inference_mode(False):  # gloo writes the result from a thread of its own
            outgoing, incoming = rows.detach().contiguous(), rows.new_empty(sum(received), *rows.shape[1:])
            work = dist.all_to_all_single(incoming, outgoing, received, sent, group=self.group, async_op=True)
        self._pending = work, outgoing, incoming
        return incoming.detach()

    def wait(self) -> Tensor:
        assert self._pending is not None
        (work, _, incoming), self._pending = self._pending, None
        work.wait()
        return incoming.detach()


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, link: _Link) -> Tensor:
        ctx.link = link
        return link.start(rows, link.sent, link.received)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        link = ctx.link
        if torch.is_grad_enabled():  # a backward that is itself differentiated
            return all_to_all(grad, link.received, link.sent, link.group), None
        return link.wait(), None


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arriving: Tensor, link: _Link) -> Tensor:
        ctx.link = link
        return link.wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        if not torch.is_grad_enabled():
            ctx.link.start(grad, ctx.link.received, ctx.link.sent)
        return grad, None


class _Spread(torch.autograd.Function):
    """`source[route.rows]`, with a backward that sums in rank order and in at least float32."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, route: Route) -> Tensor:
        ctx.route, ctx.shape = route, source.shape
        return source.index_select(0, route.rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        total = grad.new_zeros(ctx.shape, dtype=working_dtype(grad.dtype))
        # One rank's rows are distinct, so no two atomic additions meet. Empty shares stay out of the launches, but
        # the first is kept to give every rank's graph the same connections.
        for rank, (rows, share) in enumerate(zip(ctx.route.rows.split(ctx.route.sent), grad.split(ctx.route.sent))):
            if len(rows) or rank == 0:
                total.index_add_(0, rows, share.to(total.dtype))
        return total.to(grad.dtype), None
