"""`Pattern`: which keys each query attends to, and everything derived from that."""

from . import leaves  # noqa: F401  (it registers `Pattern` with torch)
from .core import Pattern
from .storage.entries import Entries
from .storage.protocol import Storage
from .storage.runs import Runs

__all__ = ["Entries", "Pattern", "Runs", "Storage"]
