"""`torch.func`, forward-mode AD and batched gradients, each against the same transform of dense float64 attention."""

import pytest
import reference
import torch
from problems import EVERY_OPTION, F16, F32, F64, Target, Variant, make_counts, make_problem
from torch import func
from transforms import TRANSFORMS, several

from csr_attention import (
    Pattern,
    attention_weights,
    explain,
    merge_attention,
    patterns,
    sddmm,
    softmax,
    sparse_attention,
    spmm,
)
from csr_attention.engines.choice import ENGINES
from csr_attention.nn import SparseMultiheadAttention

TOLERANCES = {F64: 1e-10, F32: 1e-4, F16: 2e-2}
ON_EVERY_ENGINE = ["vmap", "backward of vmap", "hessian", "dual in backward", "batched grads", "vmap of backward"]
"""One for each way in which a transform meets an engine. The others run the same code as one of these."""


def assert_near(found, expected, dtype):
    size = float(expected.detach().abs().max())
    assert size > 0
    torch.testing.assert_close(found.double(), expected.double(), rtol=0, atol=TOLERANCES[dtype] * size)


def assert_transforms_alike(name, ours, dense, arguments):
    """Both functions of `arguments` become functions of two numbers, which move every differentiable argument."""
    moved = [each for each in reference.DIFFERENTIABLE if each in arguments]
    dtype, device = arguments["query"].dtype, arguments["query"].device
    directions = {each: torch.randn(2, *arguments[each].shape, dtype=F64, device=device) for each in moved}

    def along_directions(function, dtype):
        def f(x):
            torch.manual_seed(1)
            at = {each: (arguments[each] + x[0] * a + x[1] * b).to(dtype) for each, (a, b) in directions.items()}
            values = torch.cat([result.double().flatten() for result in function(**{**arguments, **at})])
            values = torch.where(values == -torch.inf, 0, values)
            return torch.stack([values.sin().mean(), values.square().mean()])

        return TRANSFORMS[name](f, torch.tensor([0.25, -0.5], dtype=F64, device=device))

    assert_near(along_directions(ours, dtype), along_directions(dense, F64), dtype)


def dense_attention(**arguments):
    return reference.attention(**arguments)[:2]


def small_problem(options, batch=2):
    """Its heads are grouped in one way for the keys and in another for the pattern, whose heads are padded."""
    counts = make_counts("repeats", 6, 7, batch, 3 if options else 1)
    heads = {"heads": 6, "kv_heads": 2} if options else {"heads": 2}
    return make_problem(Variant(F64, 3, 2, options), counts, "cpu", batch=2, **heads).arguments


@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("options", ["", EVERY_OPTION], ids=["plain", "options"])
def test_every_transform(name, options):
    arguments = small_problem(options, batch=1)
    if name == "vectorized forward":  # torch allows no random numbers there
        arguments.pop("dropout_p", None)
    assert_transforms_alike(name, Target("cpu", "staged").attend_with_lse, dense_attention, arguments)


@pytest.mark.parametrize("name", ON_EVERY_ENGINE)
def test_every_engine(target, name):
    arguments = target.problem(make_counts("ragged", 20, 30), "bias", heads=2).arguments
    assert_transforms_alike(name, target.attend_with_lse, dense_attention, arguments)


@pytest.mark.parametrize("name", ["vmap", "jacfwd", "hessian", "vectorized jacobian"])
def test_the_other_public_functions(device, name):
    def ours(query, key, value, offset, columns, key_padding_mask, attn_mask, **_):
        masks = key_padding_mask.float(), attn_mask
        weights = softmax(sddmm(query, key, pattern), pattern, *masks, scale=query.shape[3] ** -0.5)
        parts = [sparse_attention(query, key, value, pattern, None, keep, return_lse=True) for keep in halves]
        merged, _ = merge_attention(*zip(*parts))
        return spmm(weights, pattern, value), attention_weights(query, key, offset, columns, *masks), merged

    def dense(query, key, value, key_padding_mask, attn_mask, **_):
        out, _, weights = reference.attention(query, key, value, pattern, None, key_padding_mask, attn_mask)
        return out, weights, reference.attention(query, key, value, pattern)[0]

    counts = make_counts("ragged", 9, 8, 2)
    arguments = make_problem(Variant(F32, options="masks"), counts, device, heads=2, kv_heads=1).arguments
    pattern = Pattern(arguments["offset"], arguments["columns"], 8)
    halves = arguments["key_padding_mask"], ~arguments["key_padding_mask"]
    assert_transforms_alike(name, ours, dense, arguments)


@pytest.mark.parametrize("batch", [1, 2], ids=["shared", "per-element"])
@pytest.mark.parametrize("name", [*reference.DIFFERENTIABLE[:6], "key_padding_mask", "attn_mask", "query_start"])
def test_vmap_over_one_argument(name, batch):
    arguments = {**small_problem(EVERY_OPTION, batch), "dropout_p": 0.0}
    arguments["key_padding_mask"] = arguments["key_padding_mask"].double()
    examples = torch.stack([arguments[name], arguments[name].roll(1, -1)], dim=-1)
    found = func.vmap(lambda x: sparse_attention(**{**arguments, name: x}, return_lse=True), -1)(examples)
    expected = zip(*(dense_attention(**{**arguments, name: x}) for x in examples.unbind(-1)))
    torch.testing.assert_close(found, tuple(map(torch.stack, expected)))


def test_vmap_alone_runs_once_on_the_engine_that_was_asked_for(target, monkeypatch):
    def recording(call, **kwargs):
        batches.append(len(call.query))
        return run(call, **kwargs)

    query, *others = target.problem(make_counts("ragged", 20, 30), batch=2, heads=2).arguments.values()
    engine, batches = ENGINES[explain(query, *others, engine=target.engine).engine], []
    method = "forward" if engine.composite is None else "composite"
    run = getattr(engine, method)
    monkeypatch.setitem(vars(engine), method, recording)  # setattr would leave the bound method behind
    func.vmap(lambda query: target.attend(query, *others))(several(query))
    assert batches == [6]


def test_dropout_follows_the_randomness_of_vmap():
    query, *others = small_problem("", batch=1).values()

    def attend(randomness):
        dropped = func.vmap(lambda q: sparse_attention(q, *others, dropout_p=0.5), randomness=randomness)
        return dropped(query.expand(2, *query.shape))

    assert torch.equal(*attend("same")) and not torch.equal(*attend("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        attend("error")


def test_a_hidden_nan_stays_out_of_tangents():
    query, key, value, *csr = small_problem("", batch=1).values()
    keep = (torch.arange(7) != 3)[None]

    def tangent(filler):
        operands = tuple(t.index_fill(2, torch.tensor(3), filler) for t in (key, value))
        return func.jvp(lambda *kv: sparse_attention(query, *kv, *csr, keep), operands, operands)[1]

    torch.testing.assert_close(tangent(torch.nan), tangent(0.0))


@pytest.mark.parametrize("name", ["vmap", "hessian", "batched grads"])
@pytest.mark.parametrize("rows, keys", [(3, 4), (0, 4), (3, 0)])
def test_a_pattern_without_entries(name, rows, keys):
    pattern = Pattern(torch.zeros(rows + 1, dtype=torch.int32), torch.zeros(0, dtype=torch.int32), keys)

    def f(x):
        return x * sparse_attention(x.expand(1, 1, rows, 2), *[x.expand(1, 1, keys, 2)] * 2, pattern).sum()

    assert not TRANSFORMS[name](f, torch.ones(2)).any()


def test_a_module_gives_gradients_for_each_example(device):
    ours = SparseMultiheadAttention(8, 2, device=device, dtype=F64)
    dense = torch.nn.MultiheadAttention(8, 2, batch_first=True, device=device, dtype=F64)
    pattern, x = patterns.window(6, 2, 2, device=device), torch.randn(3, 1, 6, 8, dtype=F64, device=device)
    padding = torch.zeros(3, 1, 6, dtype=F64, device=device)
    padding[1, 0, 2] = padding[2, 0, 5] = -torch.inf

    def gradients(module, **options):
        def loss(parameters, x, padding):
            out, _ = func.functional_call(module, parameters, (x, x, x), {"key_padding_mask": padding, **options})
            return out.sin().sum()

        return func.vmap(func.grad(loss), (None, 0, 0))(dict(ours.named_parameters()), x, padding)

    mask = pattern.to_dense()[0, 0].double().log()
    torch.testing.assert_close(gradients(ours, pattern=pattern, need_weights=True), gradients(dense, attn_mask=mask))


def test_an_ensemble_of_modules():
    modules = [SparseMultiheadAttention(8, 2) for _ in range(3)]
    pattern, x = patterns.window(6, 2), torch.randn(2, 6, 8)
    parameters, _ = func.stack_module_state(modules)
    found = func.vmap(lambda own: func.functional_call(modules[0], own, x, {"pattern": pattern})[0])(parameters)
    torch.testing.assert_close(found, torch.stack([module(x, pattern=pattern)[0] for module in modules]))


@pytest.mark.parametrize(
    "build",
    [
        lambda table: (torch.arange(4) * 2, table.flatten()),
        lambda table: [Pattern(torch.arange(4) * 2, table.flatten(), 3)],
        lambda table: [Pattern.from_edge_index(table.T, 3)],
        lambda table: [patterns.top_k(table)],
        lambda table: [patterns.knn(table.float(), 2)],
        lambda table: [patterns.ranges(table[:, 0], table[:, 0] + 1)],
    ],
    ids=["raw", "Pattern", "from_edge_index", "top_k", "knn", "ranges"],
)
def test_a_pattern_that_varies_under_vmap_is_refused(build):
    x, tables = torch.randn(1, 1, 3, 2), torch.randint(3, (2, 3, 2))
    with pytest.raises(ValueError, match="all examples must share a pattern"):
        func.vmap(lambda table: sparse_attention(x, x, x, *build(table)))(tables)


@pytest.mark.parametrize("name", ["vmap of grad", "hessian"])
def test_a_pattern_built_inside_a_transform_outlasts_it(name):
    points, built = torch.randn(6, 2, dtype=F64), []

    def attend(attention, x, pattern):
        operand = (points * x)[None, None]
        return attention(operand, operand, operand, pattern)[0].sum((0, 1, 2))

    def building(x):
        built.append(patterns.knn(points * 2, 3) | patterns.documents(torch.tensor([2, 4]) * 1))
        return attend(Target("cpu", "auto").attend_with_lse, x, built[-1])

    x = torch.tensor([0.5, -1], dtype=F64)
    found = TRANSFORMS[name](building, x)
    for attention in (reference.attention, Target("cpu", "chunked").attend_with_lse):
        torch.testing.assert_close(found, TRANSFORMS[name](lambda x: attend(attention, x, built[0]), x))  # noqa: B023
