"""Tells whether a rule still computes what it did, wherever it finds its tensors and numbers, without evaluating it."""

from typing import Any

import torch
from torch import Tensor

from ...pattern.rules import Rule
from ...pattern.stamps import Stamp


class Fingerprint:
    """Of what `trace_of` returns. It keeps the tensors, so that no other takes one's address."""

    def __init__(self, steps: list[Any], tensors: list[Tensor]) -> None:
        self._steps, self._tensors, self._stamps = steps, tensors, list(map(Stamp, tensors))

    def matches(self, steps: list[Any], tensors: list[Tensor]) -> bool:
        is_alike = steps == self._steps and len(tensors) == len(self._tensors)
        return is_alike and all(map(Stamp.matches, self._stamps, tensors))


def trace_of(rule: Rule, device: torch.device) -> tuple[list[Any], list[Tensor]]:
    """The operations of the rule, with their numbers, and the tensors that it reads."""
    try:
        return _Recorder(device, skips=True).record(rule)
    except (RuntimeError, TypeError, ValueError):  # it needs real results, such as the pair that `max` gives
        return _Recorder(device, skips=False).record(rule)


class _Recorder(torch.overrides.TorchFunctionMode):
    """If it `skips`, an operation on the rule's arguments gives a stand-in, so nothing is launched or waited for."""

    def __init__(self, device: torch.device, *, skips: bool) -> None:
        super().__init__()
        self._zero = (torch.empty if skips else torch.zeros)((), dtype=torch.int64, device=device)
        self._skips = skips
        self._steps: list[Any] = []
        self._captured: list[Tensor] = []
        self._seen: dict[int, tuple[int, Tensor]] = {}  # each tensor's number; holding it keeps its id its own
        self._stand_ins: set[int] = set()

    def record(self, rule: Rule) -> tuple[list[Any], list[Tensor]]:
        point = [self._stand_in() for _ in range(4)]
        with self:
            result = rule(*point)
        return [*self._steps, self._described(result, [])], self._captured

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operands: list[int] = []
        self._steps.append((function, self._described((args, *(kwargs or {}).items()), operands)))
        is_query = function.__name__ in ("__get__", "size", "dim")
        if self._skips and not is_query and not self._stand_ins.isdisjoint(operands):
            return self._stand_in()
        result = function(*args, **kwargs or {})
        for each in result if isinstance(result, (tuple, list)) else (result,):
            if isinstance(each, Tensor):
                self._number(each)
        return result

    def _stand_in(self) -> Tensor:
        tensor = self._zero.detach()
        self._number(tensor)
        self._stand_ins.add(id(tensor))
        return tensor

    def _number(self, tensor: Tensor) -> int:
        return self._seen.setdefault(id(tensor), (len(self._seen), tensor))[0]

    def _described(self, value: Any, operands: list[int]) -> Any:
        """A value that can be compared later. The ids of the tensors in it are added to `operands`."""
        if isinstance(value, Tensor):
            operands.append(id(value))
            if id(value) not in self._seen:
                self._captured.append(value)
            return Tensor, self._number(value)
        if isinstance(value, (tuple, list, slice)):
            parts = (value.start, value.stop, value.step) if isinstance(value, slice) else value
            return type(value), [self._described(part, operands) for part in parts]
        return type(value), value.tolist() if hasattr(value, "tolist") else value
