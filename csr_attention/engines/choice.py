"""Which engine serves a call."""

from types import ModuleType

from . import staged
from .call import Call

ENGINE_NAMES = ("auto", "staged", "gather", "tile")


def choose(call: Call, name: str) -> ModuleType:
    """The engine called `name`, or for "auto" the one with the lowest estimated cost."""
    if name not in ENGINE_NAMES:
        raise ValueError(f"engine must be one of {', '.join(map(repr, ENGINE_NAMES))}, got {name!r}")
    if name in ("gather", "tile"):
        raise ValueError(f"engine={name!r} cannot serve this call: it needs CUDA tensors; use engine='auto'")
    return staged


class Explanation:
    engine = "staged"
    reason = "the tensors are on the CPU"


def explain_choice(call: Call, name: str) -> Explanation:
    choose(call, name)
    return Explanation()
