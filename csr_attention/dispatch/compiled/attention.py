"""The forward and the backward of every engine, as two operators."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from ...call.core import DENSE, Call, Forward
from ...call.layouts import empty_rows, is_node_major, working_dtype
from ...call.options import PER_ENTRY
from ...engines import choice
from ...runtime import tickets
from .. import fallback
from .backward import by_running_again, detached, in_place_of_inputs, needed_of, save, saved
from .packing import per_entry_operands
from .setting import SCHEMA, TAGS, Setting, flatten, leaves_of

_NAMES = (*DENSE, *PER_ENTRY)
_OPERANDS = ", ".join(f"Tensor {name}" if name in DENSE else f"Tensor? {name}" for name in _NAMES)
_COUNT = len(_NAMES)


def attend(engine: str, call: Call, *, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    """The output and, if asked for, each row's log-sum-exp."""
    operands = [call.query, call.key, call.value, *per_entry_operands(PER_ENTRY, call.options)]
    setting = flatten(call.pattern, call.scale, call.options)
    leaves = [*operands, *(Setting(*setting).tensors or ())]
    training = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in leaves)
    out, stats, _ = forward(engine, training, *operands, *setting)
    return out, stats.sum(3) if with_lse else None


def _call_of(operands: Sequence[Any], setting: Setting) -> Call:
    query, key, value, *others = operands
    return Call(
        query, key, value, setting.pattern(), setting.scale, setting.options(query, dict(zip(PER_ENTRY, others)))
    )


@torch.library.custom_op(
    "csr_attention::attention",
    mutates_args=(),
    tags=TAGS,
    schema=f"(str engine, bool training, {_OPERANDS}, {SCHEMA}) -> (Tensor, Tensor, Tensor)",
)
def forward(engine: str, training: bool, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """`out`, `stats`, and a ticket for the extras: whether there are any depends on the engine, and so on values."""
    call = _call_of(arguments[:_COUNT], Setting(*arguments[_COUNT:]).with_own_tensors())
    out, stats, extras, _ = fallback.choose(call, engine).forward(call, training=training)
    return _laid_out(out, call.query), _laid_out(stats, call.query), tickets.issue([extras])


@forward.register_fake
def _forward_shapes(engine: str, training: bool, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Any:
    out = empty_rows(query, (*query.shape[:3], value.shape[3]), query.dtype)
    return out, empty_rows(query, (*query.shape[:3], 2), working_dtype(query.dtype)), tickets.blank()


@torch.library.custom_op(
    "csr_attention::attention_backward",
    mutates_args=(),
    tags=TAGS,
    schema=(
        "(bool[] needed, Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor stats, Tensor residual_ticket, "
        f"str engine, {_OPERANDS}, {SCHEMA}) -> Tensor[]"
    ),
)
def backward(needed: list[bool], grad_out: Tensor, grad_lse: Tensor | None, *rest: Any) -> list[Tensor]:
    """The gradients of the `needed` operands."""
    out, stats, ticket, name, *arguments = rest
    setting = Setting(*arguments[_COUNT:])

    def call_on(own: Sequence[Any]) -> Call:
        return _call_of(own[:_COUNT], setting._replace(tensors=own[_COUNT:]))

    leaves = detached(leaves_of(arguments, _COUNT), needed)
    engine = choice.choose(call := call_on(leaves), name)
    if (composite := engine.composite) is not None:
        gradients = by_running_again(lambda own: composite(call_on(own)), leaves, needed, (grad_out, grad_lse))
    else:
        (extras,) = tickets.redeem(ticket) or [engine.forward(call, training=True).extras]
        found = engine.backward(call, Forward(out, stats, extras), grad_out, grad_lse)
        gradients = _in_order_of(leaves, needed, call, dict(zip(call.operands, found)))
    return [_laid_out(gradient, leaf) for gradient, leaf in zip(gradients, compress(leaves, needed))]


def _in_order_of(leaves: Sequence[Any], needed: Sequence[bool], call: Call, found: Mapping[str, Any]) -> list[Tensor]:
    """Of edge terms that are one, the key's has the whole gradient or a part, and only the key's was passed."""
    operands = call.operands
    names: list[Any] = [[name] for name in _NAMES]
    names += [[name for name, operand in operands.items() if operand is leaf] for leaf in leaves[_COUNT:]]
    if leaves[_NAMES.index("edge_value")] is None:
        names[_NAMES.index("edge_key")].append("edge_value")
    shares = [[found[name] for name in own if found.get(name) is not None] for own in names]
    pairs = compress(zip(shares, leaves), needed)
    return [sum(parts[1:], parts[0]) if parts else torch.zeros_like(leaf) for parts, leaf in pairs]


@backward.register_fake
def _backward_shapes(needed: list[bool], *rest: Any) -> list[Tensor]:
    arguments = rest[6:]  # after the name of the engine
    leaves = compress(leaves_of(arguments, _COUNT), needed)
    return [empty_rows(t, t.shape, t.dtype) if t.dim() == 4 else t.new_empty(t.shape) for t in leaves]


def _laid_out(tensor: Tensor, like: Tensor) -> Tensor:
    """`tensor` with the strides that the graph was promised. The fused engines' results already have them."""
    if tensor.dim() == 4 and is_node_major(like):
        return tensor.transpose(1, 2).contiguous().transpose(1, 2)
    return tensor.contiguous()


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    engine, _, *arguments = inputs
    save(ctx, (*output, engine, *arguments))
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_stats: Tensor | None, _: Any) -> tuple[Any, ...]:
    out, *rest = saved(ctx)
    grad_out = torch.zeros_like(out) if grad_out is None else grad_out
    grad_lse = None if grad_stats is None else grad_stats[..., 1]  # the other half is a constant shift
    return in_place_of_inputs(ctx, backward(needed_of(ctx, 2, _COUNT), grad_out, grad_lse, out, *rest))


forward.register_autograd(_differentiate, setup_context=_setup_context)
