"""Stand-ins for a function's arguments, which record what is done with them without running anything."""

from typing import Any

import torch

from .operations import BOOL, FLOAT
from .recorder import Unsupported, Value
from .vocabulary import METHODS, OPERATORS, WORDS, name_of


class Symbol(Value):
    """It has a tensor's elementwise methods. Whatever else is asked of it raises, and a tape takes over."""

    __slots__ = ()
    __array_ufunc__ = None

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not kwargs and type(args[0]) is Symbol:
            return WORDS[name_of(function)](args[0].recorder, *args)
        for operand in args if not kwargs else (*args, *kwargs.values()):
            for each in operand if type(operand) is tuple else (operand,):
                if isinstance(each, Value):
                    result = WORDS[name_of(function)](each.recorder, *args, **kwargs or {})
                    return args[0].become(result) if kwargs and kwargs.get("inplace") else result
        raise Unsupported

    def become(self, result: Value) -> "Symbol":
        """A change in place, which every name for this symbol sees."""
        self.number = result.number
        return self

    @property
    def dtype(self) -> torch.dtype:
        kind = self.recorder.kind(self)
        return self.recorder.dtype if kind == FLOAT else torch.bool if kind == BOOL else torch.int64

    def __bool__(self) -> bool:
        raise Unsupported


def _method(word: Any) -> Any:
    return lambda self, *args, **kwargs: word(self.recorder, self, *args, **kwargs)


def _assignment(word: Any) -> Any:
    return lambda self, other: self.become(word(self.recorder, self, other))


for _name, _op in OPERATORS.items():
    setattr(Symbol, f"__i{_name}__", _assignment(WORDS[_op]))
for _name in METHODS:
    setattr(Symbol, _name.removeprefix("Tensor."), _method(WORDS[_name]))
for _name, _op in {"add": "add", "sub": "sub", "mul": "mul", "truediv": "div"}.items():  # the commonest, more directly
    setattr(Symbol, f"__{_name}__", lambda self, other, op=_op: self.recorder.apply(op, self, other))
    setattr(Symbol, f"__r{_name}__", lambda self, other, op=_op: self.recorder.apply(op, other, self))
