"""`Pattern`: which keys each query attends to, and everything derived from that."""

from .core import Pattern

__all__ = ["Pattern"]
