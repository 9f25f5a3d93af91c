"""Seeded inputs for `sparse_attention`: patterns, memory layouts, options, and whole random problems."""

import math
import random
from typing import NamedTuple

import pytest
import torch
from reference import assert_agrees, differentiate

from csr_attention import sparse_attention

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


class Variant(NamedTuple):
    """What a fused engine compiles its kernels for. Each costs seconds, so tests share the few in `VARIANTS`."""

    dtype: torch.dtype
    dim: int = 32
    value_dim: int = 32
    options: str = ""  # words from: masks bias dropout edge_key edge_value

    def __str__(self):
        return "-".join([str(self.dtype)[6:], f"{self.dim}x{self.value_dim}", *self.options.split()])


SCORE_OPTIONS = "masks bias dropout"
EVERY_OPTION = "masks bias dropout edge_key edge_value"
VARIANTS = [
    *(Variant(t, d, d, options) for t in (F16, BF16) for d in (32, 64, 128) for options in ("", SCORE_OPTIONS)),
    *(Variant(t, options=options) for t in (F16, F32) for options in ("masks", "bias", "dropout")),
    *(Variant(F32, options=options) for options in ("", SCORE_OPTIONS, "edge_key", "edge_value", EVERY_OPTION)),
    *(Variant(F32, d, d) for d in (1, 17, 64, 192, 512)),
    Variant(F32, 24, 40, EVERY_OPTION),
    Variant(BF16, options=EVERY_OPTION),
    Variant(BF16, 72, 24),
    Variant(BF16, 256, 256),
    Variant(F16, 192, 128),
    Variant(F16, 17, 17),
    Variant(F16, 32, 128),
    Variant(F64),
    Variant(F64, 5, 3, EVERY_OPTION),
]


class Target(NamedTuple):
    """A device and an engine."""

    device: str
    engine: str

    @property
    def dtype(self):
        """The dtype for tests that are about something else."""
        return F16 if self.engine == "tile" else F32

    def serves(self, variant):
        if self.engine == "tile":
            return variant.dtype.itemsize == 2 and max(variant[1:3]) <= 256 and "edge" not in variant.options
        return self.engine != "gather" or variant.dtype != F64

    def attend(self, *args, **kwargs):
        return sparse_attention(*args, **kwargs, engine=self.engine)

    def attend_with_lse(self, *args, **kwargs):
        return self.attend(*args, **kwargs, return_lse=True)

    def attend_twice(self, *args, **kwargs):
        """The output of a repeated call, and the log-sum-exp of a first one."""
        out, lse = self.attend_with_lse(*args, **kwargs)
        return out if kwargs.get("dropout_p") else self.attend(*args, **kwargs), lse

    def problem(self, counts, options="", **kwargs):
        """A problem in this target's usual dtype."""
        return make_problem(Variant(self.dtype, options=options), counts, self.device, **kwargs)

    def run(self, problem, **kwargs):
        return differentiate(self.attend_with_lse, *problem, **kwargs)

    def check(self, problem, **kwargs):
        assert_agrees(self.attend_with_lse, *problem, **kwargs)

    def check_repeated(self, problem, **kwargs):
        assert_agrees(self.attend_twice, *problem, **kwargs)


TARGETS = [
    pytest.param(Target("cpu", "staged"), id="cpu-staged"),
    pytest.param(Target("cpu", "chunked"), id="cpu-chunked"),
    pytest.param(Target("cuda", "chunked"), id="cuda-chunked", marks=pytest.mark.gpu),
    pytest.param(Target("cuda", "staged"), id="cuda-staged", marks=pytest.mark.gpu),
    pytest.param(Target("cuda", "gather"), id="cuda-gather", marks=pytest.mark.gpu),
    pytest.param(Target("cuda", "tile"), id="cuda-tile", marks=[pytest.mark.gpu, pytest.mark.tiles]),
    pytest.param(Target("cuda", "auto"), id="cuda-auto", marks=pytest.mark.gpu),
]


# Patterns are `[M, N]` counts of how often each row lists each key. `i` is a column of row numbers, `j` a row of keys.


def _thin(i, j):
    return torch.rand(len(i), len(j)) * max(len(j), 12) < 6


def _band(i, j, width=100):
    return (i * len(j) // max(len(i), 1) - j).abs() <= width


def _ragged(i, j):
    return torch.rand(len(i), len(j)) < torch.rand(len(i), 1) ** 4 * (torch.rand(len(i), 1) < 0.7)


PATTERNS = {
    "thin": _thin,
    "band": lambda i, j: _band(i, j) & (torch.rand(len(i), len(j)) < 0.98),
    "full": lambda i, j: i + j >= 0,
    "causal": lambda i, j: j <= i,
    "ragged": _ragged,
    "hubs": lambda i, j: _thin(i, j) | (i % 1000 == 1) | (j % 1000 == 2),
    "global": lambda i, j: _band(i, j, 20) | (i < 70) | (j < 70),
    "dilated": lambda i, j: ((i - j) % 8 == 0) & _band(i, j, 400),
    "grid": lambda i, j: ((i // 40 - j // 40).abs() <= 3) & ((i % 40 - j % 40).abs() <= 3),
    "shuffled": lambda i, j: _band(i, j, 70)[torch.randperm(len(i))],
    "documents": lambda i, j: (i // 150 == j // 150) & (j <= i),
    "gaps": lambda i, j: _band(i, j) & (i // 130 % 2 == 1) & (j // 70 % 3 != 0),
    "diagonal": lambda i, j: i == j,
    "empty": lambda i, j: i + j < 0,
    "repeats": lambda i, j: _thin(i, j) * torch.randint(1, 4, (len(i), len(j))),
}


def make_counts(name, rows, keys, batch=1, heads=1):
    """`[batch, heads, rows, keys]`. Heads differ, and so do their numbers of entries."""
    i, j = torch.arange(rows)[:, None], torch.arange(keys)
    counts = torch.stack([PATTERNS[name](i, j).to(torch.int8).roll(3 * n, 1) for n in range(batch * heads)])
    for n in range(1, batch * heads):
        counts[n, : 2 * n] = 0
    return counts.unflatten(0, (batch, heads))


def to_csr(counts, *, shuffle=False, spare=0, padding=0, dtype=torch.int32):
    """`(offset, columns)`, with `padding` in the slots past each head's last entry, of which there are `spare` more."""
    offset = torch.nn.functional.pad(counts.sum(3).cumsum(2), (1, 0))
    columns = torch.full((*counts.shape[:2], int(offset.max()) + spare), padding)
    for head, slots in zip(counts.flatten(0, 1), columns.flatten(0, 1)):
        cells = head.nonzero().repeat_interleave(head[head > 0].long(), dim=0)
        if shuffle:
            cells = cells[torch.randperm(len(cells))]
            cells = cells[cells[:, 0].argsort(stable=True)]
        slots[: len(cells)] = cells[:, 1]
    return offset.to(dtype), columns.to(dtype)


LAYOUTS = ("contiguous", "node-major", "packed", "misaligned", "odd-rows", "every-second", "transposed")


def laid_out(tensor, layout):
    """The same values with other strides. The gaps hold NaN or ones, so that a stray read shows."""
    *outer, last = tensor.shape

    def blank(*shape):
        return tensor.new_full(shape, math.nan if tensor.is_floating_point() else 1)

    if layout == "misaligned":
        view = blank(tensor.numel() + 1)[1:].view(tensor.shape)
    elif layout == "odd-rows":
        view = blank(*outer, last + 1)[..., :last]
    elif layout == "every-second":
        view = blank(*outer, 2 * last)[..., ::2]
    elif layout == "transposed" and outer:
        view = blank(*outer[:-1], last, outer[-1]).mT
    elif layout in ("node-major", "packed") and len(outer) == 3:
        view = blank(outer[0], outer[2], 3 if layout == "packed" else 1, outer[1], last)[:, :, -1].transpose(1, 2)
    else:
        return tensor
    return view.copy_(tensor)


class Problem(NamedTuple):
    arguments: dict  # of `sparse_attention`
    grad_out: torch.Tensor
    grad_lse: torch.Tensor | None

    def having(self, **arguments):
        return self._replace(arguments={**self.arguments, **arguments})

    def laid_out(self, choose_layout):
        """With each tensor in the layout that `choose_layout()` names."""

        def move(x):
            return laid_out(x, choose_layout()) if isinstance(x, torch.Tensor) else x

        return Problem({name: move(x) for name, x in self.arguments.items()}, move(self.grad_out), move(self.grad_lse))


def make_problem(variant, counts, device, *, batch=None, heads=None, kv_heads=None, **csr_options):
    """Normal random inputs for a pattern, with every option of the variant at its full shape."""
    batch, heads = batch or counts.shape[0], heads or counts.shape[1]
    kv_heads, (rows, keys) = kv_heads or heads, counts.shape[2:]
    offset, columns = (t.to(device) for t in to_csr(counts, **csr_options))
    slots, options = columns.shape[2], variant.options.split()

    def normal(*shape):
        return torch.randn(batch, *shape).to(device, variant.dtype)

    arguments = {
        "query": normal(heads, rows, variant.dim),
        "key": normal(kv_heads, keys, variant.dim),
        "value": normal(kv_heads, keys, variant.value_dim),
        "offset": offset,
        "columns": columns,
    }
    if "masks" in options:
        arguments["key_padding_mask"] = (torch.rand(batch, keys) < 0.85).to(device)
        arguments["attn_mask"] = (torch.rand(batch, heads, rows, keys) < 0.85).to(device)
        arguments.update(is_causal=True, query_start=torch.arange(batch, device=device) * 7 + keys // 5)
    if "bias" in options:
        arguments["bias"] = normal(heads, slots)
    if "dropout" in options:
        arguments["dropout_p"] = 0.1
    if "edge_key" in options:
        arguments["edge_key"] = normal(heads, slots, variant.dim)
    if "edge_value" in options:
        arguments["edge_value"] = normal(heads, slots, variant.value_dim)
    return Problem(arguments, normal(heads, rows, variant.value_dim), normal(heads, rows).float())


def random_problem(seed, target, variants=VARIANTS):
    """A problem that `target` serves, and a line that describes it."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    variant = rng.choice([v for v in variants if target.serves(v)])
    name = rng.choice([name for name in PATTERNS if name != "repeats" or target.engine != "tile"])
    batch, heads = rng.choice([1, 1, 2, 3]), rng.choice([1, 2, 3, 4, 6, 8])
    kv_heads, pattern_heads = (rng.choice([n for n in range(1, heads + 1) if heads % n == 0]) for _ in range(2))
    cells = (20_000 if "edge" in variant.options else 600_000) // (batch * heads)
    rows, keys = _random_sizes(rng, cells)
    problem = make_problem(
        variant, make_counts(name, rows, keys, rng.choice([1, batch]), pattern_heads), target.device,
        batch=batch, heads=heads, kv_heads=kv_heads, shuffle=rng.random() < 0.5, spare=rng.choice([0, 0, 5]),
        padding=rng.choice([0, -1, 2**31 - 1]), dtype=rng.choice([torch.int32, torch.int64]),
    )  # fmt: skip
    _vary_options(problem.arguments, rng)
    layouts = rng.choice([["contiguous"], ["node-major"], LAYOUTS])
    problem = problem._replace(grad_lse=rng.choice([None, problem.grad_lse])).laid_out(lambda: rng.choice(layouts))
    shown = {k: list(x.shape) if isinstance(x, torch.Tensor) else x for k, x in problem.arguments.items()}
    return problem, f"{variant} {name} {'mixed layouts' if len(layouts) > 1 else layouts[0]} {shown}"


def _random_sizes(rng, cells):
    def size():
        edge = rng.choice([32, 64, 128, 256, 512, 1024, 2048]) + rng.choice([-1, 0, 1])
        return rng.choice([edge, edge, rng.randint(1, 9), rng.randint(10, 400), rng.randint(400, 3000)])

    while True:
        rows = size()
        keys = rng.choice([rows, size()])
        if rows * keys <= cells:
            return rows, keys


def _vary_options(arguments, rng):
    """Drops some of the masks, and gives options the other forms and broadcast shapes that they may take."""

    def narrowed(tensor, dims):
        return tensor[tuple(slice(1 if d in dims and rng.random() < 0.3 else None) for d in range(tensor.dim()))]

    if "attn_mask" in arguments:
        mask = narrowed(arguments["attn_mask"], range(4))
        arguments["attn_mask"] = rng.choice([mask, mask[0, 0], mask.to(torch.int8)])
        arguments["key_padding_mask"] = narrowed(arguments["key_padding_mask"], [0])
        arguments["query_start"] = rng.choice([arguments["query_start"], 0, -3, arguments["key"].shape[2] // 2])
        for names in rng.sample([["attn_mask"], ["key_padding_mask"], ["is_causal", "query_start"]], rng.randint(0, 2)):
            for name in names:
                del arguments[name]
    if "bias" in arguments:
        bias = narrowed(arguments["bias"], [0, 1])
        bias = bias.masked_fill((torch.rand(bias.shape) < rng.choice([0, 0.2])).to(bias.device), -math.inf)
        arguments["bias"] = rng.choice([bias, bias[0, 0], bias.float()])
    for name in ("edge_key", "edge_value"):
        if name in arguments:
            arguments[name] = narrowed(arguments[name], [0, 1])
    for name in rng.choice([(), (), (), ("key", "value")]):
        arguments[name] = arguments[name][:1]
    if rng.random() < 0.3:
        arguments["scale"] = rng.uniform(0.2, 2) * arguments["query"].shape[3] ** -0.5
