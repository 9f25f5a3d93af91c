"""The fuzzer's cases: every kind of pattern with every kind of option, from a seed."""

import random

import torch
from closures import choose_mixture, random_mixture, serves, with_words
from expressions import random_function
from problems import F16, F32, VARIANTS, Variant, make_counts, make_problem, random_problem
from unchecked_samples import Sample

from csr_attention import Pattern, patterns

EXPRESSIONS_ON_A_GPU = 6
"""Each compiles kernels of its own."""


def check_case(seed, target):
    """Raises, with a note of the problem, unless the target agrees with float64."""
    family = FAMILIES[seed % len(FAMILIES)]
    torch.manual_seed(seed)
    problem, description, mask = family(seed, target)
    try:
        target.check_repeated(problem, few_elements=True)
        if mask is not None:  # only now, so that the engine met the pattern as it was built
            assert torch.equal(problem.arguments["offset"].to_dense().cpu(), mask), "the builder lists other cells"
    except Exception as error:
        error.args = (f"{family.__name__} {description}: {error}",)
        raise


def soak_step(target, step):
    """A step with new lengths, a new pattern and, every other time, a new closure."""
    rng, device = random.Random(step), target.device
    rows, degree = rng.randrange(1, 600), rng.randrange(1, 40)
    keys, row = rows + degree * 7, torch.arange(rows + 1, device=device)
    columns = row[:-1, None] + torch.arange(degree, device=device) * (1 + step % 7)
    edge_index = torch.stack([columns, row[:-1, None].expand_as(columns)]).flatten(1)
    indices = rng.choice([
        lambda: (row * degree, columns.flatten()),
        lambda: (Pattern.from_edge_index(edge_index, rows, keys),),
        lambda: (patterns.top_k(columns, keys, check=False),),
        lambda: (patterns.blocks(columns[::16] // 8, (16, 8), num_queries=rows, num_keys=keys, check=False),),
        lambda: (patterns.window(rows, degree, num_keys=keys, query_start=0, device=device),),
    ])()  # fmt: skip
    like = {"dtype": target.dtype, "device": device, "requires_grad": True}
    query, key, learnt = (torch.randn(shape, **like) for shape in ((1, 2, rows, 32), (1, 2, keys, 32), (2, degree)))
    cap = rng.uniform(1, 50)
    function = (lambda s, b, h, i, j: cap * torch.tanh(s / cap) + learnt[h, (j - i) % degree]) if step % 2 else None
    target.attend(query, key, key, *indices, score_mod=function).sum().backward()


def entries(seed, target):
    return *random_problem(seed, target), None


def mixture(seed, target):
    return *random_mixture(seed, target), None


def table(seed, target):
    """`top_k`, `blocks` or `ranges`: checked, or unchecked and with wild numbers."""
    rng = random.Random(seed)
    builder, is_checked = rng.choice(["top_k", "blocks", "ranges"]), rng.random() < 0.3
    variant, words = _options(rng, target)
    rows, keys = (_size(rng, variant) for _ in range(2))
    block = [1, 1] if builder == "top_k" else [rng.choice([1, 3, 16, 64, 128]) for _ in range(2)]
    sample = Sample(builder, (rng.choice([1, 2]), rng.choice([1, 2])), rows, keys, rng.choice([1, 2, 7, 20]), *block)
    indices = sample.table(target.device, hostile=not is_checked)
    if is_checked and builder == "ranges":
        indices = indices.clamp(min=0)
    pattern, mask = sample.build(indices, check=is_checked), sample.mask(indices)
    return _on(pattern, mask, variant, words, rng), f"{sample} check={is_checked} {variant} {words}", mask


def compact(seed, target):
    """The builders of sequences, whose patterns are runs."""
    rng = random.Random(seed)
    variant, words = _options(rng, target)
    n, device = _size(rng, variant), target.device
    left, right, cuts = rng.randrange(n), rng.choice([0, rng.randrange(n)]), sorted(rng.choices(range(n + 1), k=3))
    lengths, i, j = torch.tensor([0, *cuts, n]).diff(), torch.arange(n)[:, None], torch.arange(n)
    band, document = (i - j <= left) & (j - i <= right), torch.repeat_interleave(lengths)
    window = patterns.window(n, left, right, device=device)
    name, pattern, mask = rng.choice([
        ("window", window, band),
        ("causal", patterns.causal(n, device=device), j <= i),
        ("documents", patterns.documents(lengths, device=device), document[i] == document[j]),
        ("union", window | patterns.documents(lengths, causal=True, device=device),
         band | (document[i] == document[j]) & (j <= i)),
    ])  # fmt: skip
    description = f"{name} {n} {left} {right} {lengths.tolist()} {variant} {words}"
    return _on(pattern, mask[None, None], variant, words, rng), description, mask[None, None]


def expression(seed, target):
    rng = random.Random(seed)
    name = rng.choice(["score_mod", "product_mod"] if serves(target, "gated") else ["score_mod"])
    counts = make_counts(rng.choice(["ragged", "band", "thin"]), rng.randint(1, 40), rng.randint(1, 40))
    variant = Variant(F16 if target.engine == "tile" else F32)
    problem = make_problem(variant, counts, target.device, batch=2, heads=4, kv_heads=rng.choice([1, 4]))
    number = seed if target.device == "cpu" else rng.randrange(EXPRESSIONS_ON_A_GPU)
    function, text = random_function(number, name, 4, problem.grad_lse)
    return problem.having(**{name: function}), f"{list(counts.shape)} {text}", None


FAMILIES = (entries, mixture, table, compact, entries, table, expression)


def _options(rng, target):
    if rng.random() < 0.5:
        return choose_mixture(rng, target)
    return rng.choice([variant for variant in VARIANTS if target.serves(variant)]), ""


def _size(rng, variant):
    if "edge" in variant.options:
        return rng.choice([1, 7, 31, 32, 33])
    return rng.choice([rng.randint(1, 9), rng.randint(10, 300), rng.choice([64, 128, 256]) + rng.choice([-1, 0, 1])])


def _on(pattern, mask, variant, words, rng):
    (b, h, _, _), spare = mask.shape, pattern.num_slots - int(mask.sum((2, 3)).max())
    heads = h * rng.choice([1, 2, 4])
    problem = make_problem(
        variant, mask.to(torch.int8), pattern.device, batch=rng.choice([b, 2]), heads=heads,
        kv_heads=rng.choice([1, h, heads]), spare=spare,
    )  # fmt: skip
    return with_words(problem.having(offset=pattern, columns=None), words)
