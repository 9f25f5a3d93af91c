"""Records every torch call that a function makes on real scalars. It is slower than symbols, but takes anything.

A tape becomes a program if the vocabulary has all its calls; that is how `torch.compile`, which cannot follow symbols,
traces a function. Any other tape is played under `vmap`.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import reads
from .program import Signature
from .recorder import place_in
from .vocabulary import OPERATORS, name_of

_NEED_VALUES = ("__bool__", "__int__", "__float__", "__index__", "__contains__", "item", "tolist", "numpy", "__array__")
_ASSIGNMENTS = {f"__i{operator}__": f"__{operator}__" for operator in OPERATORS}


class _Result:
    """Stands for an argument of the function, or for what a call returned."""

    def __init__(self, number: int) -> None:
        self.number = number


class _Captured:
    def __init__(self, place: int) -> None:
        self.place = place


class Entry(NamedTuple):
    name: str
    function: Any
    args: Any
    kwargs: dict[str, Any]


class Tape:
    """It answers what engines ask of a `Program`, with what is safe to assume."""

    can_hide = uses_indices = True

    def __init__(self, signature: Signature) -> None:
        self.signature = signature
        self.entries: list[Entry] = []
        self.result: Any = None
        self.obstacle: str | None = None

    @property
    def size(self) -> int:
        return len(self.entries)

    def play(self, inputs: Sequence[Any], tensors: Sequence[Tensor], run: Callable[[Entry], Any]) -> Any:
        """`run` is given each entry with its arguments filled in."""
        results = list(inputs)

        def fill(leaf: Any) -> Any:
            if isinstance(leaf, _Result):
                return results[leaf.number]
            return tensors[leaf.place] if isinstance(leaf, _Captured) else leaf

        for name, function, args, kwargs in self.entries:
            result = run(Entry(name, function, _mapped(fill, args), _mapped(fill, kwargs)))
            results.extend(result if isinstance(result, (tuple, list)) else [result])
        return fill(self.result)


def run_in_torch(entry: Entry) -> Any:
    return (reads.item if entry.name == "__getitem__" else entry.function)(*entry.args, **entry.kwargs)


def record(
    function: Callable[..., Any], signature: Signature, dtype: torch.dtype, device: torch.device
) -> tuple[Tape, list[Tensor]]:
    """The tape, and the tensors that it captured."""
    samples = [torch.ones((), dtype=dtype, device=device) for _ in signature.reals]
    samples += [torch.ones((), dtype=torch.int64, device=device) for _ in signature.indices]
    mode = _Recording(Tape(signature), samples)
    with mode:
        result = function(*samples)
    if not (isinstance(result, (int, float)) or (isinstance(result, Tensor) and result.numel() == 1)):
        found = f"a tensor of shape {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
        raise TypeError(
            f"{signature.name} must return one number, got {found}; it is written for scalars, so index every "
            "dimension of the tensors that it captures"
        )
    mode.tape.result = mode.reference(result)
    return mode.tape, mode.tensors


class _Recording(TorchFunctionMode):
    def __init__(self, tape: Tape, samples: Sequence[Tensor]) -> None:
        super().__init__()
        self.tape, self.tensors = tape, list[Tensor]()
        self._results = [(sample, number) for number, sample in enumerate(samples)]
        self._count = len(samples)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if all(self._find(leaf) is None for leaf in _leaves((args, kwargs))):
            return function(*args, **kwargs)
        name, changed = name_of(function), None
        if name in _NEED_VALUES or name == "__setitem__":
            raise TypeError(
                f"{self.tape.signature.name} needs one of its values in Python, as `if`, `and`, `max`, `math` and "
                "lists do, or assigns to an element, but it runs for all entries at once; choose with "
                "torch.where(condition, a, b), combine with & and |, and use torch's functions and tensors"
            )
        if name in _ASSIGNMENTS or (name.endswith("_") and hasattr(Tensor, name[:-1])):
            name, changed = _ASSIGNMENTS.get(name, name[:-1]), args[0]
            function = getattr(Tensor, name)
        result = run_in_torch(Entry(name, function, args, kwargs))
        if (
            isinstance(result, Tensor) and args and result is args[0]
        ):  # as `to` may return it, though it need not in a replay
            result = result.clone()
        results = list(result) if isinstance(result, (tuple, list)) else [result]
        if any(isinstance(each, Tensor) for each in results):
            self.tape.entries.append(Entry(name, function, *_mapped(self.reference, (args, kwargs))))
            self._results += [(each, self._count + n) for n, each in enumerate(results) if isinstance(each, Tensor)]
            self._results += [] if changed is None else [(changed, self._count)]
            self._count += len(results)
        return result

    def reference(self, leaf: Any) -> Any:
        if (number := self._find(leaf)) is not None:
            return _Result(number)
        return _Captured(place_in(self.tensors, leaf)) if isinstance(leaf, Tensor) else leaf

    def _find(self, leaf: Any) -> int | None:
        if isinstance(leaf, Tensor):
            for known, number in reversed(self._results):
                if known is leaf:
                    return number
        return None


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_mapped(function, each) for each in value])
    if isinstance(value, dict):
        return {key: _mapped(function, each) for key, each in value.items()}
    return function(value)


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, (tuple, list, dict)):
        return [leaf for each in (value.values() if isinstance(value, dict) else value) for leaf in _leaves(each)]
    return [value]
