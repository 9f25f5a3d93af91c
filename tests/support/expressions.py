"""Seeded random functions. Jumps depend only on the indices, so that rounding cannot move a value across one."""

import random

import torch
from reference import Closure
from torch.nn import functional

# The placeholders are a float, an integer, a truth value, and a Python number.
GRAMMAR = {
    "F": [
        "(F + F)", "(F - F)", "(F * F.tanh())", "(F / (1 + F ** 2))", "(N * F)", "(N - F)", "(-F)", "(F / 3)",
        "torch.tanh(F)", "torch.sigmoid(F)", "torch.exp(F.clamp(-2, 1))", "torch.log(1 + F.square())", "abs(F + N)",
        "torch.sqrt(2 + torch.sin(F))", "F.cos()", "torch.erf(F)", "(2 ** F.tanh())", "torch.atan(F)", "(F + N).relu()",
        "functional.silu(F)", "functional.gelu(F)", "functional.softplus(F)", "functional.leaky_relu(F + N, 0.2)",
        "functional.elu(F)", "functional.logsigmoid(F)", "torch.maximum(F, F + N)", "torch.minimum(F + N, F)",
        "torch.where(B, F, F)", "torch.where(B, F, N)", "F.masked_fill(B, N)", "(F * B)", "(F + I % 7 / 4)",
        "(F + line[I])", "(F * table[h, I])", "(F + table[I % 3, I])", "(F * gain)", "(F + F.detach())",
    ],
    "I": [
        "(I + I)", "(I - I)", "(I * 3)", "(5 - I)", "(I // 3)", "(I % 5)", "(I % -4)", "(I // (1 + I.abs()))", "abs(I)",
        "I.clamp(-3, 9)", "torch.minimum(I, I)", "(I & 6)", "(I ^ I)", "(I >> 1)", "torch.where(B, I, I)", "B.long()",
        "places[I]", "torch.div(I, 4, rounding_mode='trunc')", "torch.fmod(I, 3)",
    ],
    "B": ["(I < I)", "(I >= I)", "(I % 2 == 0)", "(I != 4)", "(B & B)", "(B | B)", "(~B)"],
}  # fmt: skip
ARGUMENTS = {"score_mod": (["s"], [*"bhij"]), "product_mod": ([*"qke"], [*"hd"])}


def random_function(seed, name, heads, like, depth=3):
    """A `Closure` for the option `name`, and its text. Its tensors have the dtype and device of `like`."""
    rng, (reals, indices) = random.Random(seed), ARGUMENTS[name]
    leaves = {"F": reals, "I": indices, "B": [f"({a} > {b})" for a, b in zip(indices, indices[1:])]}

    def grow(kind, depth):
        if kind == "N":
            return f"{rng.uniform(-1.5, 1.5):.3f}"
        if depth == 0:
            return rng.choice(leaves[kind])
        form = rng.choice(GRAMMAR[kind])
        return "".join(grow(c, rng.choice([depth - 1, depth - 1, 0])) if c in "FIBN" else c for c in form)

    body = grow("F", depth) if name == "score_mod" else f"q * k / 2 + {grow('F', depth)} / 2"
    text = f"lambda {', '.join([*reals, *indices])}, line, table, gain, places: {body}"
    tensors = [torch.randn(shape).to(like) for shape in ((11,), (heads, 6), ())]
    places = torch.randint(-4, 12, (9,)).to(like.device)
    return Closure(eval(text, {"torch": torch, "functional": functional}), *tensors, places), text
