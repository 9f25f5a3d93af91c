"""`Pattern`: which keys each query attends to, and everything derived from that."""

from .core import Pattern
from .storage.entries import Entries
from .storage.protocol import Storage
from .storage.runs import Runs

__all__ = ["Entries", "Pattern", "Runs", "Storage"]
