import copy

import pytest
import torch
from torch.testing import assert_close

from csr_attention import Pattern, patterns
from csr_attention.nn import SparseMultiheadAttention

WIDTH, HEADS = 64, 4


def pair(device, **options):
    """Our module, and torch's in float64 on the CPU, with the same parameters."""
    theirs = torch.nn.MultiheadAttention(WIDTH, HEADS, batch_first=True, **options)
    for name, parameter in theirs.named_parameters():
        if "bias" in name:
            torch.nn.init.normal_(parameter)
    ours = SparseMultiheadAttention(WIDTH, HEADS, device=device, **options)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs.double()


def random_mask(*shape):
    """Key 0 is always kept, because torch gives NaN for an empty row."""
    mask = torch.rand(shape) < 0.4
    mask[..., 0] = True
    return mask


def close(ours, theirs):
    assert_close(ours.double().cpu(), theirs, atol=3e-5, rtol=1e-4)


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"kdim": 24, "vdim": 40}])
def test_cross_attention_matches_torch(device, options):
    ours, theirs = pair(device, **options)
    inputs = [
        torch.randn(2, n, width, requires_grad=True) for n, width in ((9, WIDTH), (13, ours.kdim), (13, ours.vdim))
    ]
    mask = random_mask(2, HEADS, 9, 13)
    pattern = Pattern.from_dense(mask).to(device)
    out, weights = ours(*(x.to(device) for x in inputs), pattern, need_weights=True)
    expected, dense = theirs(*(x.double() for x in inputs), attn_mask=~mask.flatten(0, 1), average_attn_weights=False)
    close(out, expected)
    close(weights, pattern.to("cpu").gather(dense))

    grad = torch.randn_like(expected)
    found = torch.autograd.grad(out, [*inputs, *ours.parameters()], grad.to(out))
    for a, b in zip(found, torch.autograd.grad(expected, [*inputs, *theirs.parameters()], grad), strict=True):
        close(a, b.double())


def test_score_mod_matches_torch_with_an_additive_mask():
    (ours, theirs), x, slopes = pair("cpu"), torch.randn(1, 9, WIDTH), torch.rand(HEADS)
    distance = torch.arange(9) - torch.arange(9)[:, None]
    mask = torch.where(distance <= 0, slopes[:, None, None] * distance, -torch.inf).double()
    pattern = patterns.causal(9)
    out, weights = ours(x, pattern=pattern, score_mod=lambda s, b, h, i, j: s + slopes[h] * (j - i), need_weights=True)
    expected, dense = theirs(*[x.double()] * 3, attn_mask=mask, average_attn_weights=False)
    close(out, expected)
    close(weights, pattern.gather(dense))


def test_self_attention_with_every_mask_matches_torch(device):
    ours, theirs = pair(device)
    x, scores = torch.randn(3, 11, WIDTH), torch.randn(11, 11)
    listed, keys, pairs = random_mask(11, 11), random_mask(3, 11), random_mask(11, 11)
    pattern = Pattern.from_dense(listed).to(device)
    out, weights = ours(
        x.to(device),
        pattern=pattern,
        keep_keys=keys.to(device),
        keep_pairs=pairs.to(device),
        bias=pattern.gather(scores.to(device)),
        is_causal=True,
    )
    hidden = ~((listed & pairs).tril() & keys[:, None]).repeat_interleave(HEADS, 0)
    close(out, theirs(*[x.double()] * 3, attn_mask=scores.double().masked_fill(hidden, -torch.inf))[0])
    assert weights is None


def test_decoding_one_query_gives_the_last_row(device):
    ours, _ = pair(device)
    x = torch.randn(2, 10, WIDTH, device=device)
    whole, _ = ours(x, pattern=patterns.causal(10, device=device))
    last, _ = ours(x[:, 9:], x, pattern=patterns.full(1, num_keys=10, device=device), is_causal=True, query_start=9)
    assert_close(last, whole[:, 9:], atol=3e-5, rtol=1e-4)


def test_dropout_applies_only_while_training(device):
    ours, theirs = pair(device, dropout=0.5)
    x, pattern = torch.randn(2, 8, WIDTH), patterns.full(8, device=device)
    assert not torch.allclose(ours(x.to(device), pattern=pattern)[0], ours(x.to(device), pattern=pattern)[0])
    close(ours.eval()(x.to(device), pattern=pattern)[0], theirs.eval()(*[x.double()] * 3)[0])


def test_compiles_as_one_graph(device):
    ours, _ = pair(device)
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for n in (8, 11):
        x, keep = torch.randn(2, n, WIDTH, device=device), random_mask(2, n).to(device)
        options = {"pattern": patterns.window(n, 3, device=device), "keep_keys": keep}
        assert_close(compiled(x, **options)[0], ours(x, **options)[0])


def test_autocast(device):
    ours, _ = pair(device)
    x, pattern = torch.randn(2, 8, WIDTH, device=device), patterns.window(8, 3, device=device)
    with torch.autocast(device, torch.bfloat16):
        out, _ = ours(x, pattern=pattern)
    assert out.dtype == torch.bfloat16
    assert_close(out.float(), ours(x, pattern=pattern)[0], atol=0.05, rtol=0.02)


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"kdim": 24}])
def test_fresh_parameters_are_drawn_as_torch_draws_them(options):
    ours, theirs = SparseMultiheadAttention(256, 4, **options), torch.nn.MultiheadAttention(256, 4, **options)
    for name, expected in theirs.state_dict().items():
        assert_close(ours.state_dict()[name].std(), expected.std(), atol=0, rtol=0.05)
    theirs.load_state_dict(copy.deepcopy(ours).state_dict())


def test_a_checkpoint_with_extra_key_biases_is_refused():
    state = torch.nn.MultiheadAttention(WIDTH, HEADS, add_bias_kv=True).state_dict()
    with pytest.raises(RuntimeError, match="bias_k"):
        SparseMultiheadAttention(WIDTH, HEADS).load_state_dict(state)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"key_padding_mask": torch.zeros(2, 5).bool()}, TypeError, "keep_keys=~key_padding_mask"),
        ({"attn_mask": torch.zeros(5, 5).bool()}, TypeError, "keep_pairs=~attn_mask"),
        ({"key_padding_mask": torch.ones(2, 5)}, TypeError, "only 0 and -inf"),
        ({"attn_mask": torch.zeros(5, 5, requires_grad=True)}, TypeError, "gets no gradient"),
        ({"attn_mask": torch.zeros(3, 5, 5)}, ValueError, "attn_mask must be"),
        ({"keep_keys": torch.zeros(2, 5)}, TypeError, "keep_keys must be boolean"),
        ({"keep_keys": torch.ones(2, 4).bool()}, ValueError, r"keep_keys must be \[batch, keys\]"),
        ({"keep_pairs": torch.ones(8, 5, 5).bool()}, ValueError, "keep_pairs must be"),
        ({"pattern": None}, TypeError, "pattern is required"),
        ({"pattern": torch.ones(2, 5).bool()}, TypeError, "pattern must be a Pattern"),
        ({"pattern": patterns.full(4)}, ValueError, "4 rows"),
        ({"query": torch.zeros(5, WIDTH)}, ValueError, r"pass query\[None\]"),
        ({"key": torch.zeros(2, 5, 3)}, ValueError, r"key must be \[batch, length, 64\]"),
    ],
)
def test_bad_calls_are_explained(arguments, error, message):
    good = {"query": torch.zeros(2, 5, WIDTH), "pattern": patterns.full(5)}
    with pytest.raises(error, match=message):
        SparseMultiheadAttention(WIDTH, HEADS)(**good | arguments)


@pytest.mark.parametrize(
    "options", [{"num_heads": 5}, {"num_heads": 0}, {"kdim": -1}, {"dropout": 1.5}, {"batch_first": False}]
)
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        SparseMultiheadAttention(**{"embed_dim": WIDTH, "num_heads": HEADS} | options)
