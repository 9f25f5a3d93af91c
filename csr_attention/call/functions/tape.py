"""Every torch call that a function made, apart from its tensors and numbers. Unlike a program, it takes any call.

A tape becomes a program if the vocabulary has all its calls, and is otherwise played under `vmap`. As text, it is how
a compiled or exported graph holds a function.
"""

import ast
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from . import reads
from .program import PROGRAMS_KEPT, Signature

Term = tuple[Any, ...]
"""An argument of a call: a tag, then a place, a constant, or more terms. Exported programs hold these tags."""

_HOMES: dict[str, Any] = {"torch": torch, "functional": functional, "special": torch.special, "linalg": torch.linalg}
_HOMES.update({"operator": operator, "Tensor": Tensor})


class Entry(NamedTuple):
    name: str
    function: Any
    args: Any
    kwargs: Any


class Tape:
    """It answers what engines ask of a `Program`, with what is safe to assume."""

    can_hide = True

    def __init__(self, signature: Signature, entries: Sequence[Entry], result: Term, obstacle: str | None) -> None:
        self.signature, self.entries, self.result, self.obstacle = signature, entries, result, obstacle

    @property
    def size(self) -> int:
        return len(self.entries)

    def play(
        self, inputs: Sequence[Any], tensors: Sequence[Tensor], numbers: Sequence[Any], run: Callable[[Entry], Any]
    ) -> Any:
        """`run` is given each entry with its arguments filled in."""
        results = list(inputs)
        fill = functools.partial(_filled, {"result": results, "tensor": tensors, "number": numbers})
        for name, function, args, kwargs in self.entries:
            result = run(Entry(name, function, [*map(fill, args)], {key: fill(term) for key, term in kwargs}))
            results.extend(result if isinstance(result, (tuple, list)) else [result])
        return fill(self.result)

    def as_text(self) -> str:
        calls = [(name, _home_of(self.signature, name, function), *terms) for name, function, *terms in self.entries]
        return repr((calls, self.result))


def _filled(places: dict[str, Sequence[Any]], term: Term) -> Any:
    """A recursive closure would be a cycle, which holds every result until it is collected."""
    tag = term[0]
    if tag in places:
        return places[tag][term[1]]
    if tag == "device":
        return places["result"][0].device
    return _MAKERS[tag](*[_filled(places, part) for part in term[1:]]) if tag in _MAKERS else _CONSTANTS[tag](*term[1:])


_MAKERS: dict[str, Callable[..., Any]] = {
    "tuple": lambda *items: items,
    "list": lambda *items: [*items],
    "slice": slice,
}
_CONSTANTS: dict[str, Callable[..., Any]] = {
    "constant": lambda value: value,
    "ellipsis": lambda: ...,
    "torch": lambda name: getattr(torch, name.removeprefix("torch.")),
}


@functools.lru_cache(maxsize=PROGRAMS_KEPT)
def tape_of(signature: Signature, text: str) -> Tape:
    calls, result = ast.literal_eval(text)
    return Tape(signature, [Entry(name, _find(home, name), *terms) for name, home, *terms in calls], result, None)


def run_in_torch(entry: Entry) -> Any:
    return (reads.item if entry.name == "__getitem__" else entry.function)(*entry.args, **entry.kwargs)


def _find(home: str, name: str) -> Any:
    attribute = "logsigmoid" if name == "log_sigmoid" else name.removeprefix(f"{home}_").removeprefix("Tensor.")
    return getattr(_HOMES[home], attribute, None)


def _home_of(signature: Signature, name: str, function: Any) -> str:
    """A method may come in a wrapper, and so is known by its name alone."""
    for home in _HOMES:
        found = _find(home, name)
        if found is function or (found is not None and home == "Tensor"):
            return home
    raise TypeError(
        f"{signature.name} uses {name}, which a traced graph cannot hold; compute that part beforehand, and index "
        "the result in the function"
    )
