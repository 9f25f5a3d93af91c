"""The backward in five products. It is for large problems, so its thresholds are lowered here."""

import pickle
import random

import pytest
import torch
from problems import BF16, F16, LAYOUTS, Target, Variant, make_problem
from reference import assert_agrees

from csr_attention import patterns
from csr_attention.engines.fused.tile import launches, relay

pytestmark = [pytest.mark.gpu, pytest.mark.tiles, pytest.mark.hopper]

TARGET = Target("cuda", "tile")
DIM = 128
PATTERNS = {
    "causal": lambda: patterns.causal(1333),
    "window": lambda: patterns.window(2200, 1000, 200),
    "narrow window": lambda: patterns.window(2500, 800),
    "full": lambda: patterns.full(250, num_keys=1010),
    "later rows": lambda: patterns.causal(900, num_keys=2300, query_start=1000),
    "documents": lambda: patterns.documents([70, 1300, 1, 900], causal=True),
    "batch of documents": lambda: patterns.documents([[1200, 100], [30, 1270]]),
}


@pytest.fixture(autouse=True)
def relays(monkeypatch):
    """Each relay that is added to a recipe."""
    found, add_relay = [], launches.add_relay
    monkeypatch.setattr(launches, "add_relay", lambda *args: found.append(args[2]) or add_relay(*args))
    for threshold in ("SHORTEST_ROW", "LEAST_ROUNDS", "FILLS", "STEP_FILLS", "EVEN_STEPS"):
        monkeypatch.setattr(relay, threshold, 0)
    return found


def case(name, dtype=BF16, options="", **sizes):
    """A problem, and a function that runs it on the compact pattern."""
    pattern = PATTERNS[name]().to(TARGET.device)
    counts = pattern.to_dense().to("cpu", torch.int8)

    def attend(query, key, value, offset, columns, **arguments):
        return TARGET.attend_with_lse(query, key, value, pattern, **arguments)

    return attend, make_problem(Variant(dtype, DIM, DIM, options), counts, TARGET.device, **sizes)


@pytest.mark.parametrize("kv_heads", [2, 1])
@pytest.mark.parametrize("name", PATTERNS)
def test_values(relays, name, kv_heads):
    attend, problem = case(name, heads=2, kv_heads=kv_heads)
    layouts = random.Random(name)
    assert_agrees(attend, *problem.laid_out(lambda: layouts.choice(LAYOUTS)))
    assert relays


@pytest.mark.parametrize("name, period", [("narrow window", 16), ("window", 22), ("documents", 1), ("causal", 1)])
def test_only_a_band_that_slides_has_a_period(relays, name, period):
    attend, problem = case(name, heads=1)
    assert_agrees(attend, *problem)
    assert {each.period for each in relays} == {period}


@pytest.mark.parametrize("period", [2, 3, 7, 33])
@pytest.mark.parametrize("name", ["window", "batch of documents"])
def test_the_period_changes_no_bit_of_the_query_gradient(relays, monkeypatch, name, period):
    def gradients():
        torch.manual_seed(0)
        attend, problem = case(name, heads=2, kv_heads=1)
        query = problem.arguments["query"].requires_grad_()
        return torch.autograd.grad(attend(**problem.arguments)[0], query, problem.grad_out)[0]

    usual = gradients()
    monkeypatch.setattr(relay, "Relay", lambda *fields, make=relay.Relay: make(*fields[:-1], period))
    assert torch.equal(gradients(), usual) and relays[-1].period == period


@pytest.mark.parametrize("name, period", [("window", 22), ("documents", 1)])
def test_a_band_that_was_pickled_as_by_a_data_loader_takes_it_too(relays, monkeypatch, name, period):
    monkeypatch.setitem(PATTERNS, "pickled", lambda: pickle.loads(pickle.dumps(PATTERNS[name]())))
    attend, problem = case("pickled", heads=2, kv_heads=1)
    assert_agrees(attend, *problem)
    assert {each.period for each in relays} == {period}


@pytest.mark.parametrize("query_start", [0, -200, 300])
def test_options(relays, query_start):
    attend, problem = case("window", F16, "masks dropout", heads=2, kv_heads=1)
    slopes, sinks = torch.rand(2, 2, device=TARGET.device)
    options = {"score_mod": lambda s, b, h, i, j: s - slopes[h] * (i - j).abs() / 500, "sink_logits": sinks}
    assert_agrees(attend, *problem.having(query_start=query_start, **options))
    assert relays


@pytest.mark.parametrize("name, in_a_launch", [("causal", [2]), ("batch of documents", [])])
def test_the_sums_of_a_few_heads_at_a_time(relays, monkeypatch, name, in_a_launch):
    monkeypatch.setattr(relay, "MOST_BYTES", 5 * 1333 * DIM * 4)
    attend, problem = case(name, batch=2, heads=6, kv_heads=3)
    assert_agrees(attend, *problem)
    assert sorted({each.in_a_launch for each in relays}) == in_a_launch


@pytest.mark.parametrize("in_a_launch", [8, 4])
def test_more_heads_close_a_launch_than_open_it(relays, monkeypatch, in_a_launch):
    monkeypatch.setattr(relay, "FILLS", 0.15)
    monkeypatch.setattr(relay, "MOST_BYTES", in_a_launch * 1333 * DIM * 4)
    attend, problem = case("causal", batch=2, heads=4)
    assert_agrees(attend, *problem)
    assert set(relays) == {relay.Relay(side_by_side=1, closing=2, in_a_launch=in_a_launch, period=1)}


def test_more_heads_to_a_key_than_a_warp_has_lanes(relays):
    attend, problem = case("causal", heads=35, kv_heads=1)
    assert_agrees(attend, *problem)
    assert relays


@pytest.mark.parametrize("query_start", [0, 1, 63, 64, 65, -1, -63])
@pytest.mark.parametrize("name", ["full", "batch of documents"])
def test_a_causal_mask_decides_which_window_is_the_last_to_reach_a_row(relays, name, query_start):
    attend, problem = case(name, heads=2, kv_heads=1)
    assert_agrees(attend, *problem.having(is_causal=True, query_start=query_start))
    assert relays


def test_gradients_repeat_exactly(relays):
    attend, problem = case("causal", heads=24)
    leaves = [problem.arguments[name].requires_grad_() for name in ("query", "key", "value")]
    out, _ = attend(**problem.arguments)
    first, *later = (torch.autograd.grad(out, leaves, problem.grad_out, retain_graph=True) for _ in range(5))
    assert relays and all(all(map(torch.equal, first, each)) for each in later)


def test_nan_in_a_masked_key_reaches_nothing(relays):
    attend, problem = case("causal", F16, heads=1)
    visible = torch.arange(1333, device=TARGET.device)[None] != 1200

    def poisoned(key, value, **arguments):
        poison = torch.where(visible, 0, torch.nan)[:, None, :, None].to(key.dtype)
        return attend(key=key + poison, value=value + poison, **arguments)

    assert_agrees(poisoned, *problem.having(key_padding_mask=visible))
    assert relays


def test_a_learnt_table_takes_two_passes(relays):
    attend, problem = case("causal", heads=1)
    gains = torch.ones(1, device=TARGET.device, requires_grad=True)
    out, _ = attend(**problem.arguments, score_mod=lambda s, b, h, i, j: s * gains[h])
    out.backward(problem.grad_out)
    assert not relays and gains.grad.abs() > 0
