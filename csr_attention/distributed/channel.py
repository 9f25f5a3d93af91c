"""A line between the hosts of a group's ranks, on which they compare a digest without waiting for any GPU.

A rank whose call is unchanged can only learn from a message that another's has changed. In the group itself that
message would arrive on the GPU, behind all queued work, so each group gets a gloo companion. It is made from the
group's own store: `new_group` needs the ranks outside a subgroup too, or else equally many groups on every rank.
"""

import contextlib
import datetime
import time
import uuid
import warnings
import weakref
from typing import Any

import torch
import torch.distributed as dist

from ..runtime.private import store_of, timeout_of, unobserved

CONNECT_WITHIN = datetime.timedelta(seconds=60)
ANNOUNCE_AFTER = datetime.timedelta(seconds=0.2)
"""A rank that has waited this long says so in the store, for one that does not know which group waits for it."""
SEARCH_SECONDS = 10.0
"""How long that one looks."""


class Channel:
    """Every rank of the group makes one at the same time. It must not keep the group alive."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rounds, self._rank, self._size = 0, group.rank(), group.size()
        self._store = dist.PrefixStore(from_every_rank(uuid.uuid4().hex, group)[0], store_of(group))
        self._options = dist.AllToAllOptions()
        self._options.timeout = timeout_of(group)
        self._ours, self._theirs = (torch.zeros(self._size, dtype=torch.int64, device="cpu") for _ in range(2))
        self._gloo: Any = None
        failure = None
        # Older releases hold every later collective to the time that was allowed for connecting.
        allowed = self._options.timeout if torch.__version__ < "2.11" else CONNECT_WITHIN
        try:
            self._gloo = dist.ProcessGroupGloo(self._store, self._rank, self._size, allowed)
        except (AttributeError, RuntimeError) as error:  # torch may be built without it
            failure = str(error)
        if failure := next(filter(None, from_every_rank(failure, group)), None):
            self._gloo = None
            warnings.warn(
                f"the ranks cannot reach each other by gloo ({failure}), so each sharded call will wait for the GPU "
                "to compare its arguments; set GLOO_SOCKET_IFNAME to an interface that joins the machines",
                stacklevel=1,
            )

    def is_unanimous(self, digest: int) -> bool:
        """True if all ranks are known to have brought this digest. Every rank gets the same answer."""
        self.rounds += 1
        if self._gloo is None:
            self.announce(self.rounds)
            return False
        self._ours.numpy()[:] = digest
        # An all-to-all takes one step, where gloo's all-gather goes round a ring.
        work = self._gloo.alltoall_base(self._theirs, self._ours, [], [], self._options)
        try:
            work.wait(ANNOUNCE_AFTER)
        except RuntimeError:
            self.announce(self.rounds)
            work.wait()
        return bool((self._theirs.numpy() == digest).all())

    def awaits_us(self) -> bool:
        """Whether some ranks wait in the next round, and all the others are asking this too."""
        coming, names = self.rounds + 1, [f"waiting {rank}" for rank in range(self._size)]
        self.announce(-coming)
        states = {int(self._store.get(name)) for name in names} if self._store.check(names) else set()
        return states == {coming, -coming}

    def announce(self, state: int) -> None:
        """The round that this rank waits in; its negative while it looks for a group; or 0."""
        self._store.set(f"waiting {self._rank}", str(state))


_channels: weakref.WeakKeyDictionary[dist.ProcessGroup, Channel] = weakref.WeakKeyDictionary()


def channel_of(group: dist.ProcessGroup | None) -> Channel:
    """The first call for a group is collective."""
    group = group or dist.group.WORLD
    assert group is not None
    if group not in _channels:
        with unobserved():
            _channels[group] = Channel(group)
    return _channels[group]


def waiting_group() -> dist.ProcessGroup | None:
    """The group whose other ranks expect a call that does not name its group; None if there is none to be found."""
    groups = []
    for group in list(_channels):
        with contextlib.suppress(ValueError, RuntimeError):  # it was destroyed
            if dist.get_backend(group) and group.size() > 1:
                groups.append(group)
    if len(groups) < 2:
        return groups[0] if groups else None
    found, deadline = None, time.monotonic() + SEARCH_SECONDS
    while found is None and time.monotonic() < deadline:
        time.sleep(0.05)
        found = next((group for group in groups if _channels[group].awaits_us()), None)
    for group in groups:
        if group is not found:
            _channels[group].announce(0)
    return found


def from_every_rank(value: Any, group: dist.ProcessGroup | None) -> list[Any]:
    """Each rank's `value`, a small plain object, in rank order. It goes by the group itself, so it may sync."""
    values: list[Any] = [None] * dist.get_world_size(group)
    with unobserved():  # which also leaves inference mode: gloo writes the result from a thread of its own
        dist.all_gather_object(values, value, group=group)
    return values
