"""Lets an engine begin on a new pattern before its check is read, so that the check's wait is the only one."""

from collections.abc import Callable, Hashable
from typing import Any

from .storage.cuda import Check

STARTERS: list[Callable[[Check], Any]] = []
"""Engines add theirs. What one returns is derived from the pattern, with the starter itself as its key."""


class HeadStart:
    """What the starters made of one check."""

    def __init__(self) -> None:
        self.values: dict[Hashable, Any] = {}

    def take(self, check: Check) -> None:
        self.values = {starter: starter(check) for starter in STARTERS}
