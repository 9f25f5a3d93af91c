"""What holds for every builder, conversion and operation: unseen, sized beforehand, and safe at any length."""

import copy
import warnings

import pytest
import torch
from observer import Recorder
from pattern_samples import messy
from torch.nn.attention.flex_attention import and_masks, create_block_mask
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from csr_attention import Pattern, patterns, sparse_attention
from csr_attention.pattern import limits, scans

MASK = torch.ones(2, 2, 12, 12).triu(-3) > 0
TABLE = torch.arange(36).view(12, 3) % 14 - 2
EDGES = torch.arange(40).view(2, 20) * 7 % 12
POINTS = torch.arange(12.0)[:, None].sin()
MATRICES = [MASK[0, 0].float().to_sparse(), MASK[0, 0].float().to_sparse_bsr(2)]
BLOCK_MASK = create_block_mask(lambda b, h, i, j: j <= i, None, None, 12, 12, device="cpu", BLOCK_SIZE=4)
INDICES = torch.arange(13), torch.arange(12)


def parts():
    return [Pattern.from_edge_index(EDGES, 12), patterns.top_k(TABLE), patterns.window(12, 5)]


BUILDERS = {
    "axial": lambda: patterns.axial((3, 4)),
    "bigbird": lambda: patterns.bigbird(12, 2, heads=2),
    "block_diagonal": lambda: patterns.block_diagonal(parts()),
    "blocks": lambda: patterns.blocks([[0, 2], [1, -1], [2, 2]], 4),
    "causal": lambda: patterns.causal(12, query_start=[0, 1]),
    "documents": lambda: patterns.documents([1] * 7 + [5]),
    "from_rule": lambda: patterns.from_rule(lambda b, h, i, j: i >= j, 12),
    "full": lambda: patterns.full(12),
    "global_tokens": lambda: patterns.global_tokens(12, [0, 1, 7]),
    "knn": lambda: patterns.knn(POINTS, 3),
    "longformer": lambda: patterns.longformer(12, 2, dilation=2),
    "neighborhood": lambda: patterns.neighborhood((2, 6), (2, 4)),
    "random": lambda: patterns.random(12, 3),
    "ranges": lambda: patterns.ranges([[0, 7], [2, 3]], [[4, 12], [9, 3]], height=6),
    "stack_batch": lambda: patterns.stack_batch(parts()),
    "stack_heads": lambda: patterns.stack_heads(parts()[:2]),
    "strided": lambda: patterns.strided(12, 3),
    "top_k": lambda: patterns.top_k(TABLE),
    "window": lambda: patterns.window(12, 5),
    "Pattern": lambda: Pattern(*INDICES),
    "from_block_layout": lambda: Pattern.from_block_layout(MASK, 3),
    "from_block_mask": lambda: Pattern.from_block_mask(BLOCK_MASK),
    "from_dense": lambda: Pattern.from_dense(MASK),
    "from_edge_index": lambda: Pattern.from_edge_index(EDGES, 12),
    "from_coo": lambda: Pattern.from_sparse(MATRICES[0], drop_zeros=True),
    "from_bsr": lambda: Pattern.from_sparse(MATRICES[1]),
}


def use_in_every_way(build, path):
    p = build()
    square = p if p.shape[2] == p.shape[3] else patterns.causal(12)
    p.save(path)
    results = [p | p, p & p, p - p, p[2:], p[[3, 1]], p.transpose(), p.without_repeats(), p.to("cpu")]
    results += [
        square.with_self_loops(),
        square.without_self_loops(),
        Pattern.load(path),
        copy.copy(p),
    ]
    tensors = [p.rows, p.listed, p.to_dense(), p.to_block_layout(5), p[0, 0, :].to_edge_index(), p.transpose().order]
    return tensors + [t for r in results for t in (r.offset, r.columns)], [repr(p), p.picture(size=4), p.equal(p)]


class ShortScans(TorchFunctionMode):
    """Fails on the operations that a GPU gets wrong past `scans.LONGEST` elements."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name = getattr(func, "__name__", "")
        if (
            name.startswith("cum")
            or name == "isin"
            or "return_inverse" in [k for k, v in (kwargs or {}).items() if v is True]
        ):
            assert args[0].numel() <= scans.LONGEST or args[0].numel() > args[0].shape[-1], name
        if name == "repeat_interleave":
            counts = args[1] if len(args) > 1 else args[0]
            assert not torch.is_tensor(counts) or counts.numel() <= scans.LONGEST
        return func(*args, **kwargs or {})


def test_every_builder_is_tried():
    assert set(patterns.__all__) <= set(BUILDERS)


@pytest.mark.parametrize("name", BUILDERS)
def test_modes_see_nothing_and_no_scan_is_long(name, tmp_path, monkeypatch):
    with Recorder() as recorder:
        tensors, facts = use_in_every_way(BUILDERS[name], tmp_path / "pattern")
    assert recorder.seen == []
    monkeypatch.setattr(scans, "LONGEST", 7)
    with ShortScans():
        found = use_in_every_way(BUILDERS[name], tmp_path / "pattern")
    torch.testing.assert_close(found[0], tensors)
    assert found[1] == facts


def test_operations_on_values_stay_visible_and_repeat():
    pattern, dense, values = patterns.top_k(TABLE), torch.rand(12, 12), torch.rand(36)
    for use in (pattern.align, pattern.unalign, pattern.to_sparse, lambda _: pattern.gather(dense)):
        with Recorder() as first:
            use(values)
        with Recorder() as second:
            use(values)
        assert first.seen == second.seen
        assert {torch.ops.aten.index.Tensor, torch.ops.aten.index_select.default} & set(first.seen)


def test_a_builder_inside_selective_checkpointing():
    def layer(x):
        out = sparse_attention(x, x, x, patterns.longformer(12, 2) | patterns.top_k(TABLE))
        return out / out.detach().abs().max()

    x, aten = torch.randn(1, 1, 12, 4, requires_grad=True), torch.ops.aten
    saved = [aten.max.default, aten.arange.default, aten.full.default, aten.sort.default, aten.clamp.default]
    out = checkpoint(layer, x, use_reentrant=False, context_fn=lambda: create_selective_checkpoint_contexts(saved))
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (out, layer(x))))


@pytest.mark.parametrize("shape", [(0,), (23,), (3, 0), (0, 3), (2, 3, 5)])
def test_scans(device, monkeypatch, shape):
    monkeypatch.setattr(scans, "LONGEST", 4)
    values = torch.randint(4, shape, device=device)
    assert torch.equal(scans.prefix_sums(values), torch.nn.functional.pad(values.cumsum(-1), (1, 0)))
    assert torch.equal(scans.repeated(values.flatten(), int(values.sum())), torch.repeat_interleave(values.flatten()))
    torch.testing.assert_close(scans.distinct(values), values.unique(return_inverse=True))


@pytest.mark.gpu
def test_a_builder_above_two_to_the_thirty_entries():
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free GPU memory")
    n, width = (1 << 20) + (1 << 12), 1 << 10
    columns = patterns.window(n, width - 1, query_start=width - 1, device="cuda").columns.view(n, width)
    assert torch.equal(columns[:, 0], torch.arange(n, dtype=torch.int32, device="cuda"))
    assert torch.equal(columns[:, -1], columns[:, 0] + (width - 1))
    del columns
    torch.cuda.empty_cache()


class Largest(TorchFunctionMode):
    """Fails on any tensor that takes more than a few megabytes."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        assert not torch.is_tensor(result) or result.is_sparse or result.untyped_storage().nbytes() < 1 << 23
        return result


ONE = torch.ones(1, 1, dtype=torch.bool)
WIDE = lambda: Pattern(torch.tensor([0, 1]), torch.tensor([0]), 10**9)  # noqa: E731


@pytest.mark.parametrize(
    "build",
    [
        lambda: patterns.random(10**9, 8),
        lambda: patterns.random(10**8, 8),
        lambda: patterns.random(1000, 8, batch=10**5, heads=10**5),
        lambda: patterns.axial((10**4, 10**4)),
        lambda: patterns.strided(10**7, 2),
        lambda: patterns.causal(10**9),
        lambda: patterns.window(10**7, 1000, dilation=2),
        lambda: patterns.bigbird(10**8, 2, random=64),
        lambda: patterns.documents([10**9, 10**9]),
        lambda: patterns.global_tokens(10**9, 2),
        lambda: patterns.neighborhood((10**4, 10**4), 7, dilation=2),
        lambda: patterns.from_rule(lambda b, h, i, j: i == j, 10**5, batch=10**5),
        lambda: patterns.knn(torch.zeros(1, 3).expand(10**9, 3), 8),
        lambda: patterns.top_k(torch.zeros(1, 1, dtype=torch.int16).expand(10**6, 10**4)),
        lambda: patterns.block_diagonal([patterns.strided(1400, 2)] * 3000),
        lambda: patterns.stack_heads([patterns.random(1000, 1, batch=100)] + [patterns.strided(1000, 2)] * 50),
        lambda: patterns.random(200, 1, batch=2000) | patterns.random(200, 1, heads=2000),
        lambda: patterns.strided(2000, 4)[torch.zeros(1, dtype=torch.int64).expand(10**9)],
        lambda: Pattern.from_dense(ONE.expand(10**5, 10**5)),
        lambda: Pattern.from_edge_index([[0], [0]], 10**9),
        lambda: Pattern.from_sparse(torch.sparse_coo_tensor([[0], [0]], [1.0], (10**9, 10**9))),
        lambda: Pattern.from_block_layout(Pattern(torch.tensor([0, 2]), torch.tensor([1, 0]), 2), (10, 5 * 10**8)),
        lambda: WIDE().transpose(),
        lambda: WIDE()[[0] * 10].to_dense(),
        lambda: WIDE()[[0] * 10].to_block_layout(1),
    ],
)
def test_what_cannot_fit_is_refused_before_it_is_allocated(build, monkeypatch):
    monkeypatch.setattr(limits, "memory_limit", lambda: 4e9)
    with Largest(), pytest.raises(ValueError, match="limit is (2,000,000,000|3,815 MiB)"):
        build()


def test_an_allocation_that_fails_all_the_same_states_the_limit(monkeypatch):
    monkeypatch.setattr(torch, "searchsorted", lambda *args: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(ValueError, match="without_repeats needs more memory.*limit is"):
        messy(1, 1, 3, 3).without_repeats()


ONE_DOCUMENT, TWO_DOCUMENTS = torch.zeros(1, 2), torch.zeros(2, 2)


@pytest.mark.parametrize(
    ("rule", "options", "names"),
    [
        (lambda b, h, i, j: j == h, {}, ["heads="]),
        (lambda b, h, i, j: j == h, {"heads": 1}, []),
        (lambda b, h, i, j: (h < 100) | (j < b), {}, ["batch=", "heads="]),
        (lambda b, h, i, j: j < b, {"query_start": [0, 0]}, []),
        (lambda b, h, i, j: TWO_DOCUMENTS[b][i] == TWO_DOCUMENTS[b, j], {"heads": 2}, ["batch="]),
        (lambda b, h, i, j: ONE_DOCUMENT[b][i] == ONE_DOCUMENT[b, j], {}, []),
        (and_masks(lambda b, h, i, j: j <= i, lambda b, h, i, j: torch.ones_like(h) > 0), {}, []),
        (and_masks(lambda b, h, i, j: j <= i, lambda b, h, i, j: j <= h), {}, ["heads="]),
    ],
)
def test_a_rule_that_depends_on_a_size_that_was_not_given(rule, options, names):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patterns.from_rule(rule, 2, **options)
    assert [(str(w.message).split()[-1], w.filename) for w in caught] == [(name, __file__) for name in names]


def test_a_block_mask_whose_rule_depends_on_the_head():
    mask = create_block_mask(lambda b, h, i, j: j <= i + h, None, None, 8, 8, device="cpu", BLOCK_SIZE=4)
    with pytest.warns(UserWarning, match="H="):
        Pattern.from_block_mask(mask)
