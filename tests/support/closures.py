"""Functions, sinks and projections for the seeded problems, and the fuzzer's choice among them."""

import math
import random
from typing import NamedTuple

import pytest
import torch
from problems import BF16, F16, F32, F64, Variant, make_problem, random_problem
from reference import Closure
from torch.nn import functional

from csr_attention import EdgeProjection
from csr_attention.engines.choice import ENGINES

# Each takes the call's sizes, and something that draws a normal tensor. What it returns are the closure's arguments.
SCORE_MODS = {
    "softcap": lambda n, normal: (lambda s, b, h, i, j: 3 * torch.tanh(s / 3),),
    "alibi": lambda n, normal: (lambda s, b, h, i, j, slope: s - slope[h] * (j - i).abs() / 64, normal(n.heads).abs()),
    "relative": lambda n, normal: (lambda s, b, h, i, j, table: s + table[h, i - j], normal(n.heads, 37)),
    "hiding": lambda n, normal: (
        lambda s, b, h, i, j, gain: torch.where(
            (i + 2 * j + b) % 5 > 0, s * gain[b] + torch.log((i + 2 * j + b) % 5), -math.inf
        ),
        1 + normal(n.batch) / 4,
    ),
    "ends": lambda n, normal: (
        lambda s, b, h, i, j, rows, keys, heat: functional.silu(s * heat + rows[b, h, i]) + keys[j // 2, h],
        normal(n.batch, n.heads, n.rows), normal(n.keys // 2 + 1, n.heads), 1 + normal() / 4,
    ),
}  # fmt: skip
PRODUCT_MODS = {
    "gatv2": lambda n, normal: (lambda q, k, e, h, d, w: w[h, d] * functional.silu(q + k + e), normal(n.heads, n.dim)),
    "gated": lambda n, normal: (lambda q, k, e, h, d: q * k * torch.cos(e + d),),
}
NEW_WORDS = (*SCORE_MODS, *PRODUCT_MODS, "sinks", "projected_key", "projected_value", "shared_edges")


class Sizes(NamedTuple):
    batch: int
    heads: int
    rows: int
    keys: int
    dim: int


def with_words(problem, words, *, features=3):
    """Adds the options that some of `NEW_WORDS` stand for. "shared_edges" makes the value's term the key's."""
    arguments, words = dict(problem.arguments), words.split()
    query, key, value = (arguments[name] for name in ("query", "key", "value"))
    sizes = Sizes(max(len(query), len(key)), *query.shape[1:3], *key.shape[2:])
    slots = arguments["offset"].num_slots if arguments.get("columns") is None else arguments["columns"].shape[-1]

    def normal(*shape, dtype=torch.promote_types(query.dtype, F32)):  # noqa: B008
        return torch.randn(shape).to(query.device, dtype)

    for name, table in (("score_mod", SCORE_MODS), ("product_mod", PRODUCT_MODS)):
        for word in table.keys() & words:
            arguments[name] = Closure(*table[word](sizes, normal))
    if "sinks" in words:
        arguments["sink_logits"] = normal(sizes.heads)
    for word, name, dim in (
        ("projected_key", "edge_key", sizes.dim),
        ("projected_value", "edge_value", value.shape[3]),
    ):
        if word in words:  # the two differ in form
            shapes = [(slots, features), (sizes.heads * dim, features), (sizes.heads * dim,)]
            shapes = shapes if name == "edge_key" else [(sizes.batch, *shapes[0]), shapes[1]]
            arguments[name] = EdgeProjection(*(normal(*shape, dtype=query.dtype) * 0.6 for shape in shapes))
    if "shared_edges" in words:
        arguments["edge_value"] = arguments["edge_key"]
    return problem._replace(arguments=arguments)


def serves(target, words):
    """Whether the target's engine names the options that these words stand for."""
    names = {
        **dict.fromkeys(SCORE_MODS, "score_mod"),
        **dict.fromkeys(PRODUCT_MODS, "product_mod"),
        **{f"projected_{end}": f"edge_{end}_projection" for end in ("key", "value")},
        **{name: name for name in ("edge_key", "edge_value")},
        "sinks": "sink_logits",
    }
    return target.engine == "auto" or all(
        names[w] in ENGINES[target.engine].options for w in words.split() if w in names
    )


def problem_with(target, words, counts, *, dtype=None, dim=32, **kwargs):
    """Like `Target.problem`, for old and new words alike. The test is skipped if the target does not serve them."""
    variant = Variant(dtype or target.dtype, dim, dim, " ".join(w for w in words.split() if w not in NEW_WORDS))
    if not (target.serves(variant) and serves(target, words)):
        pytest.skip(f"{target.engine} does not take {words}")
    return with_words(make_problem(variant, counts, target.device, **kwargs), words)


MIXTURES = [
    (Variant(F16, 32, 32), "alibi"),
    (Variant(BF16, 64, 64, "masks bias dropout"), "hiding sinks"),
    (Variant(BF16, 128, 128), "relative"),
    (Variant(F16, 32, 32, "masks"), "ends sinks"),
    (Variant(F32, 32, 32, "masks bias dropout"), "softcap sinks"),
    (Variant(F32, 24, 40, "masks bias dropout edge_key edge_value"), "hiding gated"),
    (Variant(F32, 32, 32, "dropout edge_key"), "gatv2 shared_edges"),
    (Variant(BF16, 32, 32), "gatv2 projected_key"),
    (Variant(F32, 17, 17, "masks"), "relative projected_key shared_edges"),
    (Variant(F32, 24, 40, "bias dropout"), "projected_key projected_value sinks"),
    (Variant(F64, 5, 3, "masks bias dropout"), "ends gated sinks projected_key projected_value"),
]
"""Few, since the fused engines compile kernels for each."""


def choose_mixture(rng, target):
    """A variant and its words. The variant says "edge" if the problem must be small."""
    variant, words = rng.choice([(v, words) for v, words in MIXTURES if target.serves(v) and serves(target, words)])
    if any(word in PRODUCT_MODS or "projected" in word for word in words.split()):
        variant = variant._replace(options=f"{variant.options} edge")
    return variant, words


def random_mixture(seed, target):
    """As `random_problem`, with functions, sinks and projections too."""
    variant, words = choose_mixture(random.Random(~seed), target)
    problem, description = random_problem(seed, target, [variant])
    return with_words(problem, words), f"{words} {description}"
