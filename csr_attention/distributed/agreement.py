"""Lets the ranks of a group compare facts and fail together, so that none waits for a rank that has raised."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist


def from_every_rank(value: Any, group: dist.ProcessGroup | None) -> list[Any]:
    """Each rank's `value`, a small plain object, in rank order."""
    values: list[Any] = [None] * dist.get_world_size(group)
    with torch.inference_mode(False):  # gloo writes the result from a thread of its own
        dist.all_gather_object(values, value, group=group)
    return values


@contextlib.contextmanager
def failing_together(group: dist.ProcessGroup | None) -> Iterator[None]:
    """If the block raises on any rank, it raises on all. The block must not communicate."""
    try:
        yield
    except Exception as error:
        from_every_rank((type(error).__name__, str(error)), group)
        raise
    for rank, failure in enumerate(from_every_rank(None, group)):
        if failure is not None:
            kind, message = failure
            raise {"TypeError": TypeError, "ValueError": ValueError}.get(kind, RuntimeError)(
                f"rank {rank} raised {kind}: {message}"
            )


def check_alike(facts: dict[str, Any], group: dist.ProcessGroup | None) -> None:
    """Raises on every rank unless all ranks bring the same `facts`."""
    first, *others = from_every_rank(facts, group)
    for rank, other in enumerate(others, start=1):
        for name in facts:
            if other[name] != first[name]:
                raise ValueError(
                    f"{name} must be the same on every rank, even one with an empty shard, "
                    f"but is {first[name]} on rank 0 and {other[name]} on rank {rank}"
                )
