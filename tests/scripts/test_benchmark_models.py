"""The benchmark's transformers models, at toy sizes. Nothing here asserts a speed."""

import pytest
from bench import case, reference
from bench.case import Setup
from bench.cases import models
from bench.trial import Trials

pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(case, "FEWEST_ROWS", 128)
    monkeypatch.setattr(reference, "SAMPLED_ROWS", 6)
    monkeypatch.setattr(models, "NARROWING", 64)


@pytest.mark.parametrize("name", models.ENTRIES)
def test_each_implementation_computes_the_case(name):
    trials = Trials(models.ENTRIES[name], Setup("cpu", 1e-6))
    assert set(trials.case.others) == set(trials.entry.others)
    for contestant in ("auto", "sdpa"):
        made = trials.make(contestant)
        made.step()
        assert max(trials.reference.errors(made.results(trials.reference.grad_out())).values()) < 2e-5


@pytest.mark.parametrize("name", ["gemma3-step", "deepseek-layer"])
def test_the_check_sees_attention_over_other_keys(name, monkeypatch):
    from csr_attention import patterns
    from csr_attention.integrations.transformers import attention

    attend, trials = attention.sparse_attention, Trials(models.ENTRIES[name], Setup("cpu", 1e-6))
    monkeypatch.setattr(attention, "sparse_attention", lambda *qkv, **k: attend(*qkv[:3], patterns.causal(128), **k))
    assert trials.run("auto", seconds=0)["status"] == "wrong"
