"""Lets the ranks of a group compare facts and fail together, so that none waits for a rank that has raised."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from ..runtime.private import unobserved
from .channel import channel_of, from_every_rank

Facts = dict[str, Any]
"""Plain values, each under the words that name it in an error."""

_REMEDIES = {"query_start": "; it is the position of the first row of all, and each rank's own offset is added for you"}


class _Failure(NamedTuple):
    kind: str
    message: str


@contextlib.contextmanager
def agreeing(group: dist.ProcessGroup | None) -> Iterator[Facts]:
    """Raises on every rank if the block raises on any, or if they fill in other facts. It must not communicate."""
    facts: Facts = {}
    try:
        yield facts
    except Exception as error:
        _reports(_Failure(type(error).__name__, str(error)), group)
        raise
    reports = _reports(facts, group)
    for rank, report in enumerate(reports):
        if isinstance(report, _Failure):
            kind = {"TypeError": TypeError, "ValueError": ValueError}.get(report.kind, RuntimeError)
            raise kind(f"rank {rank} raised {report.kind}: {report.message}")
    for rank, report in enumerate(reports[1:], start=1):
        for name in {**reports[0], **report}:
            first, other = (facts.get(name, "the default") for facts in (reports[0], report))
            if first != other:
                raise ValueError(
                    f"{name} must be the same on every rank, even one with an empty shard, "
                    f"but is {first} on rank 0 and {other} on rank {rank}{_REMEDIES.get(name, '')}"
                )


def _reports(ours: Facts | _Failure, group: dist.ProcessGroup | None) -> list[Any]:
    """Every rank's report, or none if they are all alike."""
    digest = int.from_bytes(hashlib.blake2b(repr(ours).encode(), digest_size=7).digest(), "little")
    with unobserved():
        return [] if channel_of(group).is_unanimous(digest) else from_every_rank(ours, group)
