"""A signature is checked once. Later calls must be refused, converted and computed as if it were not."""

import gc
import weakref

import pytest
import torch
from problems import BF16, EVERY_OPTION, F32, Variant, make_counts, make_problem

from csr_attention import Pattern, patterns, sparse_attention
from csr_attention.dispatch import prepared
from csr_attention.engines import choice
from csr_attention.runtime.cache import Cache


@pytest.fixture
def signatures(monkeypatch):
    monkeypatch.setattr(prepared, "_checked", Cache(prepared.SIGNATURES_KEPT))
    return prepared._checked


def arguments():
    """With every option, on 6 rows and keys and 2 heads."""
    problem = make_problem(Variant(F32, 8, 4, EVERY_OPTION), make_counts("causal", 6, 6), "cpu", batch=2, heads=2)
    return problem.arguments


def test_decoding_with_options_prepares_once(signatures):
    key, value = torch.randn(2, 2, 4, 40, 8)
    for length in range(20, 30):
        query, pattern = torch.randn(2, 4, 1, 8), Pattern(torch.tensor([0, length]), torch.arange(length), length)
        keep, bias = torch.arange(length).expand(2, -1) != 3, torch.randn(length)
        cache = key[:, :, :length].clone(), value[:, :, :length].clone()
        out = sparse_attention(query, *cache, pattern, None, keep, bias=bias, is_causal=True, query_start=length - 2)
        scores = (query @ cache[0].mT / 8**0.5 + bias).double()
        scores[..., [3, length - 1]] = -torch.inf
        torch.testing.assert_close(out, (scores.softmax(3) @ cache[1].double()).float())
    assert len(signatures) == 2  # the tensors', and the options'


SPOILED = {
    "scale": (TypeError, "scale", lambda _: True),
    "dropout_p": (ValueError, "dropout_p", lambda _: 1.5),
    "query": (ValueError, "6 rows but the call has 5", lambda t: t[:, :, 1:]),
    "key": (TypeError, "key must be an ordinary", torch.Tensor.to_sparse),
    "key dtype": (TypeError, "dtypes", lambda t: t.to(BF16)),
    "key device": (ValueError, "key is on meta", lambda t: t.to("meta")),
    "key list": (TypeError, "key must be a tensor", torch.Tensor.tolist),
    "value": (ValueError, "same length", lambda t: t[:, :, 1:]),
    "key_padding_mask": (ValueError, "key_padding_mask must be", lambda t: t[:, 1:]),
    "attn_mask": (ValueError, "attn_mask must be", lambda t: t[:, :, 1:]),
    "attn_mask rank": (ValueError, "attn_mask must be", lambda t: t[0]),
    "query_start": (TypeError, "query_start must hold integers", torch.Tensor.float),
    "is_causal": (ValueError, "only has a meaning with is_causal", lambda _: False),
    "bias": (ValueError, "bias must be", lambda t: t[..., 1:]),
    "bias integers": (TypeError, "bias must be float", torch.Tensor.long),
    "edge_key": (ValueError, "edge_key must be", lambda t: t[:, :, 1:]),
    "edge_value": (ValueError, "edge_value must be", lambda t: t.repeat(1, 1, 1, 2)),
    "edge_value dtype": (TypeError, "dtypes", torch.Tensor.double),
}


@pytest.mark.parametrize("case", SPOILED)
@pytest.mark.parametrize("scale", [1, 1.0], ids=["without a memo", "with one"])
def test_a_bad_argument_is_refused_after_a_good_call(case, scale):
    good, name, (error, message, spoil) = {**arguments(), "scale": scale}, case.split()[0], SPOILED[case]
    for _ in range(2):  # the first makes the pattern
        sparse_attention(**good)
    for _ in range(2):
        with pytest.raises(error, match=message):
            sparse_attention(**{**good, name: spoil(good[name])})


def test_causality_needs_a_start_as_soon_as_the_keys_outgrow_the_queries():
    query, key, pattern = torch.randn(1, 1, 4, 8), torch.randn(1, 1, 5, 8), patterns.full(4)
    sparse_attention(query, query, query, pattern, is_causal=True)
    with pytest.raises(ValueError, match="query_start is required"):
        sparse_attention(query, key, key, pattern, is_causal=True)


def test_raw_indices_get_their_engine_once(monkeypatch):
    decided, decide, given = [], choice._decide, arguments()
    monkeypatch.setattr(choice, "_decide", lambda *args: decided.append(None) or decide(*args))
    for _ in range(3):
        sparse_attention(**given)
    assert len(decided) == 1


def test_autocast_is_part_of_the_signature():
    query, pattern = torch.randn(1, 1, 4, 8), patterns.full(4)
    for _ in range(2):
        assert sparse_attention(query, query, query, pattern).dtype == F32
        with torch.autocast("cpu", BF16):
            assert sparse_attention(query, query, query, pattern).dtype == BF16


def test_a_pattern_changed_in_place_is_still_noticed():
    query, pattern = torch.randn(1, 1, 2, 8), Pattern(torch.tensor([0, 1, 2]), torch.tensor([1, 0]))
    sparse_attention(query, query, query, pattern)
    pattern.columns.zero_()
    with pytest.raises(ValueError, match="changed in place"):
        sparse_attention(query, query, query, pattern)


def test_a_signature_keeps_no_argument_alive(signatures):
    given = arguments()
    sparse_attention(**given)
    references = [weakref.ref(value) for value in given.values() if torch.is_tensor(value)]
    del given
    gc.collect()
    assert len(signatures) == 2 and [reference() for reference in references] == [None] * 11
