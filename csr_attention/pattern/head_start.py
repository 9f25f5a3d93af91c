"""Lets engines begin on a new pattern during its check. The store becomes the pattern's if the check passes."""

from collections.abc import Callable
from typing import Any

from ..runtime.store import Store
from .storage.cuda import Check

Step = Callable[[], Any]

SURVEYS: list[Callable[[Check, Store], Step | None]] = []
"""One launches what fills the check's findings, and returns what keeps them once they have come."""

FOLLOW_UPS: list[Callable[[Check, Store], Step | None]] = []
"""Each returns what launches work that the host does not read. That keeps the GPU busy once the check is done."""
