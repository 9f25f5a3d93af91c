"""The table of a call's options. All that the rest of the package knows of an option by itself is said here, once.

An engine lists the names that it serves, and refuses a call with any other.
"""

import numbers
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..pattern import Pattern
from ..pattern.checks import MAX_SIZE
from ..pattern.storage.csr import per_head
from . import checks, dropout
from .functions import PRODUCT, SCORE, SIGNATURES, Function, Signature, taped, trace
from .layouts import working_dtype
from .projection import EdgeProjection

PROJECTED = "_projection"
"""An edge term that is an `EdgeProjection` goes by its keyword and this, so that engines declare the two apart."""
UNCOMPILED = "uncompiled_function"
"""Not a keyword. A call has it if kernels cannot hold one of its functions, and its value says why."""
FUNCTIONS = tuple(SIGNATURES)
EDGE_PAIRS = (("edge_key", "edge_value"), ("edge_key" + PROJECTED, "edge_value" + PROJECTED))
PROJECTIONS = EDGE_PAIRS[1]
TWINS = {of_value: of_key for of_key, of_value in EDGE_PAIRS}


@dataclass(slots=True, eq=False)
class Context:
    """What an option has to fit."""

    batch: int
    heads: int
    rows: int
    keys: int  # as many as the caller gave, which may be more than the pattern's
    dim: int
    value_dim: int
    pattern: Pattern
    dtype: torch.dtype  # of the query, after autocast
    device: torch.device
    given: Collection[str] = ()  # the names of all the call's options
    is_traced: bool = False

    @property
    def entries(self) -> int:
        return self.pattern.num_slots


class Option:
    """A keyword of `sparse_attention`. `check` runs once for each signature, and `convert` in every call."""

    dims: tuple[str, ...] = ()
    """A tensor's dimensions at full rank, named as in `Context`. Sharding cuts it along those that it cuts the call."""
    is_differentiable = False
    is_compound = False
    """Whether it becomes an object with `tensors`, the places of those that are `learnt`, and `with_tensors`."""
    can_hide = False

    def __init__(self, name: str) -> None:
        self.name = name

    def check(self, value: Any, context: Context) -> None:
        """Raises unless `value` fits. It may read nothing of `value` but what `signature` covers."""
        raise NotImplementedError

    def convert(self, value: Any, context: Context) -> Any:
        """The checked value as the engines take it; None if it changes nothing."""
        raise NotImplementedError

    def signature(self, value: Any, context: Context) -> object:
        """All that `check` depends on. Sizes count only by whether they fit, so new lengths keep the signature."""
        if not isinstance(value, Tensor):
            return type(value), value
        sizes = zip(reversed(value.shape), reversed(self.dims))
        fits = [size == 1 or size == getattr(context, dim) for size, dim in sizes]
        return value.dtype, value.device, value.layout, value.dim(), *fits

    def _check_shape(self, value: Tensor, context: Context, meaning: str, rank: int | None = None) -> None:
        dims = self.dims[-(rank or len(self.dims)) :]
        checks.check_broadcasts(self.name, value, [getattr(context, dim) for dim in dims], meaning)


class KeyPaddingMask(Option):
    """Becomes `[B, 1, 1, N]`, bool."""

    dims = ("batch", "keys")
    can_hide = True

    def check(self, value: Any, context: Context) -> None:
        self._check_shape(checks.check_tensor(self.name, value, context.device), context, "[batch, keys]")

    def convert(self, value: Tensor, context: Context) -> Tensor:
        return checks.keep_mask(self.name, value)[:, None, None]


class AttentionMask(Option):
    """Becomes `[B, H, M, N]`, bool."""

    dims = ("batch", "heads", "rows", "keys")
    can_hide = True

    def check(self, value: Any, context: Context) -> None:
        rank = 2 if checks.check_tensor(self.name, value, context.device).dim() == 2 else 4
        self._check_shape(value, context, "[queries, keys] or [batch, heads, queries, keys]", rank)

    def convert(self, value: Tensor, context: Context) -> Tensor:
        return checks.keep_mask(self.name, value if value.dim() == 4 else value[None, None])


class Causality(Option):
    can_hide = True

    def check(self, value: Any, context: Context) -> None:
        rows, keys = context.rows, context.keys
        if "query_start" not in context.given and rows != keys:
            raise ValueError(
                f"query_start is required with is_causal=True when there are {rows} queries and {keys} keys: pass "
                f"query_start={keys - rows} if the last query is at the last key, or 0 if the first is at the first"
            )

    def convert(self, value: Any, context: Context) -> bool:
        return True

    def signature(self, value: Any, context: Context) -> object:
        return context.rows == context.keys


class QueryStart(Option):
    """Becomes an int, or `[B, 1, 1]`, int64."""

    dims = ("batch",)

    def check(self, value: Any, context: Context) -> None:
        if "is_causal" not in context.given:
            raise ValueError("query_start only has a meaning with is_causal=True; set that, or leave query_start out")
        if isinstance(value, Tensor):
            if value.is_floating_point() or value.is_complex() or value.dtype == torch.bool:
                raise TypeError(f"query_start must hold integers, got {value.dtype}; use query_start.long()")
            checks.check_tensor(self.name, value, context.device)
            self._check_shape(value if value.dim() else value[None], context, "an int or [batch]")
        elif isinstance(value, bool) or not isinstance(value, (int, numbers.Integral, torch.SymInt)):
            raise TypeError(f"query_start must be an int or a [batch] tensor, got {type(value).__name__}")

    def convert(self, value: Any, context: Context) -> Tensor | int:
        if isinstance(value, Tensor):
            return value.long().reshape(-1, 1, 1)
        return max(-MAX_SIZE, min(int(value), MAX_SIZE))  # further out changes nothing

    def signature(self, value: Any, context: Context) -> object:
        return super().signature(value, context) if isinstance(value, Tensor) else type(value)


class Bias(Option):
    """Becomes `[B, H, E]`, in the working dtype. It may be given with the pattern's heads, as `gather` returns it."""

    dims = ("batch", "heads", "entries")
    is_differentiable = can_hide = True

    def check(self, value: Any, context: Context) -> None:
        if checks.check_float(self.name, value, context.device).dim() == 1:
            value = value[None, None]
        if self._has_pattern_heads(value, context):
            context = replace(context, heads=value.shape[1])
        meaning = "one value per entry (see Pattern.gather): [entries] or [batch, heads, entries]"
        self._check_shape(value, context, meaning)

    def convert(self, value: Tensor, context: Context) -> Tensor:
        bias = value[None, None] if value.dim() == 1 else per_head(value, context.heads)
        bias, entries = bias.to(working_dtype(context.dtype)), context.entries
        return bias if bias.shape[2] == entries else bias.expand(-1, -1, entries)  # an idle view costs a node

    def signature(self, value: Any, context: Context) -> object:
        return super().signature(value, context), isinstance(value, Tensor) and self._has_pattern_heads(value, context)

    @staticmethod
    def _has_pattern_heads(value: Tensor, context: Context) -> bool:
        return value.dim() == 3 and value.shape[1] == context.pattern.shape[1]


class EdgeTerm(Option):
    """Becomes `[B, H, E, D]`, in the query's dtype."""

    is_differentiable = True

    def __init__(self, name: str, *, width: str) -> None:
        super().__init__(name)
        self.dims = ("batch", "heads", "entries", width)

    def check(self, value: Any, context: Context) -> None:
        checks.check_float(self.name, value, context.device)
        checks.check_dtypes({"query": context.dtype, self.name: checks.autocast_dtype(value)})
        self._check_shape(value, context, "[batch, heads, entries, dim]")

    def convert(self, value: Tensor, context: Context) -> Tensor:
        features, full = value.to(context.dtype), (context.entries, getattr(context, self.dims[3]))
        return features if features.shape[2:] == full else features.expand(-1, -1, *full)


class ProjectedEdgeTerm(Option):
    """An `EdgeProjection` given for `keyword`. It gets the query's dtype, and its features become `[b, E, F]`."""

    is_differentiable = is_compound = True

    def __init__(self, keyword: str, *, width: str) -> None:
        super().__init__(keyword + PROJECTED)
        self.keyword, self.width = keyword, width

    def check(self, value: EdgeProjection, context: Context) -> None:
        for field, tensor in zip(("features", "weight", "bias"), value.tensors):
            name = f"{self.keyword}.{field}"
            checks.check_float(name, tensor, context.device)
            checks.check_dtypes({"query": context.dtype, name: checks.autocast_dtype(tensor)})
        if (misfit := self._misfit(value, context)) is not None:
            field, meaning = misfit
            raise ValueError(f"{self.keyword}.{field} must be {meaning}, got {list(getattr(value, field).shape)}")

    def convert(self, value: EdgeProjection, context: Context) -> EdgeProjection:
        features, *others = [t if t.dtype == context.dtype else t.to(context.dtype) for t in value.tensors]
        return EdgeProjection(features[None] if features.dim() == 2 else features, *others)

    def signature(self, value: Any, context: Context) -> object:
        return self._misfit(value, context), *[(t.dtype, t.device, t.layout) for t in value.tensors]

    def _misfit(self, value: EdgeProjection, context: Context) -> tuple[str, str] | None:
        shape, outputs = value.features.shape, context.heads * getattr(context, self.width)
        if len(shape) not in (2, 3) or shape[-2] != context.entries or shape[:-2] not in ((), (1,), (context.batch,)):
            return "features", f"[entries, F] or [batch, entries, F], here with {context.entries} entries"
        if value.weight.shape != (outputs, shape[-1]):
            return "weight", f"[heads * dim, F], here [{outputs}, {shape[-1]}]"
        if value.bias is not None and value.bias.shape != (outputs,):
            return "bias", f"[heads * dim], here [{outputs}]"
        return None


class SinkLogits(Option):
    """Becomes `[H]`, in the working dtype."""

    dims = ("heads",)
    is_differentiable = True

    def check(self, value: Any, context: Context) -> None:
        self._check_shape(checks.check_float(self.name, value, context.device), context, "[heads]")

    def convert(self, value: Tensor, context: Context) -> Tensor:
        logits = value.to(working_dtype(context.dtype))
        return logits if len(logits) == context.heads else logits.expand(context.heads)


class TracedFunction(Option):
    """Becomes a `Function`."""

    is_differentiable = is_compound = True

    def __init__(self, takes: Signature) -> None:
        super().__init__(takes.name)
        self.takes = takes

    def check(self, value: Any, context: Context) -> None:
        """Only tracing can tell."""

    def convert(self, value: Any, context: Context) -> Function:
        if not callable(value):
            arguments = ", ".join(self.takes.arguments)
            raise TypeError(f"{self.name} must be a function of ({arguments}), got {type(value).__name__}")
        return (taped if context.is_traced else trace)(value, self.takes, working_dtype(context.dtype), context.device)

    def signature(self, value: Any, context: Context) -> object:
        return None


class DropoutProbability(Option):
    """Becomes a `Dropout`, with a new seed."""

    def check(self, value: Any, context: Context) -> None:
        checks.check_probability(self.name, value)

    def convert(self, value: float, context: Context) -> dropout.Dropout | None:
        return dropout.draw(float(value), context.device) if value > 0 else None


OPTIONS: Mapping[str, Option] = {
    option.name: option
    for option in (
        KeyPaddingMask("key_padding_mask"),
        AttentionMask("attn_mask"),
        Causality("is_causal"),
        QueryStart("query_start"),
        Bias("bias"),
        EdgeTerm("edge_key", width="dim"),
        EdgeTerm("edge_value", width="value_dim"),
        ProjectedEdgeTerm("edge_key", width="dim"),
        ProjectedEdgeTerm("edge_value", width="value_dim"),
        SinkLogits("sink_logits"),
        TracedFunction(SCORE),
        TracedFunction(PRODUCT),
        DropoutProbability("dropout_p"),
        Option(UNCOMPILED),
    )
}

DIFFERENTIABLE = tuple(name for name, option in OPTIONS.items() if option.is_differentiable)
COMPOUND = tuple(name for name, option in OPTIONS.items() if option.is_compound)
UNCHECKED = frozenset(FUNCTIONS)
"""A call with only these has no signature to look up."""
PER_ENTRY = tuple(name for name, option in OPTIONS.items() if "entries" in option.dims)


def in_use(*, is_causal: Any = False, dropout_p: Any = 0.0, **others: Any) -> dict[str, Any]:
    """The options that a caller gave, without those at their defaults."""
    options = {}
    for name, value in others.items():  # quicker than a comprehension, and every call comes through here
        if value is not None:
            options[name + PROJECTED if type(value) is EdgeProjection and name in EDGE_PAIRS[0] else name] = value
    if is_causal:
        options["is_causal"] = True
    if type(dropout_p) not in (float, int) or dropout_p != 0:
        options["dropout_p"] = dropout_p
    return options


def check_options(options: Mapping[str, Any], context: Context) -> None:
    for name, value in options.items():
        OPTIONS[name].check(value, context)


def convert_options(options: Mapping[str, Any], context: Context) -> dict[str, Any]:
    converted, twins = {}, _twins(options, context)
    for name, given in options.items():
        if (value := given if name in twins else OPTIONS[name].convert(given, context)) is not None:
            converted[name] = value
    for name in twins:
        converted[name] = converted[TWINS[name]]
    return with_obstacle(converted)


def signature_of(options: Mapping[str, Any], context: Context) -> list[object]:
    """All that `check_options` depends on."""
    twins = _twins(options, context)
    return [(name, name in twins or OPTIONS[name].signature(value, context)) for name, value in options.items()]


def _twins(options: Mapping[str, Any], context: Context) -> Collection[str]:
    """The edge terms that are checked and converted as the key's."""
    return [name for name in TWINS if name in options and is_twin(name, options) and context.dim == context.value_dim]


def is_twin(name: str, options: Mapping[str, Any]) -> bool:
    """Whether it is the value's edge term, and also the key's. It is then passed once, and gets one gradient."""
    return name in TWINS and name in options and TWINS[name] in options and options[TWINS[name]] is options[name]


def mapped(change: Callable[[str, Any], Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """`change(name, value)` of each option. Twins are changed once, and stay one."""
    changed = {name: change(name, value) for name, value in options.items() if not is_twin(name, options)}
    return {name: changed[name if name in changed else TWINS[name]] for name in options}


def tensors_of(options: Mapping[str, Any]) -> dict[str, Tensor]:
    """Those of a compound option are named by their places, as in "score_mod.0". Twins are listed once."""
    tensors = {}
    for name, value in options.items():
        if name in TWINS and is_twin(name, options):
            continue
        if name in COMPOUND:
            for place, tensor in enumerate(value.tensors):
                tensors[f"{name}.{place}"] = tensor
        elif isinstance(value, Tensor):
            tensors[name] = value
    return tensors


def with_obstacle(converted: dict[str, Any]) -> dict[str, Any]:
    for name in FUNCTIONS:
        if name in converted and (obstacle := converted[name].program.obstacle) is not None:
            converted[UNCOMPILED] = f"{name} uses {obstacle}"
    return converted


def checked_options(options: Mapping[str, Any], context: Context) -> dict[str, Any]:
    check_options(options, context)
    return convert_options(options, context)
