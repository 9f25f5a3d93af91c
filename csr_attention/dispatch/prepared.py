"""Turns the arguments of `sparse_attention` into a checked `Call`, by way of a prepared one.

On a small problem the checks would cost as much as the kernels, so each signature is checked once. It leaves out the
pattern and every length: a new graph, or one more decoded token, finds the same prepared call. A pattern in turn
remembers the layouts that it has fitted, each with a memo in which the choice and the engine keep their own answers.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..call import checks
from ..call.core import Call, Memo
from ..call.layouts import VECTOR_BYTES
from ..call.options import UNCHECKED, Context, check_options, convert_options, signature_of
from ..pattern import Pattern
from ..pattern.cache import cached_pattern, known_pattern, uncached_pattern
from ..pattern.checks import MAX_SIZE
from ..runtime.cache import Cache
from ..runtime.private import is_traced
from ..runtime.tracers import refuse_jit_trace

SIGNATURES_KEPT = 512
_PLAIN_SCALES = (type(None), float)

Result = TypeVar("Result")

_checked: Cache[Any] = Cache(SIGNATURES_KEPT)


class Prepared:
    """What the ranks, dtypes, devices, batch sizes, heads and head dimensions of a call decide."""

    def __init__(self, query: Any, key: Any, value: Any, scale: Any) -> None:
        refuse_jit_trace()  # its sizes are tensors, so it never finds a prepared call
        self.device = checks.check_dense("query", query).device
        checks.check_dense("key", key, self.device)
        checks.check_dense("value", value, self.device)
        dense = {"query": query, "key": key, "value": value}
        checks.check_dtypes({name: checks.autocast_dtype(tensor) for name, tensor in dense.items()})
        self.dtype = checks.autocast_dtype(query)

        (_, self.heads, _, self.dim), self.value_dim = query.shape, value.shape[3]
        if key.shape[3] != self.dim:
            raise ValueError(f"query and key must have the same head dimension, got {self.dim} and {key.shape[3]}")
        self.batch = checks.common_size("batch sizes", query=query.shape[0], key=key.shape[0], value=value.shape[0])
        self.kv_heads = checks.common_size("key and value heads", key=key.shape[1], value=value.shape[1])
        checks.check_divides("key", self.kv_heads, self.heads)
        self.scale = max(self.dim, 1) ** -0.5 if scale is None else checks.check_number("scale", scale)

        self.shares_keys = key.shape[0] == value.shape[0] == 1
        self.casts = not query.dtype == key.dtype == value.dtype == self.dtype
        self.broadcasts = query.shape[0] != key.shape[0] or key.shape[:2] != value.shape[:2]


class Fitted:
    """A prepared call with its lengths, which fit a pattern. A pattern may keep it, so it does not hold one."""

    def __init__(self, prepared: Prepared, rows: int, keys: int, pattern_keys: int) -> None:
        self._prepared = prepared
        self._sizes = (prepared.batch, prepared.heads, rows, keys, prepared.dim, prepared.value_dim)
        self._kept_keys = pattern_keys if pattern_keys < keys else None
        self._key_gradients = prepared.batch * prepared.heads * pattern_keys

    def bind(
        self, query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, options: Mapping[str, Any], memo: Memo | None
    ) -> Call:
        """The call on tensors like those that were checked. Only the options remain to be checked."""
        prepared = self._prepared
        if prepared.casts:
            query, key, value = query.to(prepared.dtype), key.to(prepared.dtype), value.to(prepared.dtype)
        if prepared.broadcasts:
            query = query.expand(prepared.batch, -1, -1, -1)
            sizes = (prepared.batch, prepared.kv_heads, -1, -1)
            key, value = key.expand(sizes), value.expand(sizes)
        if self._kept_keys is not None:
            key, value = key[:, :, : self._kept_keys], value[:, :, : self._kept_keys]
        if options:
            traced = memo is None and is_traced(query)
            context = Context(*self._sizes, pattern, prepared.dtype, prepared.device, options, traced)
            if traced or not UNCHECKED.issuperset(options):
                _once(_options_signature, _check_options, prepared, options, context)
            options = convert_options(options, context)
        call = Call(query, key, value, pattern, prepared.scale, options, memo)
        if self._key_gradients > MAX_SIZE and torch.is_grad_enabled():
            self._refuse_gradients(call)
        return call

    def _refuse_gradients(self, call: Call) -> None:
        if any(operand.requires_grad for operand in call.operands.values()):
            raise ValueError(
                "the call is too large to differentiate: each batch element has its own gradient for the shared keys, "
                f"so batch x heads x length is {self._key_gradients:,}, and the limit is {MAX_SIZE:,}; call it under "
                "torch.no_grad(), or split query by batch"
            )


def check_call(
    query: Any, key: Any, value: Any, offset: Any, columns: Any, scale: Any, options: Mapping[str, Any]
) -> Call:
    """`options` are those `in_use`."""
    fitted, pattern = _fit(query, key, value, offset, columns, scale)
    return fitted.bind(query, key, value, pattern, options, None)


def check_with_memo(
    query: Any, key: Any, value: Any, offset: Any, columns: Any, scale: Any, options: Mapping[str, Any]
) -> Call | None:
    """As `check_call`, for an eager call on plain tensors. None for any other."""
    if not (type(query) is type(key) is type(value) is Tensor and type(scale) in _PLAIN_SCALES) or is_traced(query):
        return None
    try:
        pattern = offset if columns is None else known_pattern(offset, columns, key.shape[2])
        kind = checks.autocast_kind(query)
        facts = (
            scale, torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind),
            query.dtype, query.shape, query.stride(), query.data_ptr() % VECTOR_BYTES,
            key.dtype, key.device, key.shape, key.stride(), key.data_ptr() % VECTOR_BYTES,
            value.dtype, value.device, value.shape, value.stride(), value.data_ptr() % VECTOR_BYTES,
        )  # fmt: skip
    except (AttributeError, IndexError, RuntimeError):  # wrapped by a transform, or what the checks will refuse
        return None
    if pattern is None and columns is not None and not is_traced(offset):
        fitted, pattern = _fit(query, key, value, offset, columns, scale)
        _, memo = pattern.for_alike(facts, lambda: (fitted, Memo()))
    elif isinstance(pattern, Pattern) and pattern.device == query.device:
        fitted, memo = pattern.for_alike(facts, _fit_with_memo, query, key, value, offset, columns, scale)
    else:
        return None
    return fitted.bind(query, key, value, pattern, options, memo)


def _fit_with_memo(*arguments: Any) -> tuple[Fitted, Memo]:
    return _fit(*arguments)[0], {}


def _fit(query: Any, key: Any, value: Any, offset: Any, columns: Any, scale: Any) -> tuple[Fitted, Pattern]:
    prepared = _once(_signature, Prepared, query, key, value, scale)
    rows, keys = query.shape[2], key.shape[2]
    if value.shape[2] != keys:
        raise ValueError(f"key and value must have the same length, got {keys} and {value.shape[2]}")
    pattern, name = _pattern_of(offset, columns, keys, prepared.device)
    shape = pattern.shape
    checks.check_pattern_fits(name, shape, prepared.batch, prepared.heads, rows, keys, shares_keys=prepared.shares_keys)
    return Fitted(prepared, rows, keys, shape[3]), pattern


def _pattern_of(offset: Any, columns: Any, keys: int, device: torch.device) -> tuple[Pattern, str]:
    """The pattern, and what to call it in an error."""
    if isinstance(offset, Pattern):
        if columns is not None:
            raise TypeError("columns must be left out when offset is a Pattern; pass masks by keyword")
        checks.check_device("the pattern passed as offset", offset.device, device)
        return offset, "the pattern passed as offset"
    if columns is None:
        raise TypeError(
            "columns is required unless offset is a Pattern; to make one from a mask or a sparse matrix, "
            "use Pattern.from_dense or Pattern.from_sparse, and to get one from a PatternBuffer, call it"
        )
    checks.check_tensor("offset", offset, device)
    checks.check_tensor("columns", columns, device)
    return (uncached_pattern if is_traced(offset) else cached_pattern)(offset, columns, keys), "offset"


def _once(sign: Callable[..., Hashable], check: Callable[..., Result], *arguments: Any) -> Result:
    """`check(*arguments)`, remembered under their signature."""
    if torch.compiler.is_compiling():
        return check(*arguments)
    try:
        signature = sign(*arguments)
        found = _checked.find(signature)
    except (AttributeError, RuntimeError, TypeError, ValueError):  # symbolic sizes, or what `check` will refuse
        signature = found = None
    if found is None:
        found = check(*arguments)
        if signature is not None:
            _checked.put(signature, found)
    return found


def _signature(query: Any, key: Any, value: Any, scale: Any) -> Hashable:
    """All that `Prepared` reads."""
    kind = checks.autocast_kind(query)
    signature: list[Any] = [type(scale), scale, torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)]
    for tensor in (query, key, value):
        batch, heads, _, dim = tensor.shape
        signature += type(tensor), tensor.layout, tensor.dtype, tensor.device, batch, heads, dim
    return tuple(signature)


def _options_signature(prepared: Prepared, options: Mapping[str, Any], context: Context) -> Hashable:
    return prepared, *signature_of(options, context)


def _check_options(prepared: Prepared, options: Mapping[str, Any], context: Context) -> bool:
    check_options(options, context)
    return True
