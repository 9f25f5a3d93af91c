"""A function's structure, without its tensors and numbers: a list of typed nodes, of which the last is the result."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .operations import BITWISE, BOOL, COMPARISON, FLOAT, INT, KINDS, OPERATIONS, REAL

MOST_TENSORS, MOST_DIMS, MOST_NUMBERS, MOST_NODES = 8, 4, 24, 400
"""What kernels have room for. A function that needs more runs in plain PyTorch."""
PROGRAMS_KEPT = 512

_ON_TRUTHS = {"add": "or", "maximum": "or", "mul": "and", "minimum": "and"}
_ROUNDINGS = ("floor", "ceil", "round", "trunc")
_BOUNDED = ("tanh", "sigmoid", "erf", "sign", "sin", "cos", "atan", "atan2", "asin", "acos")
_WITH_POLES = (
    *("div", "reciprocal", "rsqrt", "pow", "atanh", "floor_divide", "trunc_divide"),
    *("exp", "exp2", "expm1", "sinh", "cosh", "log", "log2", "log10", "log1p"),
)


class Signature(NamedTuple):
    """A function's keyword and its arguments."""

    name: str
    reals: tuple[str, ...]
    indices: tuple[str, ...]

    @property
    def arguments(self) -> tuple[str, ...]:
        return self.reals + self.indices


SCORE = Signature("score_mod", ("score",), ("b", "h", "i", "j"))
PRODUCT = Signature("product_mod", ("q", "k", "edge"), ("h", "d"))
SIGNATURES = {signature.name: signature for signature in (SCORE, PRODUCT)}


class Node(NamedTuple):
    op: str
    args: tuple[int, ...]  # earlier nodes, already of the kinds that `op` takes; for a read, its indices
    detail: Any  # an input's name, a constant's value, or the place of a number or of a tensor that is read
    kind: str


Step = tuple[str, tuple[int, ...], Any, Any]
"""A node as it is traced: only the leaves have kinds, and nothing is cast yet."""


class Program:
    """Equal for functions that differ only in their tensors and numbers, and quick to hash."""

    def __init__(self, signature: Signature, nodes: tuple[Node, ...]) -> None:
        self.signature, self.nodes, self._hash = signature, nodes, hash((signature, nodes))
        self.sources: list[frozenset[str]] = []
        """For each node, the arguments that it depends on."""
        for node in nodes:
            own = [node.detail] if node.op == "input" else []
            self.sources.append(frozenset(own).union(*(self.sources[arg] for arg in node.args)))
        self.uses = self.sources[-1]
        self.size = sum(bool(node.args) for node in nodes)
        self.active = _active(nodes)
        """The nodes that a gradient of the result reaches."""
        self.learnable = tuple(sorted({nodes[n].detail for n in self.active if nodes[n].op == "read"}))
        """The places of the tensors among them."""
        self.can_hide = _may_be_infinite(nodes)
        """Whether it may return -inf for finite arguments, other than by overflow in a sum or a product."""
        self.obstacle = _excess(nodes)
        """Why kernels cannot hold it."""

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and (self.signature, self.nodes) == (other.signature, other.nodes)


@functools.lru_cache(maxsize=PROGRAMS_KEPT)
def program_of(signature: Signature, steps: tuple[Step, ...]) -> Program:
    """Casts are made explicit, repeats are merged, and what the last step does not need is dropped."""
    builder = _Builder(signature)
    numbers: list[int] = []
    for op, args, detail, kind in steps:
        numbers.append(builder.typed(op, [numbers[arg] for arg in args], detail, kind))
    return _interned(signature, _needed(builder.nodes, builder.cast(numbers[-1], FLOAT)))


_interned = functools.lru_cache(maxsize=PROGRAMS_KEPT)(Program)


def kind_of(op: str, kinds: Sequence[str]) -> str:
    """Of an operation's result."""
    if op in KINDS:
        return op
    return BOOL if OPERATIONS[op].rule == COMPARISON else _common_kind(op, kinds)


def _common_kind(op: str, kinds: Sequence[str]) -> str:
    """What an operation casts its arguments to."""
    rule = OPERATIONS[op].rule
    if rule == REAL or FLOAT in kinds:
        return FLOAT
    keeps_truths = rule == BITWISE and "shift" not in op or op in _ON_TRUTHS or op in ("where", "detach")
    return BOOL if keeps_truths and INT not in kinds else INT


class _Builder:
    def __init__(self, signature: Signature) -> None:
        self.nodes: list[Node] = []
        self._numbers: dict[Node, int] = {}
        self._name = signature.name

    def typed(self, op: str, args: list[int], detail: Any, kind: Any) -> int:
        kinds = [self.nodes[arg].kind for arg in args]
        if op == "read" and {*kinds} - {INT}:
            raise TypeError(f"{self._name} indexes a tensor with a value that is not an integer; use .long()")
        if kind is not None:
            return self._add(op, args, detail, kind)
        if op in KINDS:
            return self.cast(args[0], op)
        if op == "where" and kinds[0] != BOOL:
            raise TypeError(f"{self._name} gives torch.where a condition that is not boolean; compare it with 0")
        common, fixed = _common_kind(op, kinds), int(op == "where")
        if OPERATIONS[op].rule == BITWISE and common == FLOAT:
            raise TypeError(f"{self._name} applies a bitwise operator to a float; put comparisons in parentheses")
        if op in _ROUNDINGS and common != FLOAT:
            return args[0]
        op = _ON_TRUTHS.get(op, op) if common == BOOL else op
        return self._add(op, args[:fixed] + [self.cast(arg, common) for arg in args[fixed:]], None, kind_of(op, kinds))

    def cast(self, number: int, kind: str) -> int:
        """A number is a float if it is used as one, so that 50 and 50.5 give one program."""
        node = self.nodes[number]
        if node.kind == kind:
            return number
        if kind == FLOAT and node.op in ("number", "constant"):
            return self._add(node.op, (), node.detail, FLOAT)
        return self._add(kind, [number], None, kind)

    def _add(self, op: str, args: Iterable[int], detail: Any, kind: str) -> int:
        node = Node(op, tuple(args), detail, kind)
        if node not in self._numbers:
            self._numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self._numbers[node]


def _needed(nodes: Sequence[Node], result: int) -> tuple[Node, ...]:
    """In an order that depends only on the expression."""
    order: dict[int, int] = {}
    pending = [result]
    while pending:
        missing = [arg for arg in nodes[pending[-1]].args if arg not in order]
        if missing:
            pending.append(missing[0])
        else:
            order.setdefault(pending.pop(), len(order))
    return tuple(nodes[n]._replace(args=tuple(order[arg] for arg in nodes[n].args)) for n in order)


def _active(nodes: Sequence[Node]) -> frozenset[int]:
    active = {len(nodes) - 1}
    for number in reversed(range(len(nodes))):
        node = nodes[number]
        if number in active and node.op in OPERATIONS:
            active.update(arg for arg, slope in zip(node.args, OPERATIONS[node.op].slopes) if slope)
    return frozenset(active)


def _may_be_infinite(nodes: Sequence[Node]) -> bool:
    found: list[bool] = []
    for op, args, detail, kind in nodes:
        if kind != FLOAT or op in _BOUNDED:
            found.append(False)
        elif op == "constant":
            found.append(math.isinf(detail))
        else:
            has_pole = op in _WITH_POLES and not (op == "div" and nodes[args[1]].op in ("number", "constant"))
            found.append(op == "read" or has_pole or any(found[arg] for arg in args))
    return found[-1]


def _excess(nodes: Sequence[Node]) -> str | None:
    reads = [node for node in nodes if node.op == "read"]
    needs = (
        ("captured tensors", MOST_TENSORS, [node.detail + 1 for node in reads]),
        ("dimensions in a captured tensor", MOST_DIMS, [len(node.args) for node in reads]),
        ("Python numbers", MOST_NUMBERS, [sum(node.op == "number" for node in nodes)]),
        ("operations", MOST_NODES, [len(nodes)]),
    )
    return next((f"more than {most} {what}" for what, most, counts in needs if max(counts, default=0) > most), None)
