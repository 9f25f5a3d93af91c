"""`compat.flex` against dense attention in float64, and its masks against torch's."""

import inspect
import types

import pytest
import torch
import torch.nn.attention.flex_attention as theirs
from observer import operations
from torch.testing import assert_close

from csr_attention import Pattern, patterns
from csr_attention.compat import flex
from csr_attention.compat.flex import and_masks, create_block_mask, flex_attention

B, H, M, N, D = 2, 4, 70, 90, 16
makers = pytest.mark.parametrize("make", [create_block_mask, theirs.create_block_mask], ids=["ours", "torch"])


def causal(b, h, i, j):
    return j <= i + 20


def rules(device):
    documents = torch.randint(9, (B, N), device=device).sort().values // 4
    return {
        "causal": causal,
        "documents": and_masks(causal, lambda b, h, i, j: documents[b, i] == documents[b, j]),
        "dilated by head": lambda b, h, i, j: (i - j) % (h + 1) == 0,
        "empty rows": lambda b, h, i, j: (i > 40) & (j < 33),
    }


def operands(device, kv_heads=H):
    shapes = (B, H, M, D), (B, kv_heads, N, D), (B, kv_heads, N, D)
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def dense(query, key, value, keep=None, score_mod=None, scale=D**-0.5):
    """The output, the log-sum-exp and the greatest scores."""
    key, value = (t.double().repeat_interleave(H // t.shape[1], 1) for t in (key, value))
    scores = query.double() @ key.mT * scale
    places = torch.meshgrid(*(torch.arange(size, device=query.device) for size in scores.shape), indexing="ij")
    scores = score_mod(scores, *places) if score_mod else scores
    keep = theirs.create_mask(keep or theirs.noop_mask, B, H, M, N, query.device)
    hidden = scores.masked_fill(~keep, -torch.inf)
    weights = hidden.where(keep.any(3, keepdim=True), 0).softmax(3) * keep
    return weights @ value, hidden.logsumexp(3), hidden.amax(3)


def close(found, expected):
    assert_close(found, expected, atol=2e-5, rtol=1e-4, check_dtype=False)


@pytest.fixture
def conversions(monkeypatch):
    calls, convert = [], Pattern.from_block_mask
    monkeypatch.setattr(Pattern, "from_block_mask", lambda mask: calls.append(None) or convert(mask))
    return calls


@pytest.mark.parametrize("name", flex.__all__)
def test_the_arguments_are_torchs(name):
    pairs = zip(*(inspect.signature(getattr(module, name)).parameters for module in (flex, theirs)))
    assert all(ours == original for ours, original in pairs)


@pytest.mark.parametrize("name", rules("cpu"))
@pytest.mark.parametrize("block", [16, (32, 10)])
def test_a_mask_has_torchs_blocks(device, name, block):
    rule = rules(device)[name]
    found, expected = (make(rule, B, H, M, N, device, block) for make in (create_block_mask, theirs.create_block_mask))
    assert type(found) is theirs.BlockMask
    for ours, original in zip(found.as_tuple(), expected.as_tuple(), strict=True):
        assert (
            torch.equal(ours, original) and ours.dtype == original.dtype if torch.is_tensor(ours) else ours == original
        )


@makers
@pytest.mark.parametrize("name", rules("cpu"))
def test_a_step_with_a_learnt_score_function(device, name, make):
    rule, qkv = rules(device)[name], operands(device, kv_heads=2)
    table = torch.randn(H, M + N, device=device, requires_grad=True)

    def score_mod(score, b, h, i, j):
        return 5 * torch.tanh(score / 5) + table[h, j - i + M]

    out = flex_attention(*qkv, score_mod, make(rule, B, H, M, N, device, 16), 0.3, enable_gqa=True)
    exact = dense(*qkv, rule, score_mod, 0.3)[0]
    close(*[(each, torch.autograd.grad(each.sin().sum(), [*qkv, table])) for each in (out, exact)])


def test_no_mask_and_a_pattern(device):
    qkv = operands(device)
    close(flex_attention(*qkv, kernel_options={"BLOCK_M": 16}), dense(*qkv)[0])
    pattern = patterns.causal(M, query_start=20, device=device)
    close(flex_attention(*qkv, block_mask=pattern), dense(*qkv, causal)[0])


def test_auxiliary_results(device):
    rule, qkv = rules(device)["empty rows"], operands(device)
    mask, (out, lse, peaks) = create_block_mask(rule, None, None, M, N, device), dense(*qkv, rule)
    close(flex_attention(*qkv, block_mask=mask, return_lse=True), (out, lse))
    if hasattr(theirs, "AuxRequest"):
        found = flex_attention(*qkv, block_mask=mask, return_aux=flex.AuxRequest(lse=True, max_scores=True))
        close(found, (out, (lse, peaks)))
        assert flex_attention(*qkv, block_mask=mask, return_aux=flex.AuxRequest())[1] == (None, None)


@makers
def test_heads_that_share_their_blocks_are_asked_one_by_one(device, make):
    rule, qkv = lambda b, h, i, j: (i + j + b + h) % 3 == 0, operands(device)
    close(flex_attention(*qkv, block_mask=make(rule, None, None, M, N, device)), dense(*qkv, rule)[0])


@makers
@pytest.mark.parametrize("inference", [False, True])
def test_a_mask_is_converted_again_only_when_it_changes(device, make, inference, conversions):
    """One block covers everything, so that the rule alone decides."""

    def rule(b, h, i, j):
        return (i - j < state.reach) & (state.labels[i] == state.labels[j]) & (j >= state.starts[0])

    changes = [
        lambda: state.labels.copy_(state.labels.flip(0)),
        lambda: setattr(state, "labels", state.labels.roll(3)),
        lambda: setattr(state, "reach", 30),
        lambda: state.starts.add_(2),
        lambda: setattr(mask, "mask_mod", causal),
    ]
    with torch.inference_mode(inference):
        labels, starts = torch.randint(3, (N,), device=device), torch.tensor([1], device=device)
        state, qkv = types.SimpleNamespace(reach=9, labels=labels, starts=starts), operands(device)
        mask = make(rule, None, None, M, N, device)
        for count, change in enumerate([lambda: None, *changes], make is not create_block_mask):
            change()
            for _ in range(2):
                close(flex_attention(*qkv, block_mask=mask), dense(*qkv, mask.mask_mod)[0])
            assert len(conversions) == count
        mask.kv_num_blocks.zero_()
        assert not flex_attention(*qkv, block_mask=mask).any()


def test_a_rule_that_needs_real_results_is_followed_too(conversions):
    limits, qkv = torch.randint(N, (M, 3)), operands("cpu")

    def rule(b, h, i, j):
        greatest, _ = limits[i].max(0)
        return j <= greatest

    mask = create_block_mask(rule, None, None, M, N, "cpu")
    for count in range(2):
        close(flex_attention(*qkv, block_mask=mask), dense(*qkv, rule)[0])
        assert len(conversions) == count
        limits.numpy()[:] //= 2


def test_dispatch_modes_see_nothing_of_the_conversion():
    qkv, mask = operands("cpu"), theirs.create_block_mask(causal, None, None, M, N, "cpu")
    first, second = (operations(lambda: flex_attention(*qkv, block_mask=mask)) for _ in range(2))
    assert first == second


def test_both_functions_may_be_compiled(device):
    torch.compiler.reset()
    make, attend = (torch.compile(function, backend="aot_eager") for function in (create_block_mask, flex_attention))
    qkv, slopes = operands(device), torch.rand(H, device=device)

    def alibi(score, b, h, i, j):
        return score + slopes[h] * (j - i)

    for rule in (causal, rules(device)["empty rows"]):
        close(attend(*qkv, alibi, make(rule, None, None, M, N, device)), dense(*qkv, rule, alibi)[0])


@pytest.mark.filterwarnings("error:.*score_mod")
@pytest.mark.parametrize("name", [*rules("cpu"), "no mask"])
def test_a_whole_graph(device, name):
    torch.compiler.reset()
    rule, qkv = rules(device).get(name), operands(device)
    slopes = torch.rand(H, device=device, requires_grad=True)

    def alibi(score, b, h, i, j):
        return score + slopes[h] * (j - i) / N

    mask = rule and create_block_mask(rule, B, H, M, N, device, (32, 16))
    out = torch.compile(flex_attention, fullgraph=True, backend="aot_eager")(*qkv, alibi, mask)
    exact = dense(*qkv, rule, alibi)[0]
    close(*[(each, torch.autograd.grad(each.sin().sum(), [*qkv, slopes])) for each in (out, exact)])


def test_a_whole_graph_may_make_its_mask_and_follows_what_that_captures():
    torch.compiler.reset()
    qkv, documents = operands("cpu"), torch.zeros(B, N, dtype=torch.long)

    def rule(b, h, i, j):
        return documents[b, i] == documents[b, j]

    @torch.compile(fullgraph=True, backend="aot_eager")
    def attend():
        return flex_attention(*qkv, block_mask=create_block_mask(rule, B, None, M, N, "cpu", 16))

    for _ in range(2):
        close(attend(), dense(*qkv, rule)[0])
        documents.copy_(torch.randint(3, (B, N)).sort().values)


def test_inductor_takes_a_mask_that_all_heads_share():
    torch.compiler.reset()
    qkv, mask = [t.detach() for t in operands("cpu")], create_block_mask(causal, None, None, M, N, "cpu", 16)
    close(torch.compile(flex_attention, fullgraph=True)(*qkv, block_mask=mask), dense(*qkv, causal)[0])


def test_in_a_whole_graph_full_blocks_do_not_ask_the_rule():
    torch.compiler.reset()
    counts, blocks = torch.ones(1, 1, 1, dtype=torch.int32), torch.tensor([[[[0, 1]]]], dtype=torch.int32)
    mask = theirs.BlockMask.from_kv_blocks(
        counts, blocks, counts, blocks.flip(3), (M, 45), lambda b, h, i, j: j % 2 == 0, (M, N)
    )
    qkv, attend = operands("cpu"), torch.compile(flex_attention, fullgraph=True, backend="aot_eager")
    close(attend(*qkv, block_mask=mask), dense(*qkv, lambda b, h, i, j: (j % 2 == 0) | (j >= 45))[0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"key": torch.zeros(B, 2, N, D)}, ValueError, "enable_gqa=True"),
        ({"query": torch.zeros(H, M, D)}, ValueError, "query"),
        ({"block_mask": torch.ones(M, N).bool()}, TypeError, "must be a BlockMask"),
        ({"block_mask": (None, None, M, N + 1)}, ValueError, "create the mask with those sizes"),
        ({"block_mask": (3, None, M, N)}, ValueError, "create the mask with those sizes"),
        ({"return_lse": True, "return_aux": ()}, ValueError, "either return_lse or return_aux"),
    ],
)
def test_bad_calls_are_explained(arguments, error, message):
    if isinstance(sizes := arguments.get("block_mask"), tuple):
        arguments = {"block_mask": create_block_mask(causal, *sizes, "cpu")}
    with pytest.raises(error, match=message):
        flex_attention(**dict(zip(("query", "key", "value"), operands("cpu"))) | arguments)
