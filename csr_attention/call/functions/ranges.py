"""How large a program's integers can get, so that kernels use 32 bits wherever those give the same result."""

from collections.abc import Sequence
from typing import NamedTuple

from .operations import BOOL
from .program import Node

INT_MAX, ENDLESS = 2**31 - 1, 2**63


class Range(NamedTuple):
    most: int  # in magnitude
    is_signed: bool  # whether it may be negative


ANY = Range(ENDLESS, True)


def range_of(node: Node, operands: Sequence[Range]) -> Range:
    """Of a node that is not a leaf. A float's is `ANY`."""
    if node.kind == BOOL:
        return Range(1, False)
    operands = operands[node.op == "where" :]
    first, last = operands[0], operands[-1]
    widest, is_signed = max(first.most, last.most), first.is_signed or last.is_signed
    match node.op:
        case "add":
            found = Range(first.most + last.most, is_signed)
        case "sub":
            found = Range(first.most + last.most if is_signed else widest, True)
        case "mul":
            found = Range(first.most * last.most, is_signed)
        case "neg":
            found = Range(first.most, True)
        case "abs" | "relu":
            found = Range(first.most, False)
        case "maximum" | "clamp_min":
            found = Range(widest, first.is_signed and last.is_signed)
        case "minimum" | "clamp_max" | "where" | "detach" | "sign" | "int":
            found = Range(widest, is_signed)
        case "floor_divide" | "trunc_divide" | "fmod" | "right_shift":
            found = Range(first.most, is_signed)
        case "remainder":
            found = last
        case "and" | "or" | "xor" | "not":
            found = Range(1 << widest.bit_length(), is_signed or node.op == "not")
        case "left_shift":
            found = Range(first.most << min(last.most, 64), first.is_signed)
        case _:
            found = ANY
    return found if found.most < ENDLESS else ANY
