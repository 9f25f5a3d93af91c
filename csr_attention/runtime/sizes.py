"""Turns a function of sizes and addresses into a few lines of arithmetic, by running it once on stand-ins.

The lines hold for all arguments that take the same branches, and return None for any others.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//", "mod": "%", "lshift": "<<", "rshift": ">>"}
_FUNCTION = """
def general(arguments):
 try:
  {}
 except (AttributeError, TypeError, ValueError):  # None for a tensor or a tuple, or a tuple of another length
  return None
"""
_IDENTITIES = {"add": 0, "mul": 1}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}


class Size:
    """A number, and the variable that holds it. Whatever Python learns of its value becomes a condition."""

    __slots__ = ("name", "trace", "value")

    def __init__(self, trace: "_Trace", name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value

    def __repr__(self) -> str:
        return self.name

    def __neg__(self) -> "Size":
        return self.trace.computed(f"-{self}", -self.value)

    def bit_length(self) -> "Size":
        return self.trace.computed(f"{self}.bit_length()", self.value.bit_length())

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        self.trace.require(f"{self} == {self.value}")
        return self.value

    def __hash__(self) -> int:
        return hash(int(self))


def _operation(name: str, symbol: str, *, is_reflected: bool = False) -> Callable[[Size, Any], Any]:
    def apply(self: Size, other: Any) -> Any:
        if not isinstance(other, (Size, int, float)):
            return NotImplemented
        if type(other) is int and other == _IDENTITIES.get(name):
            return self
        left, right = (other, self) if is_reflected else (self, other)
        value = getattr(operator, name)(*(each.value if type(each) is Size else each for each in (left, right)))
        if name in _ARITHMETIC:
            return self.trace.computed(f"{left!r} {symbol} {right!r}", value)
        self.trace.require(f"{'' if value else 'not '}{left!r} {symbol} {right!r}")
        return value

    return apply


for _name, _symbol in (_ARITHMETIC | _COMPARISONS).items():
    setattr(Size, f"__{_name}__", _operation(_name, _symbol))
for _name, _symbol in _ARITHMETIC.items():
    setattr(Size, f"__r{_name}__", _operation(_name, _symbol, is_reflected=True))


def generalised(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Callable[[tuple[Any, ...]], Any]:
    """What gives `function(*arguments)` for these arguments and others like them.

    Arguments and result are tuples to any depth. Each int in the arguments becomes a `Size`, and so does each tensor,
    as its address. Anything else must stay equal, and so must all that the function reads by other ways.
    """
    trace = _Trace()
    result = trace.spelled(function(*trace.stand_in(arguments, "arguments")))
    body = "\n  ".join([*trace.lines, f"return {result}"])
    exec(_FUNCTION.format(body), trace.constants)
    return trace.constants["general"]


def untraced(function: Callable[..., Any], *arguments: Any) -> Any:
    """For a function that needs plain numbers. The lines call it, and go on with the ints that it gives."""
    sizes: list[Size] = []

    def plain(value: Any) -> Any:
        if type(value) is Size:
            sizes.append(value)
            return value.value
        return tuple(map(plain, value)) if isinstance(value, tuple) else value

    result = function(*plain(arguments))
    if not sizes:
        return result
    trace = sizes[0].trace
    return trace.stand_in(result, trace.computed(trace.spelled(function) + trace.spelled(arguments), result).name)


class _Trace:
    def __init__(self) -> None:
        self.lines: dict[str, None] = {}
        self.constants: dict[str, Any] = {}
        self._known: dict[str, Size] = {}

    def computed(self, expression: str, value: Any) -> Size:
        if expression not in self._known:
            self._known[expression] = size = Size(self, f"size{len(self._known)}", value)
            self.lines[f"{size} = {expression}"] = None
        return self._known[expression]

    def require(self, condition: str) -> None:
        self.lines[f"if not ({condition}): return None"] = None

    def stand_in(self, value: Any, name: str) -> Any:
        if type(value) is int:
            return Size(self, name, value)
        if isinstance(value, Tensor):
            return self.computed(f"{name}.data_ptr()", value.data_ptr())
        if not isinstance(value, tuple):
            self.require(f"{name} is None" if value is None else f"{name} == {self.spelled(value)}")
            return value
        names = [f"{name}_{place}" for place in range(len(value))]
        self.lines[f"[{', '.join(names)}] = {name}"] = None
        return getattr(value, "_make", tuple)(map(self.stand_in, value, names))

    def spelled(self, value: Any) -> str:
        """As an expression, in which a `NamedTuple` is a plain one."""
        if type(value) in (Size, int):
            return repr(value)
        if isinstance(value, tuple):
            return f"({''.join(f'{self.spelled(part)}, ' for part in value)})"
        self.constants[name := f"constant{len(self.constants)}"] = value
        return name
