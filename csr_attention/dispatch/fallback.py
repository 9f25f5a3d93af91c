"""What a caller is told about a function that kernels cannot hold."""

import warnings

from ..call.core import Call
from ..call.options import UNCOMPILED
from ..engines import choice
from ..engines.interface import Engine

_warned: set[str] = set()


def choose(call: Call, name: str) -> Engine:
    if UNCOMPILED in call.options:
        refuse_if_fused(call, name)
        warn(call)
    return choice.choose(call, name)


def refuse_if_fused(call: Call, name: str) -> None:
    engine = choice.ENGINES.get(name) if isinstance(name, str) else None
    if UNCOMPILED in call.options and engine is not None and UNCOMPILED not in engine.options:
        raise ValueError(
            f"engine={name!r} cannot serve this call: {call.options[UNCOMPILED]}, which cannot be compiled; "
            "rewrite the function, or use engine='auto'"
        )


def warn(call: Call) -> None:
    """Once in a process for each cause."""
    if (cause := call.options.get(UNCOMPILED)) is not None and cause not in _warned:
        warnings.warn(
            f"{cause}, which cannot be compiled, so the call runs in plain PyTorch, several times slower on a GPU; "
            "compute that part beforehand, and index the result in the function",
            stacklevel=5,
        )
        _warned.add(cause)
