"""DeepSpeed works in steps that a subclass may replace. Here they are one, so such a method would never run."""

import warnings
from collections.abc import Sequence
from typing import Any


def check_overrides(instance: Any, base: type, steps: Sequence[str], callers: Sequence[str]) -> None:
    """Raises if `instance` has one of `steps` of its own, or warns if its own `callers` may be what uses it."""

    def is_own(name: str) -> bool:
        method = getattr(instance, name, None)
        return method is not None and not getattr(method, "__module__", "").startswith(base.__module__)

    for step in filter(is_own, steps):
        message = f"{base.__name__}.{callers[0]} never calls {type(instance).__name__}.{step}, as DeepSpeed's would"
        if not any(map(is_own, callers)):
            raise NotImplementedError(f"{message}; override {callers[0]} instead")
        warnings.warn(f"{message}; if your own {callers[0]} calls it, give it another name", stacklevel=3)
