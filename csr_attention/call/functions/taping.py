"""Makes a tape by calling a function on real scalars. Symbols are quicker, but `torch.compile` can follow this."""

import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from . import reads
from .program import Signature
from .recorder import place_in
from .tape import Entry, Tape, Term
from .vocabulary import METHODS, OPERATORS, name_of

_NEED_VALUES = ("__bool__", "__int__", "__float__", "__index__", "__contains__", "item", "tolist", "numpy", "__array__")
_ASSIGNMENTS = {f"__i{operator}__": f"__{operator}__" for operator in OPERATORS}


def record(
    function: Callable[..., Any], signature: Signature, dtype: torch.dtype, device: torch.device
) -> tuple[Tape, list[Tensor], list[Any]]:
    """The tape, and the tensors and numbers that it captured.

    Some releases of `torch.compile` take a call such as `abs(x)` past a mode, and its result would pass for a captured
    tensor. So there the scalars are on the meta device, which gives such a result away, and a second try boxes them.
    """
    if torch.compiler.is_dynamo_compiling():
        mode = _Taping(signature, device, is_marked=True)
        found = mode.record(function, dtype)
        return _Taping(signature, device, is_boxed=True).record(function, dtype) if mode.has_missed else found
    return _Taping(signature, device).record(function, dtype)


def _item(tensor: Tensor, index: Any) -> Tensor:
    """Shaped like `tensor[index]`. Torch would ask a scalar index for its value, and refuse one out of range."""
    parts = index if isinstance(index, tuple) else (index,)
    parts = tuple([0 if reads.is_scalar_index(part) else part for part in parts])
    return tensor.new_ones(()).expand([max(size, 1) for size in tensor.shape])[parts]


class _Box:
    """A scalar that is not a tensor, so that nothing can be done with it unseen."""

    def __init__(self, mode: "_Taping", tensor: Tensor) -> None:
        self.mode, self.tensor, self.dtype, self.device = mode, tensor, tensor.dtype, mode.device

    def __getitem__(self, index: Any) -> Any:
        return self.tensor[index]


def _unboxed(value: Any) -> Any:
    return value.tensor if isinstance(value, _Box) else value


def _method(name: str) -> Any:
    function = getattr(Tensor, name.removeprefix("Tensor."))
    return lambda self, *args, **kwargs: self.mode.call(name, function, (self, *args), kwargs)


for _name in (*METHODS, *[name for name in _ASSIGNMENTS if hasattr(Tensor, name)]):
    setattr(_Box, _name.removeprefix("Tensor."), _method(_name))


class _Taping(TorchFunctionMode):
    def __init__(
        self, signature: Signature, device: torch.device, *, is_marked: bool = False, is_boxed: bool = False
    ) -> None:
        super().__init__()
        self.signature, self.device, self.has_missed = signature, device, False
        self._is_marked, self._is_boxed, self._has_gradients = is_marked, is_boxed, torch.is_grad_enabled()
        self._place = torch.device("meta") if is_marked else device
        self._entries: list[Entry] = []
        self._tensors: list[Tensor] = []
        self._numbers: list[Any] = []
        self._results: dict[Tensor, int] = {}
        self._count = 0

    def record(self, function: Callable[..., Any], dtype: torch.dtype) -> tuple[Tape, list[Tensor], list[Any]]:
        dtypes = [dtype] * len(self.signature.reals) + [torch.int64] * len(self.signature.indices)
        samples = self._noted([torch.ones((), dtype=each, device=self._place) for each in dtypes])
        with self:
            result = function(*samples)
        plain = _unboxed(result)
        if not (isinstance(plain, (int, float)) or (isinstance(plain, Tensor) and plain.numel() == 1)):
            found = f"a tensor of shape {list(plain.shape)}" if isinstance(plain, Tensor) else type(plain).__name__
            raise TypeError(
                f"{self.signature.name} must return one number, got {found}; it is written for scalars, so index "
                "every dimension of the tensors that it captures"
            )
        return Tape(self.signature, self._entries, self._term(result), None), self._tensors, self._numbers

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._varies([args, *kwargs.values()]):
            return function(*args, **kwargs)
        name = name_of(function)
        if "." not in name and getattr(operator, name, None) is function:  # as a strict export gives it
            name = f"__{name.strip('_')}__"
        return self.call(name, function, args, kwargs)

    def call(self, name: str, function: Any, args: Any, kwargs: Any) -> Any:
        changes_first = name in _ASSIGNMENTS or (name.endswith("_") and hasattr(Tensor, name[:-1]))
        if changes_first:
            name = _ASSIGNMENTS.get(name, name[:-1])
            function = getattr(Tensor, name)
        if kwargs.get("inplace"):
            changes_first, kwargs = True, {**kwargs, "inplace": False}
        self._check(name)
        samples = self._sample(args), {key: self._sample(value) for key, value in kwargs.items()}
        result: Any = _item(*samples[0]) if name == "__getitem__" else function(*samples[0], **samples[1])
        is_many = isinstance(result, (tuple, list))
        if not any(isinstance(each, Tensor) for each in (result if is_many else [result])):
            return result
        terms = [self._term(arg) for arg in args], [(key, self._term(value)) for key, value in kwargs.items()]
        self._entries.append(Entry(name, function, *terms))
        if changes_first:
            self._results[_unboxed(args[0])] = self._count
        if is_many:
            return type(result)(self._noted(result))
        return self._noted([result.clone()])[0]  # `to` may return its argument, though it need not in a replay

    def _check(self, name: str) -> None:
        if name in _NEED_VALUES or name == "__setitem__":
            raise TypeError(
                f"{self.signature.name} needs one of its values in Python, as `if`, `and`, `max`, `math` and "
                "lists do, or assigns to an element, but it runs for all entries at once; choose with "
                "torch.where(condition, a, b), combine with & and |, and use torch's functions and tensors"
            )
        if self._has_gradients and not torch.is_grad_enabled():
            raise TypeError(
                f"{self.signature.name} uses torch.no_grad() or an autograd.Function, whose effect on gradients "
                "would be lost; use .detach()"
            )

    def _noted(self, results: Sequence[Tensor]) -> list[Any]:
        for each in results:
            self._results[each] = self._count
            self._count += 1
        return [_Box(self, each) if self._is_boxed else each for each in results]

    def _number_of(self, value: Any) -> int | None:
        if _unboxed(value) in self._results:
            return self._results[_unboxed(value)]
        self.has_missed = self.has_missed or self._is_missed(value)
        return None

    def _is_missed(self, value: Any) -> bool:
        return self._is_marked and value.is_meta

    def _varies(self, value: Any) -> bool:
        """Whether it depends on the function's arguments."""
        if isinstance(value, (tuple, list)):
            return any([self._varies(each) for each in value])  # noqa: C419
        return isinstance(value, (Tensor, _Box)) and (self._number_of(value) is not None or self._is_missed(value))

    def _sample(self, value: Any) -> Any:
        """What a call is tried on. A captured tensor is never touched: it may be a DTensor, or on another device."""
        if type(value) in (tuple, list):
            return type(value)([self._sample(each) for each in value])
        if isinstance(value, _Box):
            return value.tensor
        if isinstance(value, Tensor) and self._number_of(value) is None:
            return torch.ones((), dtype=value.dtype, device=self._place).expand(value.shape)
        return value

    def _term(self, value: Any) -> Term:
        if isinstance(value, (Tensor, _Box)):
            number = self._number_of(value)
            if number is not None or self.has_missed:  # after which the tape is thrown away
                return "result", number
            return "tensor", place_in(self._tensors, _unboxed(value))
        if isinstance(value, (tuple, list)):
            return "list" if isinstance(value, list) else "tuple", *[self._term(each) for each in value]
        if isinstance(value, slice):
            return "slice", self._term(value.start), self._term(value.stop), self._term(value.step)
        if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
            return "torch", str(value)
        if value is ... or isinstance(value, torch.device):
            return ("ellipsis",) if value is ... else ("device",)
        if isinstance(value, bool) or not isinstance(value, (int, float, torch.SymInt, torch.SymFloat, numbers.Real)):
            return "constant", value
        if not isinstance(value, (int, float, torch.SymInt, torch.SymFloat)):  # NumPy's
            value = int(value) if isinstance(value, numbers.Integral) else float(value)
        self._numbers.append(value)
        return "number", len(self._numbers) - 1
