"""Carries a Python object from one operator to a later one, which a graph itself cannot.

A ticket is a one-byte tensor that stands for the object while its memory lives. A copy of a ticket, such as a hook on
saved tensors may make, stands for nothing, so whoever redeems one must be able to make the object again.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

_objects: weakref.WeakKeyDictionary[torch.UntypedStorage, Any] = weakref.WeakKeyDictionary()


def blank() -> Tensor:
    return torch.zeros(1, dtype=torch.uint8, device="cpu")


def issue(value: Any) -> Tensor:
    ticket = blank()
    _objects[ticket.untyped_storage()] = value
    return ticket


def redeem(ticket: Tensor) -> Any:
    """The object, or None if it is lost."""
    return _objects.get(ticket.untyped_storage())
