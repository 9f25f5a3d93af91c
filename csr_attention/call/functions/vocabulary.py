"""Torch's functions, methods and operators, by name, in terms of a program's operations.

Each takes the recorder and then torch's own arguments. One that is given others raises, and so is not compiled.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from .operations import BOOL, FLOAT, INT, OPERATIONS
from .recorder import KIND_OF_DTYPE, Constant, Recorder, Unsupported, Value

Word = Callable[..., Any]

ZERO, ONE, HALF = Constant(0), Constant(1), Constant(0.5)
LARGEST_EXPONENT = 8
"""Whole exponents up to this become products."""


def _direct(op: str) -> Word:
    def word(r: Recorder, *operands: Any) -> Any:
        return r.apply(op, *operands)

    return word


def _reflected(word: Word) -> Word:
    return lambda r, x, y: word(r, y, x)


def _scaled(op: str) -> Word:
    return lambda r, x, other, *, alpha=None: r.apply(op, x, other if alpha is None else r.apply("mul", other, alpha))


def _logical(op: str) -> Word:
    return lambda r, *operands: r.apply(op, *[r.apply(BOOL, each) for each in operands])


def _extreme(op: str) -> Word:
    def word(r: Recorder, x: Any, other: Any) -> Any:
        if not isinstance(other, (Value, torch.Tensor)):  # a dimension
            raise Unsupported
        return r.apply(op, x, other)

    return word


def _divide(r: Recorder, x: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    return r.apply({None: "div", "floor": "floor_divide", "trunc": "trunc_divide"}[rounding_mode], x, other)


def _copy(r: Recorder, x: Any) -> Any:
    """A cast to its own kind, which costs the program nothing. A change in place then leaves `x` alone."""
    return r.apply(r.kind(x), x)


def _power(r: Recorder, x: Any, exponent: Any) -> Any:
    if type(exponent) is float and exponent == 0.5:
        return r.apply("sqrt", x)
    if type(exponent) is not int or not 1 <= abs(exponent) <= LARGEST_EXPONENT:
        return r.apply("pow", x, exponent)
    product = _copy(r, x) if exponent == 1 else x
    for _ in range(abs(exponent) - 1):
        product = r.apply("mul", product, x)
    return product if exponent > 0 else r.apply("reciprocal", product)


def _clamp(r: Recorder, x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else r.apply("clamp_min", x, min)
    return x if max is None else r.apply("clamp_max", x, max)


def _hardtanh(r: Recorder, x: Any, min_val: Any = -1.0, max_val: Any = 1.0, inplace: bool = False) -> Any:
    inner = r.apply("where", r.apply("ge", x, max_val), max_val, x)
    return r.apply("where", r.apply("le", x, min_val), min_val, inner)


def _leaky_relu(r: Recorder, x: Any, negative_slope: Any = 0.01, inplace: bool = False) -> Any:
    if isinstance(negative_slope, (Value, torch.Tensor)):  # the operation takes only a Python number
        return r.apply("where", r.apply("gt", x, ZERO), x, r.apply("mul", x, negative_slope))
    return r.apply("leaky_relu", x, negative_slope + 0.0)


def _elu(r: Recorder, x: Any, alpha: Any = 1.0, inplace: bool = False) -> Any:
    below = r.apply("mul", r.apply("expm1", r.apply("clamp_max", x, ZERO)), alpha)
    return r.apply("where", r.apply("gt", x, ZERO), x, below)


def _gelu(r: Recorder, x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        cubic = r.apply("add", x, r.apply("mul", _power(r, x, 3), Constant(0.044715)))
        step = r.apply("tanh", r.apply("mul", cubic, Constant(math.sqrt(2 / math.pi))))
    else:
        step = r.apply("erf", r.apply("mul", x, Constant(math.sqrt(0.5))))
    return r.apply("mul", r.apply("mul", x, HALF), r.apply("add", step, ONE))


def _softplus(r: Recorder, x: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    scaled = r.apply("mul", x, beta)
    return r.apply("where", r.apply("gt", scaled, threshold), x, r.apply("div", r.apply("softplus", scaled), beta))


def _cast(r: Recorder, x: Any, dtype: Any) -> Any:
    """Casts never narrow a float or an integer, and those to fewer than 32 bits of integer are not compiled."""
    if KIND_OF_DTYPE[dtype] == INT and dtype not in (torch.int32, torch.int64):
        raise Unsupported
    return r.apply(KIND_OF_DTYPE[dtype], x)


def _to(r: Recorder, x: Any, *targets: Any, dtype: Any = None, device: Any = None, non_blocking: bool = False) -> Any:
    for target in (*targets, dtype):
        if isinstance(target, torch.dtype):
            return _cast(r, x, target)
        if isinstance(target, (Value, torch.Tensor)):
            return r.apply(r.kind(target), x)
    return x


def _full_like(r: Recorder, x: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Any:
    return r.apply(r.kind(x), fill_value) if dtype is None else _cast(r, fill_value, dtype)


def _new_full(r: Recorder, x: Any, size: Any, fill_value: Any, **kwargs: Any) -> Any:
    if len(size):
        raise Unsupported
    return _full_like(r, x, fill_value, **kwargs)


WORDS: dict[str, Word] = {
    **{op: _direct(op) for op in OPERATIONS},
    "add": _scaled("add"),
    "sub": _scaled("sub"),
    "rsub": _reflected(_direct("sub")),
    "div": _divide,
    "pow": _power,
    "square": lambda r, x: r.apply("mul", x, x),
    "round": lambda r, x: r.apply("round", x),
    "frac": lambda r, x: r.apply("sub", x, r.apply("trunc", x)),
    "lerp": lambda r, x, end, weight: r.apply("add", x, r.apply("mul", r.apply("sub", end, x), weight)),
    "hypot": lambda r, x, y: r.apply("sqrt", r.apply("add", _power(r, x, 2), _power(r, y, 2))),
    "erfc": lambda r, x: r.apply("sub", ONE, r.apply("erf", x)),
    "max": _extreme("maximum"),
    "min": _extreme("minimum"),
    "clamp": _clamp,
    "clamp_min": lambda r, x, min: _clamp(r, x, min),
    "clamp_max": lambda r, x, max: _clamp(r, x, None, max),
    "where": lambda r, condition, input, other: r.apply("where", condition, input, other),
    "Tensor.where": lambda r, x, condition, other: r.apply("where", condition, x, other),
    "masked_fill": lambda r, x, mask, value: r.apply("where", mask, value, x),
    **{f"logical_{op}": _logical(op) for op in ("and", "or", "xor", "not")},
    "isnan": lambda r, x: r.apply("ne", x, x),
    "isinf": lambda r, x: r.apply("eq", r.apply("abs", x), math.inf),
    "isfinite": lambda r, x: r.apply("lt", r.apply("abs", x), math.inf),
    "relu": lambda r, x, inplace=False: r.apply("relu", x),
    "relu6": lambda r, x, inplace=False: _hardtanh(r, x, ZERO, Constant(6)),
    "leaky_relu": _leaky_relu,
    "hardtanh": _hardtanh,
    "elu": _elu,
    "gelu": _gelu,
    "silu": lambda r, x, inplace=False: r.apply("mul", x, r.apply("sigmoid", x)),
    "mish": lambda r, x, inplace=False: r.apply("mul", x, r.apply("tanh", r.apply("softplus", x))),
    "softplus": _softplus,
    "log_sigmoid": lambda r, x: r.apply("neg", r.apply("softplus", r.apply("neg", x))),
    "softsign": lambda r, x: r.apply("div", x, r.apply("add", r.apply("abs", x), ONE)),
    "to": _to,
    **{name: _direct(FLOAT) for name in ("float", "double", "half", "bfloat16")},
    **{name: _direct(INT) for name in ("int", "long")},
    "bool": _direct(BOOL),
    "clone": _copy,
    "full_like": _full_like,
    "zeros_like": lambda r, x, **kwargs: _full_like(r, x, ZERO, **kwargs),
    "ones_like": lambda r, x, **kwargs: _full_like(r, x, ONE, **kwargs),
    "new_full": _new_full,
    "new_zeros": lambda r, x, size, **kwargs: _new_full(r, x, size, ZERO, **kwargs),
    "new_ones": lambda r, x, size, **kwargs: _new_full(r, x, size, ONE, **kwargs),
    "new_tensor": _full_like,
    "__getitem__": lambda r, tensor, index: r.read(tensor, index),
}

_SYNONYMS = {
    "abs": "absolute __abs__", "neg": "negative __neg__", "clone": "positive contiguous __pos__", "sign": "sgn",
    "sub": "subtract", "mul": "multiply", "div": "divide true_divide", "clamp": "clip", "trunc": "fix",
    "lt": "less __lt__", "le": "less_equal __le__", "gt": "greater __gt__", "ge": "greater_equal __ge__",
    "eq": "__eq__", "ne": "not_equal __ne__", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "not": "bitwise_not __invert__", "left_shift": "bitwise_left_shift", "right_shift": "bitwise_right_shift",
    "asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2", "asinh": "arcsinh", "atanh": "arctanh",
    "sigmoid": "special_expit", "erf": "special_erf", "erfc": "special_erfc", "exp2": "special_exp2",
    "expm1": "special_expm1", "log1p": "special_log1p", "to": "type type_as as_tensor",
}  # fmt: skip
OPERATORS = {
    "add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "div": "div", "floordiv": "floor_divide",
    "mod": "remainder", "pow": "pow", "and": "and", "or": "or", "xor": "xor", "lshift": "left_shift",
    "rshift": "right_shift",
}  # fmt: skip
_NOT_METHODS = ("where", "__getitem__")  # with the second, torch would take an index for a sequence

WORDS.update({synonym: WORDS[name] for name, synonyms in _SYNONYMS.items() for synonym in synonyms.split()})
WORDS.update({f"__{operator}__": WORDS[name] for operator, name in OPERATORS.items()})
WORDS.update({f"__r{operator}__": _reflected(WORDS[name]) for operator, name in OPERATORS.items()})

METHODS = ("Tensor.where", *[name for name in WORDS if hasattr(torch.Tensor, name) and name not in _NOT_METHODS])
"""The words that a stand-in for a scalar has as methods."""


def name_of(function: Any) -> str:
    """The method `where` alone takes its arguments in another order than the function."""
    name = f"{function.__name__}"  # which torch.compile then knows for a string
    return "Tensor.where" if name == "where" and function is not torch.where else name
