"""Writes a program as a CUDA struct. kernels/functions/mods.cuh describes its members.

All of the text comes from the table of operations and from this file. Numbers, sizes and addresses are read from slots.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from .operations import BOOL, FLOAT, INT, KINDS, OPERATIONS
from .program import PRODUCT, PROGRAMS_KEPT, Node, Program
from .ranges import ANY, INT_MAX, Range, range_of

_SCALARS = {
    torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "float", torch.float64: "double",
    torch.uint8: "unsigned char", torch.int8: "signed char", torch.int16: "short", torch.int32: "int",
    torch.int64: "i64", torch.bool: "bool",
}  # fmt: skip
_STEPWISE = ("floor", "ceil", "round", "trunc", "sign", "floor_divide", "trunc_divide", "remainder", "fmod")
_STEADY = frozenset("bhd")


class Captured(NamedTuple):
    """What the text depends on of a tensor."""

    dtype: torch.dtype
    rank: int
    is_large: bool = False  # whether its size or a stride in bytes needs more than 31 bits


class Bounds(NamedTuple):
    """Bit lengths. They change the text only where an integer outgrows 32 bits."""

    indices: tuple[int, ...]  # in the signature's order
    numbers: tuple[int, ...]  # of the integers among `numbers_of` the program


@functools.lru_cache(maxsize=PROGRAMS_KEPT)
def numbers_of(program: Program) -> tuple[tuple[int, bool], ...]:
    """The first slots: the place of each one's number, and whether it is used as an integer."""
    return tuple((node.detail, node.kind == INT) for node in program.nodes if node.op == "number")


@functools.lru_cache(maxsize=PROGRAMS_KEPT)
def tensors_of(program: Program) -> tuple[int, ...]:
    """The places of the tensors whose slots follow: an address, then each dimension's size and stride in bytes."""
    return tuple(sorted({node.detail for node in program.nodes if node.op == "read"}))


@functools.lru_cache(maxsize=PROGRAMS_KEPT)
def emit(program: Program, tensors: tuple[Captured, ...], bounds: Bounds, learnt: tuple[int, ...]) -> str:
    """`tensors` are those of `tensors_of`, and `learnt` the places of those that get gradients."""
    return _Writer(program, dict(zip(tensors_of(program), tensors)), bounds, learnt).struct()


class _Writer:
    """Node n is `v{n}`, the element that it reads `at{n}`, and its gradient `g{n}`."""

    def __init__(self, program: Program, tensors: dict[int, Captured], bounds: Bounds, learnt: Sequence[int]) -> None:
        self.program, self.tensors, self.learnt, self.nodes = program, tensors, learnt, program.nodes
        signature, self.result = program.signature, len(self.nodes) - 1
        self.name, self.is_term = signature.name.title().replace("_", ""), signature == PRODUCT
        self.is_steady = [sources <= _STEADY for sources in program.sources]
        self.exact, self.users = _exact_nodes(program), Counter(arg for node in self.nodes for arg in node.args)

        numbers = [n for n, node in enumerate(self.nodes) if node.op == "number"]
        self.number_slots, self.slots = {n: slot for slot, n in enumerate(numbers)}, len(numbers)
        self.tensor_slots = {}
        for place, tensor in tensors.items():
            self.tensor_slots[place] = self.slots
            self.slots += 1 + 2 * tensor.rank

        self.ranges: list[Range] = []
        index_bits, number_bits = dict(zip(signature.indices, bounds.indices)), iter(bounds.numbers)
        for node in self.nodes:
            self.ranges.append(self._range(node, index_bits, number_bits))
        reads = [n for n in sorted(program.active) if self.nodes[n].op == "read" and self.nodes[n].detail in learnt]
        self.steady_reads = [n for n in reads if self.is_steady[n]]
        self.varying_reads = [n for n in reads if not self.is_steady[n]]

    def struct(self) -> str:
        signature, name = self.program.signature, self.name
        fixed = [index for index in signature.indices if index in _STEADY]
        free = [index for index in signature.indices if index not in _STEADY]
        inputs = ", ".join([*(f"float {real}" for real in signature.reals), *(f"int {index}" for index in free)])
        total = "float sum, " * self.is_term
        steady, varying = ([*self._statements(is_steady)] for is_steady in (True, False))
        body = [f"const {kind} {variable} = {value};" for kind, variable, value in varying]
        result = self._fused("sum", self.result) or f"sum + v{self.result}" if self.is_term else f"v{self.result}"
        slopes = ", ".join(self._gradient_of(real) for real in signature.reals)

        lines = [
            f"static constexpr int kSlots = {self.slots}, kLearnt = {len(self.learnt)};",
            f"static constexpr int kSteadyReads = {len(self.steady_reads)}, kVaryingReads = {len(self.varying_reads)};",
            f"static constexpr bool kCanHide = {int(self.program.can_hide)};",
            f"static constexpr bool kOnlyAdds = {int(_only_adds(self.program))};",
            f"static constexpr bool kGoesByDistance = {int(_goes_by_distance(self.nodes))};",
            *(f"static constexpr bool kUses{index.upper()} = {int(index in self.program.uses)};" for index in free),
            "const Slot* slots;",
            f"int {', '.join(fixed)};",
            *(f"{kind} {variable};" for kind, variable, _ in steady),
            *(f"float sum{n} = 0;" for n in self.steady_reads),
            f"{name}() = default;",
            *_method(
                f"{name}(const Slot* slots, int {', int '.join(fixed)}) : slots(slots), "
                + ", ".join(f"{index}({index})" for index in fixed),
                [f"{variable} = {value};" for _, variable, value in steady],
            ),
            *_method(f"float value({total}{inputs}) const", [*body, f"return {result};"]),
            *_method(
                f"{name}Slopes with_slopes({total}{inputs}) const",
                [*body, *self._backward("1.f"), f"return {{{result}, {slopes}}};"],
            ),
            "template <typename Sink>",
            *_method(
                f"void add_gradients({inputs}, float grad, Sink&& sink)",
                [*body, *self._backward("grad"), *(f"sum{n} += g{n};" for n in self.steady_reads)]
                + [self._sent(n, f"at{n}", f"g{n}") for n in self.varying_reads],
            ),
            "template <typename Sink>",
            *_method(
                "void flush(Sink&& sink)",  # which finds the elements again, or they would take registers all along
                [f"const {name} again(slots, {', '.join(f'opaque({index})' for index in fixed)});"]
                + [f"{self._sent(n, f'again.at{n}', f'sum{n}')} sum{n} = 0;" for n in self.steady_reads],
            ),
        ]
        return "\n".join([f"struct {name} {{", *(f"  {line}" for line in lines), "};", ""])

    def _range(self, node: Node, index_bits: dict[str, int], number_bits: Iterator[int]) -> Range:
        if node.kind == FLOAT:
            return ANY
        if node.op == "input":
            return Range((1 << max(index_bits[node.detail], 1)) - 1, False)
        if node.op == "number":
            return Range((1 << next(number_bits)) - 1, True)
        if node.op == "constant":
            return Range(abs(node.detail), node.detail < 0)
        if node.op == "read":
            dtype = self.tensors[node.detail].dtype
            return Range(1 if node.kind == BOOL else 1 << 8 * dtype.itemsize - dtype.is_signed, dtype.is_signed)
        return range_of(node, [self.ranges[arg] for arg in node.args])

    def _type(self, n: int) -> str:
        op, _, detail, kind = self.nodes[n]
        if kind != INT:
            return kind
        is_narrow = self.ranges[n].most <= INT_MAX or (op == "read" and self.tensors[detail].dtype == torch.int32)
        return "int" if is_narrow else "i64"

    def _statements(self, is_steady: bool) -> Iterator[tuple[str, str, str]]:
        """The type, name and value of each variable of one stage."""
        for n, (op, args, detail, _) in enumerate(self.nodes):
            if op == "div" and n not in self.exact and self.is_steady[args[1]] == is_steady:
                yield FLOAT, f"inverse{n}", f"fn::inverse(v{args[1]})"
            if self.is_steady[n] != is_steady:
                continue
            if op == "read":
                spot = "Spot<i64>" if self.tensors[detail].is_large else "Spot<int>"
                steps = "".join(f".at<{int(self.ranges[arg].is_signed)}>(v{arg})" for arg in args)
                yield spot, f"at{n}", f"{spot}::first(slots + {self.tensor_slots[detail]}){steps}"
            yield self._type(n), f"v{n}", self._value(n)

    def _value(self, n: int) -> str:
        op, args, detail, kind = self.nodes[n]
        if op == "input":
            return detail
        if op == "number":
            slot = f"slots[{self.number_slots[n]}]"
            return f"__uint_as_float(u32({slot}))" if kind == FLOAT else slot
        if op == "constant":
            return _literal(float(detail)) if kind == FLOAT else str(int(detail))
        if op == "read":
            return f"at{n}.read<{_SCALARS[self.tensors[detail].dtype]}>()"
        if op in KINDS:
            return f"__float2ll_rz(v{args[0]})" if (op, self.nodes[args[0]].kind) == (INT, FLOAT) else f"v{args[0]}"
        if n in self.exact:
            return self._formula(n, OPERATIONS[op].cuda).replace("fn::", "exact::")
        if op == "div":
            return f"fn::product(v{args[0]}, inverse{n})"
        if kind == FLOAT and op in ("add", "sub"):
            sign = "-" * (op == "sub")
            if fused := self._fused(f"v{args[0]}", args[1], sign) or self._fused(f"{sign}v{args[1]}", args[0]):
                return fused
        return self._formula(n, OPERATIONS[op].cuda)

    def _fused(self, addend: str, n: int, sign: str = "") -> str | None:
        """`addend` plus a product that nothing else needs, in one instruction."""
        op, args, _, _ = self.nodes[n]
        if op != "mul" or self.users[n] > 1 or self.is_steady[n]:
            return None
        return f"fmaf({sign}v{args[0]}, v{args[1]}, {addend})"

    def _formula(self, n: int, text: str) -> str:
        """An operation's integers are all as wide as the widest."""
        args = self.nodes[n].args
        is_wide = any(self._type(each) == "i64" for each in (n, *args))
        operands = [f"i64(v{arg})" if is_wide and self._type(arg) == "int" else f"v{arg}" for arg in args]
        return text.format(*operands, y=f"v{n}")

    def _backward(self, seed: str) -> Iterator[str]:
        terms: dict[int, list[str]] = {self.result: [seed]}
        for n in sorted(self.program.active, reverse=True):
            op, args, _, _ = self.nodes[n]
            yield f"const float g{n} = {' + '.join(terms[n])};"
            slopes = [self._formula(n, slope) for slope in OPERATIONS[op].slopes] if op in OPERATIONS else []
            if op == "div" and n not in self.exact:
                slopes = [slope.replace(f"fn::inverse(v{args[1]})", f"inverse{n}") for slope in slopes]
            for arg, slope in zip(args, slopes):
                if slope:
                    terms.setdefault(arg, []).append(f"g{n} * ({slope})")

    def _gradient_of(self, real: str) -> str:
        return next((f"g{n}" for n in self.program.active if self.nodes[n][::2] == ("input", real)), "0.f")

    def _sent(self, n: int, spot: str, amount: str) -> str:
        return f"sink({self.learnt.index(self.nodes[n].detail)}, {spot}.index(), {amount});"


def _exact_nodes(program: Program) -> set[int]:
    """Floats made of indices that end up rounded or compared, as in `(i / 3).long()`: there the last bit counts."""
    feeding: set[int] = set()
    for n, node in reversed(list(enumerate(program.nodes))):
        if n in feeding or node.kind != FLOAT or node.op in _STEPWISE:
            feeding.update(node.args)
    return {n for n in feeding if program.sources[n].isdisjoint(program.signature.reals)}


def _only_adds(program: Program) -> bool:
    """Whether the result is the score, plus or minus terms that do not depend on it."""
    node = program.nodes[-1]
    while node.op in ("add", "sub"):
        with_score = [arg for arg in node.args if "score" in program.sources[arg]]
        if len(with_score) != 1 or (node.op == "sub" and with_score[0] != node.args[0]):
            return False
        node = program.nodes[with_score[0]]
    return (node.op, node.detail) == ("input", "score")


def _goes_by_distance(nodes: Sequence[Node]) -> bool:
    """Whether all that is done with `i` and `j` is to take one from the other."""
    ends = {n for n, node in enumerate(nodes) if node.op == "input" and node.detail in ("i", "j")}
    users = [node for node in nodes if ends.intersection(node.args)]
    return len(ends) == 2 and all(node.op == "sub" and set(node.args) == ends for node in users)


def _literal(value: float) -> str:
    return f"{value!r}f" if math.isfinite(value) else "infinity()" if value > 0 else "-infinity()"


def _method(head: str, body: Iterable[str]) -> list[str]:
    return [f"__device__ {head} {{", *(f"  {line}" for line in body), "}"]
