"""The choice of an engine, with what a caller is told about a function that kernels cannot hold."""

import dataclasses
import warnings

from ..call.core import Call
from ..call.options import UNCOMPILED
from ..engines import choice
from ..engines.interface import Engine

_warned: set[str] = set()


def choose(call: Call, name: str) -> Engine:
    """It warns once in a process for each cause."""
    if UNCOMPILED in call.options and (cause := _checked_cause(call, name)) not in _warned:
        warnings.warn(
            f"{cause}, so the call runs in plain PyTorch, several times slower on a GPU; "
            "compute that part beforehand, and index the result in the function",
            stacklevel=4,
        )
        _warned.add(cause)
    return choice.choose(call, name)


def explain_choice(call: Call, name: str) -> choice.Explanation:
    if UNCOMPILED not in call.options:
        return choice.explain_choice(call, name)
    cause = _checked_cause(call, name)
    return dataclasses.replace(choice.explain_choice(call, name), reason=f"{cause}, so it runs in plain PyTorch")


def _checked_cause(call: Call, name: str) -> str:
    cause = f"{call.options[UNCOMPILED]}, which cannot be compiled"
    engine = choice.ENGINES.get(name) if isinstance(name, str) else None
    if engine is not None and UNCOMPILED not in engine.options:
        raise ValueError(f"engine={name!r} cannot serve this call: {cause}; rewrite the function, or use engine='auto'")
    return cause
