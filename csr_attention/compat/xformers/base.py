"""What both sparse tensors share: they wrap a tensor of values, and hand each torch function to it or to a method."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...call import checks
from ...runtime.private import without_subclasses, wrapper_tensor
from ..eager import bookkeeping

Self = TypeVar("Self", bound="SparseTensor")
Handler = TypeVar("Handler", bound=Callable[..., Any])

_handlers: dict[Any, Callable[..., Any]] = {}

_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "layout", "ndim", "is_cuda", "is_cpu")),
    *(getattr(Tensor, name).__get__ for name in ("is_meta", "is_sparse", "is_nested", "is_quantized")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "element_size", "__len__", "__dir__", "__format__")),
    *(getattr(Tensor, name) for name in ("is_floating_point", "is_complex", "is_inference", "get_device")),
    torch.is_floating_point,
    torch.is_complex,
    torch.numel,
}


class SparseTensor(Tensor):
    """A tensor with a dense shape that stores only `values()`. Autograd sees those, never the wrapper."""

    _data: Tensor
    _structure: Any  # has `equal`

    @classmethod
    def _wrap(cls: type[Self], values: Tensor, structure: Any, shape: Sequence[int]) -> Self:
        tensor = wrapper_tensor(cls, shape, values.dtype, values.device)
        tensor._data, tensor._structure = values, structure
        return tensor

    def _with(self: Self, values: Tensor) -> Self:
        """Other values on the same pattern."""
        return self._wrap(values, self._structure_on(values.device), (len(values), *self.shape[1:]))

    def _structure_on(self, device: torch.device) -> Any:
        return self._structure

    def _dense(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    def _sampled(self: Self, a: Tensor, b: Tensor) -> Self:
        """`a @ b` on this pattern."""
        raise NotImplementedError

    def _times(self, dense: Tensor) -> Tensor:
        raise NotImplementedError

    def _softmax(self, values: Tensor) -> Tensor:
        raise NotImplementedError

    @bookkeeping
    def _same_pattern(self, other: Any) -> bool:
        return (
            type(other) is type(self)
            and self.shape == other.shape
            and (self._structure is other._structure or self._structure.equal(other._structure))
        )

    def values(self) -> Tensor:
        return self._data

    def to_dense(self, dtype: torch.dtype | None = None) -> Tensor:  # type: ignore[override]
        return self._dense(self._data.to(dtype))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            with without_subclasses():
                return func(*args, **(kwargs or {}))
        if func not in _handlers:
            return cls.__torch_dispatch__(func, types, args, kwargs)
        return _handlers[func](*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        name = torch.overrides.resolve_name(func) or func
        raise NotImplementedError(f"{cls.__name__} does not support {name}; apply it to .values() or .to_dense()")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"{type(self).__name__}(shape={tuple(self.shape)}, values={self._data!r})"

    def __deepcopy__(self: Self, memo: dict[int, Any]) -> Self:
        values = self._data
        return self._with(copy.deepcopy(values, memo) if values.is_leaf else values.detach().clone().requires_grad_())

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return self._wrap, (self._data, self._structure, tuple(self.shape))


def _handles(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        _handlers.update(dict.fromkeys(functions, handler))
        return handler

    return register


def _on_values(function: Callable[..., Any], *, wrap: bool) -> Callable[..., Any]:
    def handler(input: SparseTensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(input, SparseTensor):  # as in `dense.to(sparse)`
            return function(input, *map(_unwrapped, args), **kwargs)
        result = function(input._data, *map(_unwrapped, args), **kwargs)
        if not wrap or result is None:
            return result
        return input if result is input._data else input._with(result)

    return handler


def _unwrapped(value: Any) -> Any:
    return value._data if isinstance(value, SparseTensor) else value


def _attribute(name: str) -> Any:
    return getattr(Tensor, name)


_WRAPPED = (
    *map(_attribute, ("to", "cpu", "cuda", "half", "bfloat16", "float", "double", "bool", "type_as", "contiguous")),
    *map(_attribute, ("clone", "detach", "requires_grad_")),
    *(torch.clone, torch.detach, torch.dropout, torch.dropout_, torch.nn.functional.dropout),
    _attribute("grad").__get__,
)
_PLAIN = (
    *(_attribute(name).__get__ for name in ("requires_grad", "is_leaf", "grad_fn")),
    _attribute("requires_grad").__set__,
    Tensor.retain_grad,
)
_handlers.update({function: _on_values(function, wrap=function in _WRAPPED) for function in _WRAPPED + _PLAIN})


def _gradient_values(input: SparseTensor, gradient: Any) -> Any:
    if isinstance(gradient, SparseTensor) and not (isinstance(input, SparseTensor) and input._same_pattern(gradient)):
        raise ValueError(
            "a sparse gradient must have the tensor's shape and pattern, since its values are used in order"
        )
    return _unwrapped(gradient)


@_handles(Tensor.backward)
def _backward(input: SparseTensor, gradient: Any = None, **options: Any) -> None:
    input._data.backward(_gradient_values(input, gradient), **options)


@_handles(_attribute("grad").__set__)
def _set_grad(input: SparseTensor, gradient: Any) -> None:
    input._data.grad = _gradient_values(input, gradient)


@_handles(torch.softmax, Tensor.softmax, torch.nn.functional.softmax)
def _softmax(input: SparseTensor, dim: int | None = None, dtype: Any = None, _stacklevel: int = 3) -> Tensor:
    if dim not in (-1, input.dim() - 1):
        raise ValueError(f"dim must be the last dimension, -1 or {input.dim() - 1}, got {dim}")
    return input._with(input._softmax(checks.check_float("the values", input._data.to(dtype))))


@_handles(torch.matmul, torch.bmm, Tensor.matmul, Tensor.bmm, Tensor.__matmul__)
def _matmul(input: Tensor, other: Tensor) -> Tensor:
    if not isinstance(input, SparseTensor) or isinstance(other, SparseTensor):
        raise NotImplementedError("only sparse @ dense is supported; call .to_dense() on the second operand")
    return input._times(checks.check_float("the dense operand", other, input.device))


@_handles(torch.equal, Tensor.equal)
def _equal(input: Tensor, other: Tensor) -> bool:
    return isinstance(input, SparseTensor) and input._same_pattern(other) and torch.equal(input._data, other.values())


@_handles(Tensor.copy_)
def _copy(input: Tensor, src: Tensor, non_blocking: bool = False) -> Tensor:
    if not isinstance(input, SparseTensor) or not isinstance(src, type(input)):
        raise TypeError(f"copy_ needs two tensors of one kind, got {type(input).__name__} and {type(src).__name__}")
    if input.shape != src.shape:
        raise ValueError(f"src must have the shape {list(input.shape)}, got {list(src.shape)}")
    if input._same_pattern(src):
        input._data.copy_(src._data, non_blocking)
    else:  # new values, since other tensors may still read the old ones by the old pattern
        values = src._data.to(input._data, non_blocking=non_blocking, copy=True)
        input._data = values.requires_grad_() if input._data.requires_grad else values
        input._structure = src._structure_on(input.device)
    return input
